"""ResourceQuota with claims counted."""

import asyncio

from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from tests.support.cluster import GPU, quota


async def limit(cluster, hard, **spec):
    """The API server admits no pod until the quota has a status."""
    made = await cluster.create(quota("q", hard, **spec))

    async def counted():
        return (await cluster.api.get(path_of(made)))["status"].get("used")

    await until(counted, "the quota's status")
    return made


async def claimer(cluster, name, cpus, **more):
    """A quota on CPUs makes the API server insist on a request, which the mirrored claim then covers."""
    return await cluster.add(name, "1m", claimed=cpus, namespace="team", **more)


async def test_a_burst_stops_at_the_quota_and_goes_on_when_it_rises(cluster):
    await cluster.cpu_nodes("n1", "n2", "n3")
    made = await limit(cluster, {"requests.cpu": "10"})
    await cluster.start()
    await asyncio.gather(*(claimer(cluster, f"p{n}", 3) for n in range(6)))

    async def settles_at(count):
        async def there():
            return len(await cluster.waiting()) <= count

        await until(there, f"{count} pods to be left")
        await asyncio.gather(*(cluster.tried_again(name, "team", 1) for name in await cluster.waiting()))
        waiting = await cluster.waiting()
        assert len(waiting) == count
        return waiting

    waiting = await settles_at(3)
    await cluster.rejected(waiting[0], "QuotaExceeded: requests.cpu of quota q", "team")
    report = await cluster.cli_json("explain", f"team/{waiting[0]}")
    line = {"name": "q", "resource": "requests.cpu", "needs": "3", "used": "9", "hard": "10", "exceeded": True}
    assert (report["nodes"][0]["reason"], report["nodes"][0]["quota"]) == ("QuotaExceeded", [line])

    await cluster.api.patch(path_of(made), {"spec": {"hard": {"requests.cpu": "12"}}})
    await settles_at(2)
    await cluster.delete(next(pod for pod in await cluster.pods() if pod["spec"].get("nodeName")))
    await settles_at(1)


async def test_claims_escape_quota_if_the_policy_says_so(cluster):
    await cluster.cpu_nodes("n1")
    await limit(cluster, {"cpu": "1"})
    await cluster.start(policy={"quota": {"enforce": False}})
    await claimer(cluster, "p", 8)
    assert len(await cluster.devices_of(await cluster.bound("p", "team"))) == 8


async def test_scopes_are_honoured_and_a_pod_over_quota_evicts_nobody(cluster):
    await cluster.cpu_nodes("n1", cpus=8, devices=16)
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}
    await limit(cluster, {"cpu": "2"}, scopeSelector={"matchExpressions": [scope]})
    await cluster.start_without_gate()
    await claimer(cluster, "low", 8, priorityClassName="low")
    await cluster.bound("low", "team")
    await claimer(cluster, "high", 4, priorityClassName="high")
    await cluster.rejected("high", "QuotaExceeded: cpu of quota q", "team")
    await cluster.tried_again("high", "team")
    assert await cluster.terminating() == []


async def test_device_classes_are_charged_for_what_was_allocated(own_cluster):
    cluster = own_cluster
    await cluster.gpu_node("n1")
    await cluster.gpu_node("n2", *(objects.device(f"gpu-{n}") for n in range(4)))
    await cluster.api.patch(
        "/api/v1/namespaces/team", {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    )
    await limit(cluster, {"requests.example.com/gpus": "4"})
    options = [{"name": name, "deviceClassName": GPU, "count": count} for name, count in (("many", 9), ("one", 1))]
    requests = {
        "all": objects.request(GPU, allocationMode="All"),
        "first": {"name": "r", "firstAvailable": options},
        "shared": objects.request(GPU),
        "admin": objects.request(GPU, adminAccess=True),
        "over": objects.request(GPU),
    }
    await cluster.create_all(objects.claim(name, request, namespace="team") for name, request in requests.items())
    mappings = [{"name": "example.com/gpus", "deviceClassNames": [GPU]}]
    await cluster.start(policy={"quota": {"enforce": True, "deviceClassMappings": mappings}})
    await cluster.place("all", claims=["all"], namespace="team", nodeSelector={"kubernetes.io/hostname": "n1"})
    for name, claim in (("first", "first"), ("shared-1", "shared"), ("shared-2", "shared"), ("admin", "admin")):
        await cluster.place(name, claims=[claim], namespace="team")
    await cluster.add("over", claims=["over"], namespace="team")
    await cluster.rejected("over", "QuotaExceeded: requests.example.com/gpus of quota q", "team")
    await cluster.remove(await cluster.pod("first", "team"))
    await cluster.bound("over", "team")
