"""The scheduler's own alpha accounting and ours must admit the same pods, with the same statuses."""

import random

import pytest

from extender.sandbox import objects
from extender.sandbox.client import failure, until
from policy.model.claim_statuses import FIELD
from tests.support.cluster import LABEL
from tests.support.sandbox import HOME, MINOR

pytestmark = [pytest.mark.skipif(MINOR < 36, reason="the gate came with 1.36"), pytest.mark.gates("gate")]
CORES, SHARES = "cores.example.com", "shares.example.com"


def mapped(resource, multiplier, key=None):
    if MINOR == 36:
        mapping = {"allocationMultiplier": multiplier, "capacityKey": key}
        return {"nodeAllocatableResourceMappings": {resource: mapping}}
    mapping = {"capacityKey": key, "capacityMultiplier": multiplier} if key else {"deviceMultiplier": multiplier}
    return {"nodeAllocatableResources": {resource: {"mapping": mapping}}}


def setting(node, chance, names=("core", "bank")):
    cores = [objects.device(f"{names[0]}-{n}", **mapped("cpu", chance.choice(["500m", "1", "2"]))) for n in range(12)]
    shared = {"allowMultipleAllocations": True, "capacity": {f"{SHARES}/size": {"value": "64Gi"}}}
    bank = objects.device(f"{names[1]}-0", **shared, **mapped("memory", "1", f"{SHARES}/size"))
    slices = [objects.resource_slice(node, CORES, cores), objects.resource_slice(node, SHARES, [bank])]
    return [objects.node(node, 8, "16Gi", labels=LABEL), *slices]


async def outcome(cluster, node, name, cpu, requests, scheduler):
    """None for a pod that is not admitted, and else its statuses."""
    claims = [await cluster.create(objects.claim(f"{name}-{n}", request)) for n, request in enumerate(requests)]
    names = [claim["metadata"]["name"] for claim in claims]
    await cluster.add(name, cpu, claims=names, scheduler=scheduler, nodeSelector={"kubernetes.io/hostname": node})

    async def decided():
        pod = await cluster.pod(name)
        return pod if pod["spec"].get("nodeName") or "nodes are available" in failure(pod) else None

    pod = await until(decided, f"{name} to be tried")
    if not pod["spec"].get("nodeName"):
        await cluster.delete(pod)
        return None
    entries = pod["status"].get(FIELD, [])
    return {names.index(entry.pop("resourceClaimName")): entry for entry in entries}


async def start(cluster):
    """Our scheduler has the gate off, so that every verdict and status of its pods is ours."""
    await cluster.create_all(map(objects.device_class, (CORES, SHARES)))
    ours = await cluster.start()
    ours.kill()
    ours.argv.append("--feature-gates=DRANodeAllocatableResources=false")
    ours.start()
    cluster.start_scheduler("in-tree", extenders=[])


async def test_the_same_pods_are_admitted_with_the_same_statuses(cluster):
    for seed in range(6):
        await cluster.create_all(
            obj for side in ("ours", "theirs") for obj in setting(f"{side}{seed}", random.Random(seed))
        )
    await start(cluster)
    chance, found = random.Random(0), {"ours": [], "theirs": []}
    for n in range(48):
        cores = objects.request(CORES, chance.randint(1, 3))
        memory = objects.request(SHARES, capacity={"requests": {f"{SHARES}/size": f"{chance.randint(1, 8)}Gi"}})
        cpu, requests = chance.choice([0, "250m", 1, 2]), chance.choice([[], [cores], [memory], [cores, memory]])
        for side, scheduler in (("ours", HOME), ("theirs", "in-tree")):
            found[side].append(await outcome(cluster, f"{side}{n % 6}", f"{side}-{n}", cpu, requests, scheduler))
    assert found["ours"] == found["theirs"]
    assert min(found["ours"].count(None), sum(map(bool, found["ours"]))) >= 5


async def test_two_drivers_devices_of_one_pool_and_name_are_kept_apart(cluster):
    await cluster.create_all(setting("n1", random.Random(0), names=("same", "same")))
    await start(cluster)
    memory = objects.request(SHARES, capacity={"requests": {f"{SHARES}/size": "2Gi"}})
    entries = await outcome(cluster, "n1", "p", 0, [objects.request(CORES), memory], HOME)
    assert ["memory" in str(entries[n]) for n in (0, 1)] == [False, True]
