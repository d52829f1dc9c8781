"""Priority for GPUs, behind the real scheduler. Deployments replace their victims, which stop at different times."""

import asyncio
from collections import Counter

import pytest

from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from tests.integration.test_preemption import allows
from tests.support.cluster import GPU, budget
from tests.support.sandbox import HOME, STOCK

ON = {"preemption": {"devices": True}}
GRACES = (0, 2, 1)
LOW, HIGH = {"priorityClassName": "low", "scheduler": HOME}, {"priorityClassName": "high"}
pytestmark = pytest.mark.gates("beta")


def apps(pods):
    return Counter(pod["metadata"]["labels"]["app"] for pod in {p["metadata"]["uid"]: p for p in pods}.values())


async def victims_of(cluster, *urgent):
    """By Deployment, those that go until these pods are bound and the replacements have been tried."""
    async with cluster.kubelets(GRACES) as ended:
        await asyncio.gather(*(cluster.add(name, **HIGH, **spec) for name, spec in urgent))
        for name, _ in urgent:
            await cluster.bound(name, seconds=120)
        await cluster.all_tried()
    assert await cluster.terminating() == []
    return apps(ended)


@pytest.mark.long
async def test_on_150_nodes_three_urgent_pods_evict_exactly_what_they_need(own_cluster):
    cluster, nodes = own_cluster, [f"n{n:03}" for n in range(150)]
    await cluster.gpu_nodes(*nodes)
    await cluster.start_usual(policy=ON | {"scoring": {"pack": [GPU]}})
    await cluster.deploy("whole", 146, templates=["gpus-8"], priorityClassName="mid")
    await cluster.running(146)
    await cluster.deploy("pairs", 4, templates=["gpus-2"], priorityClassName="low")
    await cluster.running(150)
    await cluster.deploy("singles", 24, templates=["gpus-1"], priorityClassName="low")
    await cluster.running(174)
    urgent = [(f"urgent-{n}", {"templates": ["gpus-8"], "scheduler": STOCK}) for n in range(3)]
    assert await victims_of(cluster, *urgent) == {"pairs": 4, "singles": 16}


async def test_two_that_fit_one_node_both_get_there_within_a_budget_and_across_a_restart(cluster):
    await cluster.gpu_nodes("n1", "n2", gpus=4)
    await cluster.start(policy=ON)
    for name, node in (("guarded", "n1"), ("free", "n2")):
        await cluster.deploy(name, 4, templates=["gpus-1"], nodeSelector={"kubernetes.io/hostname": node}, **LOW)
    await cluster.running(8)
    await cluster.create(budget("b", {"app": "guarded"}, minAvailable=3))
    await allows(cluster, "b", 1)
    for name in "ab":
        await cluster.add(name, templates=["gpus-2"], **HIGH)

    async def evicted():
        return len(await cluster.terminating()) >= 4

    await until(evicted, "four evictions")
    await cluster.restart_extender()
    async with cluster.kubelets(GRACES) as ended:
        assert [(await cluster.bound(name))["spec"]["nodeName"] for name in "ab"] == ["n2", "n2"]
    assert (apps(ended), await cluster.terminating()) == ({"free": 4}, [])


@pytest.mark.parametrize("lacks", ["cpus and gpus", "dra.cpu's devices", "a port too", "an extended resource"])
async def test_what_a_pod_lacks(cluster, lacks):
    port = objects.pod("x")["spec"]["containers"][0] | {"ports": [{"containerPort": 80, "hostPort": 80}]}
    await (cluster.cpu_nodes("n1", devices=2) if lacks == "dra.cpu's devices" else cluster.gpu_nodes("n1", gpus=2))
    await cluster.start(policy={} if lacks == "dra.cpu's devices" else ON)
    if lacks == "an extended resource":
        await cluster.api.patch(
            path_of(objects.device_class(GPU)), {"spec": {"extendedResourceName": "example.com/gpu"}}
        )
    holding = {"claimed": 1} if lacks == "dra.cpu's devices" else {"templates": ["gpus-1"]}
    await cluster.deploy("holders", 2, **holding, **LOW)
    await cluster.deploy("other", 1, containers=[port | {"resources": {"requests": {"cpu": "12"}}}], **LOW)
    await cluster.running(3)
    spec, others = {
        "cpus and gpus": ({"cpu": 8, **holding}, 1),
        "dra.cpu's devices": (holding, 0),
        "a port too": ({"containers": [port], **holding}, 1),
        "an extended resource": ({"requests": {"example.com/gpu": "1"}}, 0),
    }[lacks]
    assert await victims_of(cluster, ("urgent", spec)) == Counter(holders=1, other=others)


