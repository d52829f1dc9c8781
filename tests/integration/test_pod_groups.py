"""Kubernetes' own PodGroups: as gangs, as preemptors, as victims, and as the owners of claims."""

from itertools import count

import pytest

from extender.sandbox import objects
from extender.sandbox.client import path_of, results, until
from policy.model import kinds
from tests.integration.test_quota import limit
from tests.support import gangs
from tests.support.cluster import CPU, EVENT, GPU
from tests.support.sandbox import HOME, MINOR, STOCK

pytestmark = pytest.mark.skipif(MINOR != 36, reason="these use 1.36's PodGroup API")
gang_gates, all_gates = pytest.mark.gates("gangs"), pytest.mark.gates("all-gang-gates")
"""With all the gates, a PodGroup has a priority and a topology, and the scheduler preempts for it as a whole."""

DEVICES = {"preemption": {"devices": True}}
WHOLE_NODE = {"gpus": {"templates": ["gpus-4"]}, "requested": {"cpu": 4}, "claimed": {"claimed": 4}}
each_need = pytest.mark.parametrize("need", WHOLE_NODE.values(), ids=WHOLE_NODE)
either_gates = pytest.mark.parametrize(
    "gates", [pytest.param("gangs", marks=gang_gates), pytest.param("all", marks=all_gates)], scope="module"
)
_serial = count()


async def group(cluster, size, template=None, **spec):
    """Returns what makes a pod a member. A size of 0 gives the `basic` policy."""
    claims = [{"name": template, "resourceClaimTemplateName": template}] if template else []
    made = gangs.pod_group(name := f"crew-{next(_serial)}", size, resourceClaims=claims, **spec)
    del made["metadata"]["uid"]
    await cluster.create(made)
    return {"schedulingGroup": {"podGroupName": name}} | ({"templates": [template]} if template else {})


async def submit(cluster, name, pods, priority, size=None, **need):
    """A PodGroup and its pods, whose names it returns. Only with all the gates does the group keep its priority."""
    member = await group(cluster, pods if size is None else size, priorityClassName=priority)
    for n in range(pods):
        await cluster.add(f"{name}-{n}", priorityClassName=priority, **member, **need)
    return [f"{name}-{n}" for n in range(pods)]


async def nodes(cluster, *names):
    """Each has room for one pod of any need."""
    await cluster.gpu_nodes(*names, gpus=4, cpus=4)
    devices = [objects.device(f"cpudev{n:03}") for n in range(8)]
    await cluster.create_all(objects.resource_slice(name, CPU, devices) for name in names)
    await cluster.ensure(objects.device_class(CPU))


async def started(cluster, *names):
    return [(await cluster.run(await cluster.bound(name)))["spec"]["nodeName"] for name in names]


async def victims_of(cluster, *names):
    """Plays the kubelets until these pods are bound."""
    async with cluster.kubelets() as ended:
        for name in names:
            await cluster.bound(name)
    return sorted({pod["metadata"]["name"] for pod in ended}.union(await cluster.terminating()))


async def told(cluster, cause):
    async def said():
        return any(cause in event["message"] for event in await cluster.all(EVENT))

    await until(said, f"an Event to say {cause}")


@either_gates
@each_need
async def test_a_gang_evicts_nobody_until_it_can_start_and_then_the_fewest(cluster, gates, need):
    await nodes(cluster, "n1", "n2", "n3")
    await cluster.start(policy=DEVICES)
    for name, priority in (("low", "low"), ("mid", "mid"), ("peer", "high")):
        await cluster.run(await cluster.place(name, priorityClassName=priority, **need))
    members = await submit(cluster, "crew", 3, "high", **need)
    await told(cluster, "room for 2 of 3")
    assert (await cluster.terminating(), await cluster.waiting()) == ([], members)
    await nodes(cluster, "n4")
    assert await victims_of(cluster, *members) == ["low", "mid"]
    assert len(set(await started(cluster, *members))) == 3


@either_gates
@each_need
async def test_a_gang_is_a_victim_whole_and_at_its_priority(cluster, gates, need):
    await nodes(cluster, "n1", "n2", "n3")
    await cluster.start(policy=DEVICES)
    await started(cluster, *(members := await submit(cluster, "crew", 2, "low", **need)))
    await cluster.run(await cluster.place("single", priorityClassName="mid", **need))
    await cluster.add("urgent", priorityClassName="high", **need)
    assert await victims_of(cluster, "urgent") == members


@either_gates
@each_need
async def test_a_basic_group_is_no_gang_and_inverts_no_priority(cluster, gates, need):
    await nodes(cluster, "n1", "n2", "n3")
    await cluster.start(policy=DEVICES)
    await cluster.run(await cluster.place("single", priorityClassName="mid", **need))
    await submit(cluster, "basic", 3, "low", size=0, **need)
    await cluster.running(3)
    await cluster.delete(await cluster.pod(*await cluster.waiting()))
    await cluster.add("urgent", priorityClassName="high", **need)
    (first,) = await victims_of(cluster, "urgent")
    (second,) = await victims_of(cluster, *await submit(cluster, "late", 1, "high", size=0, **need))
    assert first.startswith("basic") and second.startswith("basic")


