"""ResourceQuota with claims counted."""

import asyncio

from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from tests.support.stage import GPU, QUIET_SECONDS, quota

ENFORCE = {"quota": {"enforce": True}}


async def limit(world, hard, **spec):
    """The API server admits no pod until the quota has a status."""
    made = await world.create(quota("q", hard, **spec))

    async def counted():
        return (await world.api.get(path_of(made)))["status"].get("used")

    await until(counted, "the quota's status")
    return made


async def claimer(world, name, cpus, **more):
    """A quota on CPUs makes the API server insist on a request, which the mirrored claim then covers."""
    return await world.add(name, "1m", claimed=cpus, namespace="team", **more)


async def test_a_burst_stops_at_the_quota_and_goes_on_when_it_rises(world):
    await world.cpu_nodes("n1", "n2", "n3")
    made = await limit(world, {"requests.cpu": "10"})
    await world.start(policy=ENFORCE)
    await asyncio.gather(*(claimer(world, f"p{n}", 3) for n in range(6)))

    async def settles_at(count):
        async def there():
            return len(await world.waiting()) <= count

        await until(there, f"{count} pods to be left")
        await asyncio.sleep(QUIET_SECONDS)
        waiting = await world.waiting()
        assert len(waiting) == count
        return waiting

    waiting = await settles_at(3)
    await world.rejected(waiting[0], "QuotaExceeded: requests.cpu of quota q", "team")
    report = await world.cli_json("explain", f"team/{waiting[0]}", "--policy", world.policy_file)
    line = {"name": "q", "resource": "requests.cpu", "needs": "3", "used": "9", "hard": "10", "exceeded": True}
    assert (report["nodes"][0]["reason"], report["nodes"][0]["quota"]) == ("QuotaExceeded", [line])

    await world.api.patch(path_of(made), {"spec": {"hard": {"requests.cpu": "12"}}})
    await settles_at(2)
    await world.delete(next(pod for pod in await world.pods() if pod["spec"].get("nodeName")))
    await settles_at(1)


async def test_claims_escape_quota_unless_it_is_enforced(world):
    await world.cpu_nodes("n1")
    await limit(world, {"cpu": "1"})
    await world.start()
    await claimer(world, "p", 8)
    assert len(await world.devices_of(await world.bound("p", "team"))) == 8


async def test_scopes_are_honoured_and_a_pod_over_quota_evicts_nobody(world):
    await world.cpu_nodes("n1", cpus=8, devices=16)
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}
    await limit(world, {"cpu": "2"}, scopeSelector={"matchExpressions": [scope]})
    await world.start(policy=ENFORCE)
    await claimer(world, "low", 8, priorityClassName="low")
    await world.bound("low", "team")
    await claimer(world, "high", 4, priorityClassName="high")
    await world.rejected("high", "QuotaExceeded: cpu of quota q", "team")
    await asyncio.sleep(QUIET_SECONDS)
    assert await world.terminating() == []


async def test_device_classes_are_charged_for_what_was_allocated(own_world):
    world = own_world
    await world.gpu_node("n1")
    await world.gpu_node("n2", *(objects.device(f"gpu-{n}") for n in range(4)))
    await world.api.patch(
        "/api/v1/namespaces/team", {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    )
    await limit(world, {"requests.example.com/gpus": "4"})
    options = [{"name": name, "deviceClassName": GPU, "count": count} for name, count in (("many", 9), ("one", 1))]
    requests = {
        "all": objects.request(GPU, allocationMode="All"),
        "first": {"name": "r", "firstAvailable": options},
        "shared": objects.request(GPU),
        "admin": objects.request(GPU, adminAccess=True),
        "over": objects.request(GPU),
    }
    await world.create_all(objects.claim(name, request, namespace="team") for name, request in requests.items())
    mappings = [{"name": "example.com/gpus", "deviceClassNames": [GPU]}]
    await world.start(policy={"quota": {"enforce": True, "deviceClassMappings": mappings}})
    await world.place("all", claims=["all"], namespace="team", nodeSelector={"kubernetes.io/hostname": "n1"})
    for name, claim in (("first", "first"), ("shared-1", "shared"), ("shared-2", "shared"), ("admin", "admin")):
        await world.place(name, claims=[claim], namespace="team")
    await world.add("over", claims=["over"], namespace="team")
    await world.rejected("over", "QuotaExceeded: requests.example.com/gpus of quota q", "team")
    await world.remove(await world.pod("first", "team"))
    await world.bound("over", "team")
