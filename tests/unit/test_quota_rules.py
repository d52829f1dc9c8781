import pytest

from extender.sandbox import objects
from tests.support.builders import DRIVER, allocated, cpu_device, running, subject_claiming, with_devices
from tests.support.cluster import quota

POLICY = {"quota": {"enforce": True, "deviceClassMappings": [{"name": "example.com/d", "deviceClassNames": [DRIVER]}]}}
CLUSTER = [
    *with_devices(cpu_device("d0", 3), cpu_device("d1", 3)),
    allocated("held", "d0"),
    running("holder", 1, claims=["held"], activeDeadlineSeconds=9),
    running("elsewhere", 2, namespace="team"),
    running("done", 2, status={"phase": "Succeeded"}),
    *subject_claiming(objects.request(DRIVER), cpu=1),
]
LOW = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}]}


@pytest.mark.parametrize(
    ("hard", "scope", "message"),
    [
        ({"cpu": 8}, {}, ""),
        ({"cpu": "7999m"}, {}, "cpu of quota q: needs 4, 4 of 7999m used"),
        ({"requests.cpu": 7}, {}, "requests.cpu of quota q: needs 4, 4 of 7 used"),
        ({"limits.cpu": 0, "memory": 0, "pods": 0}, {}, ""),
        ({"cpu": 4}, {"scopes": ["NotTerminating"]}, ""),
        ({"cpu": 3}, {"scopes": ["NotTerminating", "NotBestEffort"]}, "cpu of quota q: needs 4, 0 of 3 used"),
        ({"cpu": 0}, {"scopes": ["Terminating"]}, ""),
        ({"cpu": 0}, {"scopes": ["CrossNamespacePodAffinity"]}, ""),
        ({"cpu": 0}, {"scopeSelector": LOW}, ""),
        ({"requests.example.com/d": 2}, {}, ""),
        ({"requests.example.com/d": 1}, {}, "requests.example.com/d of quota q: needs 1, 1 of 1 used"),
    ],
)
def test_a_pod_of_4_beside_another(offline, hard, scope, message):
    verdict = offline.explain(*CLUSTER, quota("q", hard, "default", **scope), policy=POLICY)
    assert verdict["message"] == (message and f"QuotaExceeded: {message}")


def test_hugepages_and_memory(offline):
    node = objects.node("n1", **{"hugepages-2Mi": "1Gi"})
    pod = objects.pod("subject", requests={"memory": "1Gi", "hugepages-2Mi": "4Mi"})
    for key in ("hugepages-2Mi", "requests.hugepages-2Mi", "memory", "requests.memory"):
        assert (
            offline.explain(node, pod, quota("q", {key: "2Mi"}, "default"), policy=POLICY)["reason"] == "QuotaExceeded"
        )
