"""A network driver takes an interface out of its slice while a pod holds it. On a fake clock."""

import pytest

from extender.sandbox import objects
from tests.support.builders import DRIVER, allocated, running, with_devices
from tests.support.simulation import Simulation
from tests.unit.test_device_preemption import LACKS

NET = "net.example.com"
RDMA = {"selectors": objects.selectors(f'device.attributes["{NET}"].rdma')}
NOT_RDMA = {"selectors": objects.selectors(f'!device.attributes["{NET}"].rdma')}


def interfaces(*names):
    return objects.resource_slice("n1", NET, [objects.device(name, {"rdma": True}) for name in names])


def claims(name, held=False, **exactly):
    gpu, nic = (
        objects.claim(name, objects.request(DRIVER)),
        objects.claim(f"{name}-nic", objects.request(NET, **exactly)),
    )
    if held:
        gpu["status"], nic["status"] = allocated("", "d0")["status"], allocated("", "eth1", driver=NET)["status"]
    return gpu, nic


async def preempting(saw_it_listed, keeps_slice=True, status=None, **exactly):
    """`low` holds the only GPU and the only interface, which it asked for as RDMA. `high` asks for one of each."""
    sim = Simulation(preemption={"devices": True})
    sim.put(*with_devices(objects.device("d0")), objects.device_class(NET), interfaces("eth1"))
    sim.put(
        *claims("low", held=True, **RDMA),
        running("low", claims=["low", "low-nic"], priority=1, status=status),
        interfaces(),
    )
    if not keeps_slice:
        sim.delete(f"n1-{NET}", "ResourceSlice")
    if not saw_it_listed:
        sim.restart()
    sim.put(*claims("high", **exactly))
    sim.add_pending("high", 0, 9, claims=["high", "high-nic"])
    sim.fail_attempt("high", LACKS)
    await sim.run(1)
    return sim


@pytest.mark.parametrize(
    ("saw_it_listed", "asked", "victims"),
    [(True, {}, ["low"]), (True, NOT_RDMA, []), (False, RDMA, ["low"]), (False, NOT_RDMA, [])],
    ids=["seen", "seen-not-to-match", "the-same-request", "another-request"],
)
@pytest.mark.parametrize("keeps_slice", [True, False], ids=["empty-slice", "no-slice"])
async def test_it_counts_if_we_saw_it_listed_or_its_holder_asked_for_the_same(
    saw_it_listed, keeps_slice, asked, victims
):
    assert (await preempting(saw_it_listed, keeps_slice, **asked)).terminating() == victims


@pytest.mark.parametrize("saw_it_listed", [True, False])
@pytest.mark.parametrize("restarted", [False, True], ids=["", "restarted"])
async def test_the_room_is_held_until_it_is_listed_again_and_the_pod_is_bound(saw_it_listed, restarted):
    sim = await preempting(saw_it_listed, **RDMA)
    if restarted:
        sim.restart()
    sim.delete("low")
    await sim.run(1)
    sim.delete("low-nic", "ResourceClaim")
    sim.add_pending("replacement", 0, 1, claimed=1)
    await sim.run(20)
    assert await sim.attempt("replacement", "n1") == []
    sim.put(interfaces("eth1"))
    await sim.run(1)
    assert (sim.nominated("high"), await sim.attempt("high", "n1")) == ("n1", ["n1"])
    for claim in claims("high", held=True, **RDMA):
        claim["status"]["reservedFor"] = [{"resource": "pods", "name": "high", "uid": "high"}]
        sim.put(claim)
    assert await sim.bind("high", "n1") == ""


@pytest.mark.parametrize("saw_it_listed", [True, False])
async def test_it_does_not_count_if_it_is_broken(saw_it_listed):
    broken = objects.health_status("low-nic", f"{NET}/n1/eth1", "Unhealthy")
    assert (await preempting(saw_it_listed, status=broken, **RDMA)).terminating() == []


async def test_the_room_is_let_go_if_it_is_never_listed_again():
    sim = await preempting(True)
    sim.delete("low")
    sim.delete("low-nic", "ResourceClaim")
    await sim.run(120)
    sim.add_pending("replacement", 0, 1, claimed=1)
    assert await sim.attempt("replacement", "n1") == ["n1"]