@all_gates
@each_need
async def test_a_gang_preempts_at_its_groups_priority_and_keeps_its_members_as_a_victim(cluster, need):
    """A PodGroup that names no class gets the priority 0, and so does a pod."""

    async def submit_one(name, of_group, of_pod):
        await cluster.add(name, **of_pod, **await group(cluster, 1, **of_group), **need)

    high = {"priorityClassName": "high"}
    await nodes(cluster, "n1", "n2", "n3")
    await cluster.start(policy=DEVICES)
    await submit_one("high-pod", {}, high)
    await submit_one("high-group", high, {})
    await started(cluster, "high-pod", "high-group")
    await cluster.run(await cluster.place("low", priorityClassName="low", **need))
    await cluster.add("mid", priorityClassName="mid", **need)
    assert await victims_of(cluster, "mid") == ["low"]
    await submit_one("late", high, {})
    assert await victims_of(cluster, "late") == ["mid"]


@all_gates
async def test_a_gang_preempts_within_its_groups_topology(cluster):
    racks = {"a1": "low", "a2": "high", "b1": "mid", "b2": "", "c1": ""}
    await nodes(cluster, *racks)
    await cluster.start(policy=DEVICES)
    for node, priority in racks.items():
        await cluster.api.patch(path_of(objects.node(node)), {"metadata": {"labels": {"rack": node[0]}}})
        if priority:
            here = {"nodeSelector": {"kubernetes.io/hostname": node}, "priorityClassName": priority}
            await cluster.run(await cluster.place(priority, templates=["gpus-4"], **here))
    member = await group(cluster, 2, priorityClassName="high", schedulingConstraints={"topology": [{"key": "rack"}]})
    for name in "xy":
        await cluster.add(name, templates=["gpus-4"], priorityClassName="high", **member)
    assert await victims_of(cluster, "x", "y") == ["mid"]
    assert sorted(await started(cluster, "x", "y")) == ["b1", "b2"]


@gang_gates
async def test_members_share_their_groups_gpu_and_quota_counts_it_once(own_cluster):
    cluster = own_cluster
    await cluster.gpu_node("n1")
    await limit(cluster, {"requests.example.com/gpus": "1"}, namespace="default")
    mappings = [{"name": "example.com/gpus", "deviceClassNames": [GPU]}]
    await cluster.start(policy={"quota": {"enforce": True, "deviceClassMappings": mappings}})
    member = await group(cluster, 2, "gpu")
    for name in "ab":
        await cluster.add(name, 1, **member)
    assert [await cluster.devices_of(await cluster.bound(name)) for name in "ab"] == [["gpu-0"]] * 2
    (claim,) = await cluster.all(kinds.CLAIM, "default")
    assert [consumer["resource"] for consumer in claim["status"]["reservedFor"]] == ["podgroups"]
    await cluster.add("outsider", templates=["gpu"])
    await cluster.rejected("outsider", "QuotaExceeded")

    late = await cluster.add("late", 99, **member)

    async def resolved():
        return (await cluster.pod("late"))["status"].get("resourceClaimStatuses")

    await until(resolved, "the claim's name")
    assert "Insufficient cpu" in await cluster.bind(late, "n1")
    assert results(await cluster.get(kinds.CLAIM, claim["metadata"]["name"], "default")) == results(claim)


@gang_gates
async def test_a_refused_bind_frees_a_groups_claim_that_no_member_uses(own_cluster):
    cluster = own_cluster
    await cluster.cpu_nodes("tight", cpus=2, devices=8)
    await cluster.cpu_nodes("roomy", cpus=8)
    await cluster.create(objects.template("four", objects.request(CPU, 4)))
    await cluster.start_extender()
    cluster.start_scheduler(filterVerb="", prioritizeVerb="", preemptVerb="")
    member = await group(cluster, 1, "four")
    await cluster.add("a", nodeSelector={"kubernetes.io/hostname": "tight"}, **member)
    await until(lambda: cluster.events("BindRefused"), "the refusal")
    await cluster.delete(await cluster.pod("a"))
    pod = await cluster.place("b", nodeSelector={"kubernetes.io/hostname": "roomy"}, **member)
    assert len(await cluster.devices_of(pod)) == 4
    await cluster.holds("roomy", 4)


@gang_gates
async def test_a_gang_with_a_plain_launcher_starts_although_only_claims_are_routed(own_cluster):
    cluster = own_cluster
    await cluster.cpu_nodes("n1")
    await cluster.start_usual(route_all=False)
    member = await group(cluster, 2)
    await cluster.add("launcher", 1, scheduler=STOCK, **member)
    await cluster.add("worker", claimed=4, scheduler=STOCK, **member)
    assert [(await cluster.bound(name))["spec"]["schedulerName"] for name in ("launcher", "worker")] == [HOME] * 2
