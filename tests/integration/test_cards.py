"""A card and its partitions go out of service together, and the node's other card stays in."""

import pytest

from extender.sandbox import objects
from extender.sandbox.client import until
from tests.integration.test_health import gets, no_quarantine
from tests.integration.test_leaving_devices import evicting
from tests.support.cluster import GPU, LABEL
from tests.support.sandbox import HOME, MINOR

pytestmark = pytest.mark.gates("beta")


async def two_cards(cluster, whole):
    """Each card is in thirds. Without `whole`, a is known only by its partitions."""

    def device(name, blocks, **attributes):
        counters = {f"block-{n}": {"value": "1"} for n in blocks}
        return objects.device(name, attributes, consumesCounters=[{"counterSet": name[0], "counters": counters}])

    devices = [device("a", range(3), uuid="GPU-A", part=False)] if whole else []
    devices += [device(f"a{n}", [n], parentUUID="GPU-A", part=True) for n in range(3)]
    devices += [device("a01", [0, 1], parentUUID="GPU-A", part=True)]
    devices += [device(f"b{n}", [n], parentUUID="GPU-B", part=True) for n in range(3)]
    sets = [{"name": card, "counters": {f"block-{n}": {"value": "1"} for n in range(3)}} for card in "ab"]
    slices = [objects.resource_slice("n1", GPU, devices, sharedCounters=sets)]
    if MINOR > 34:  # The counters have a slice of their own.
        pool = {"name": "n1", "generation": 1, "resourceSliceCount": 2}
        counters = objects.resource_slice("n1", GPU, [], sharedCounters=sets, pool=pool)
        del counters["spec"]["devices"]
        slices = [objects.resource_slice("n1", GPU, devices, pool=pool), counters | {"metadata": {"name": "counters"}}]
    await cluster.create_all([objects.node("n1", labels=LABEL), objects.device_class(GPU), *slices])
    partition = objects.selectors(f'device.attributes["{GPU}"].part')
    await cluster.create(objects.template("part", objects.request(GPU, selectors=partition)))


@pytest.mark.parametrize(("method", "whole"), [("Placeholder", True), ("TaintRule", False)])
async def test_a_card_is_emptied_and_withheld_whole_while_the_other_serves(cluster, method, whole):
    await two_cards(cluster, whole)
    policy = evicting()
    policy["health"]["method"] = method
    await cluster.start(policy=policy)
    await cluster.deploy("worker", 1, templates=["part"], scheduler=HOME)
    assert await cluster.devices_of(*await cluster.running(1)) == ["a0"]
    quarantine = ("quarantine", "GPU-A", "--reason=x", "--policy", cluster.policy_file)

    code, _, error = await cluster.cli(*quarantine, "--wait", "--timeout=1s")
    assert (code, "still hold devices" in error) == (1, True)
    assert await gets(cluster, "beside", "part") == ["b0"]
    async with cluster.kubelets():
        code, said, _ = await cluster.cli(*quarantine, "--evict", "--wait")
    assert (code, said.splitlines()[-1]) == (0, "The device is free.")
    assert await cluster.devices_of(*await cluster.running(1, labelSelector="app=worker")) == ["b1"]

    await cluster.restart_extender()
    assert await gets(cluster, "last", "part") == ["b2"]
    await cluster.add("waiting", templates=["part"])
    await cluster.rejected("waiting", "cannot allocate all claims")
    assert (await cluster.cli("release", "GPU-A"))[::2] == (0, "")
    assert (await cluster.devices_of(await cluster.bound("waiting")))[0].startswith("a")
    await no_quarantine(cluster)
    assert len(await until(lambda: cluster.events("QuarantineEnded"), "the Event")) == 1