def selecting(expression):
    return objects.selectors(f'device.attributes["{GPU}"].{expression}')


async def test_selectors_constraints_all_and_alternatives_choose_their_own_victims(cluster):
    await cluster.gpu_nodes("n1")
    await cluster.start(policy=ON)
    for n in range(8):
        await cluster.create(objects.template(f"only-{n}", objects.request(GPU, selectors=selecting(f"index == {n}"))))
        priority = "high" if n in (0, 7) else "low"
        await cluster.deploy(f"on-{n}", 1, templates=[f"only-{n}"], priorityClassName=priority, scheduler=HOME)
    await cluster.running(8)
    options = [{"name": f"o{n}", "deviceClassName": GPU, "selectors": selecting(f"index == {n}")} for n in (0, 1)]
    together = [{"matchAttribute": f"{GPU}/numa"}]
    wanted = {
        "either": (objects.claim("either", {"name": "r", "firstAvailable": options}), [1]),
        "trio": (objects.claim("trio", objects.request(GPU, 3), constraints=together), [4, 5, 6]),
        "all": (
            objects.claim("all", objects.request(GPU, allocationMode="All", selectors=selecting("index == 3"))),
            [3],
        ),
    }
    for name, (claim, victims) in wanted.items():
        await cluster.create(claim)
        assert await victims_of(cluster, (name, {"claims": [name]})) == {f"on-{n}": 1 for n in victims}


async def test_a_shared_claims_holders_go_together_and_a_share_is_freed_by_one(cluster):
    shareable = objects.device("gpu-0", allowMultipleAllocations=True, capacity={"m": {"value": "10"}})
    await cluster.gpu_node("n1", shareable)
    await cluster.start(policy=ON)
    for name, size in (("shared", "6"), ("small", "1"), ("urgent", "8")):
        await cluster.create(objects.claim(name, objects.request(GPU, capacity={"requests": {"m": size}})))
    await cluster.deploy("replicas", 2, claims=["shared"], **LOW)
    await cluster.deploy("small", 1, claims=["small"], **LOW)
    await cluster.running(3)
    assert await victims_of(cluster, ("urgent", {"claims": ["urgent"]})) == {"replicas": 2}


async def test_partitions_go_for_the_whole_device(cluster):
    def part(name, size):
        counters = [{"counterSet": "chip", "counters": {"m": {"value": str(size)}}}]
        return objects.device(name, {"size": size}, consumesCounters=counters)

    await cluster.gpu_node("n1", part("half-0", 1), part("half-1", 1), part("whole", 2), chip={"m": {"value": "2"}})
    for size in (1, 2):
        await cluster.create(
            objects.template(f"size-{size}", objects.request(GPU, selectors=selecting(f"size == {size}")))
        )
    await cluster.start(policy=ON)
    await cluster.deploy("halves", 2, templates=["size-1"], **LOW)
    await cluster.running(2)
    assert await victims_of(cluster, ("urgent", {"templates": ["size-2"]})) == {"halves": 2}


async def test_nobody_goes_for_a_broken_device(cluster):
    await cluster.gpu_nodes("n1", gpus=2)
    await cluster.start(policy=ON)
    await cluster.deploy("on-broken", 1, templates=["gpus-1"], **LOW)
    (first,) = await cluster.running(1)
    await cluster.deploy("on-sound", 1, templates=["gpus-1"], priorityClassName="mid", scheduler=HOME)
    await cluster.running(2)
    await cluster.report(first, "Unhealthy")
    await until(cluster.quarantines, "the quarantine")
    assert await victims_of(cluster, ("urgent", {"templates": ["gpus-1"]})) == {"on-sound": 1}


async def test_a_burst_of_one_gpu_pods_leaves_nodes_whole_and_plain_pods_keep_off_them(cluster):
    await cluster.gpu_nodes(*(f"n{n:02}" for n in range(12)))
    await cluster.cpu_nodes("plain-0", "plain-1", devices=0)
    await cluster.start(policy={"scoring": {"pack": [GPU]}})
    await cluster.deploy("notebooks", 12, 1, templates=["gpus-1"], scheduler=HOME)
    await cluster.deploy("web", 8, 1, scheduler=HOME)
    used = {app: set() for app in ("notebooks", "web")}
    for pod in await cluster.running(20):
        used[pod["metadata"]["labels"]["app"]].add(pod["spec"]["nodeName"])
    assert (len(used["notebooks"]), used["web"]) == (2, {"plain-0", "plain-1"})
    assert (await cluster.cli_json("nodes"))["totals"]["whole"][GPU] == {"nodes": 10, "largestClaim": 8}
