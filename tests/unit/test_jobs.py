from policy.model import jobs


def test_a_conditions_status_that_yaml_has_read_as_a_boolean_still_matches():
    rule = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": True}]}
    assert jobs.parse_job({"spec": {"podFailurePolicy": {"rules": [rule]}}}).retries == 0
