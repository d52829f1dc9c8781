"""A node as packing sees it: the free share of each card, and the free CPU and memory."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from policy.devices import shares
from policy.devices.pools import SliceInfo
from policy.model.claims import ClaimKey, DeviceResult
from policy.model.nodes import Node
from policy.model.quantity import MILLI, NANO, Amounts
from policy.model.slices import Capacity
from policy.placement.pod_mix import WHOLE
from policy.placement.verdict import PodCost
from policy.state.node_info import NodeInfo

_MIB = 2**20 * NANO
_MODEL_WORDS = ("model", "product")


class Device(NamedTuple):
    """A device that a pod takes. Like nodes share a verdict, so it may be the namesake of another node's."""

    driver: str
    name: str
    consumed: tuple[tuple[str, int], ...]


class Need(NamedTuple):
    """What a pod takes from a node."""

    cpu: int
    memory: int
    devices: tuple[Device, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Hardware:
    """One driver's cards on a node. Like nodes share one."""

    driver: str
    model: str
    node_cpu: int
    partitions: dict[str, float]
    """The share of its card that each is."""
    capacity: dict[str, Capacity]
    """That of a shareable device."""

    def shares_of(self, devices: Iterable[Device]) -> tuple[int, ...]:
        return tuple([_share_of(self, device) for device in devices if device.driver == self.driver])


@dataclass(frozen=True, slots=True, eq=False)
class NodeCards:
    """Nodes that are alike share one, and are then scored once."""

    cards: tuple[tuple[Hardware, tuple[int, ...]], ...] = ()
    """The free share of each card, in the allocator's order."""
    cpu: int = 0
    memory: int = 0
    avoided: bool = False
    """It has a PreferNoSchedule taint."""

    def has_room(self, need: Need) -> bool:
        """By the CPU and the cards, which is enough to notice pods that are counted here by mistake."""
        taken = [(free, hardware.shares_of(need.devices)) for hardware, free in self.cards]
        fits = all(sum(free) >= sum(own) and max(free) >= max(own, default=0) for free, own in taken)
        return fits and self.cpu >= need.cpu


class Arrival(NamedTuple):
    """A pod that the scheduler has probably put on a node, though the watches have yet to show it."""

    uid: str
    claims: tuple[ClaimKey, ...]
    need: Need


_node_cards = lru_cache(8192)(NodeCards)


def need_of(total: Amounts, results: Iterable[DeviceResult], drivers: Collection[str]) -> Need:
    devices = [
        Device(result.device.pool.driver, result.device.name, tuple((result.consumed or {}).items()))
        for result in results
        if result.device.pool.driver in drivers and not result.admin
    ]
    return Need(*_cpu_and_memory(total), tuple(devices))


def need_for(cost: PodCost, drivers: Collection[str]) -> Need:
    return need_of(cost.total, (result for result, _ in cost.allocated), drivers)


def hardware_of(node_info: NodeInfo, drivers: Collection[str]) -> tuple[Hardware, ...]:
    by_driver: dict[str, list[SliceInfo]] = {}
    for slice_info in node_info.node_devices.slice_infos:
        if slice_info.pool.id.driver in drivers and slice_info.device_set.items:
            by_driver.setdefault(slice_info.pool.id.driver, []).append(slice_info)
    return tuple([_describe(node_info.node, driver, own) for driver, own in sorted(by_driver.items())])


def read(node_info: NodeInfo, hardware: tuple[Hardware, ...], arrivals: Collection[Arrival]) -> NodeCards:
    """The node once the pods that are being bound to it, held on it or on their way to it have their devices."""
    avoided = any(taint.effect == "PreferNoSchedule" for taint in node_info.node.taints)
    if not hardware:
        return _node_cards((), 0, 0, avoided)
    node_devices, drivers = node_info.node_devices, [own.driver for own in hardware]
    unseen = [pod_info for pod_info in node_info.pods.values() if pod_info.results]
    arriving = [arrival for arrival in arrivals if arrival.uid not in node_info.pods]
    pools = {slice_info.pool for slice_info in node_devices.slice_infos} if unseen or arriving else ()
    allocated = {use.claim for pool in pools for uses in pool.uses.values() for use in uses} - node_devices.released
    if unseen:
        results = [r for info in unseen if allocated.isdisjoint(info.pod.claim_keys()) for r in info.results]
        promised = node_devices.promised
        node_devices = node_devices._replace(promised=(*promised, *(r for r in results if r not in promised)))
    found = shares.of_cards(node_devices, drivers)
    coming = [device for a in arriving if allocated.isdisjoint(a.claims) for device in a.need.devices]
    cards = []
    for own in hardware:
        free = tuple([_hundredths(card.free) for card in found if card.pool.id.driver == own.driver])
        cards.append((own, after_taking(free, own.shares_of(coming)) if coming else free))
    cpu, memory = _cpu_and_memory(node_info.free)
    for arrival in arriving:
        cpu, memory = cpu - arrival.need.cpu, memory - arrival.need.memory
    return _node_cards(tuple(cards), cpu, memory, avoided)


def after_taking(free: tuple[int, ...], taken: Iterable[int]) -> tuple[int, ...]:
    """The allocator takes the first card with room. If we see none, it knows better: take the emptiest."""
    left = list(free)
    for share in taken:
        for index, room in enumerate(left):
            if room >= share:
                left[index] = room - share
                break
        else:
            left[left.index(max(left))] = 0
    return tuple(left)


@lru_cache(1024)
def _share_of(hardware: Hardware, device: Device) -> int:
    size = hardware.partitions.get(device.name, 1) * shares.consumed_share(hardware.capacity, dict(device.consumed))
    return _hundredths(size) or 1


def _hundredths(share: float) -> int:
    """Rounded down, so that whatever really fits also does in hundredths."""
    return int(share * WHOLE + 1e-6)


def _cpu_and_memory(amounts: Amounts) -> tuple[int, int]:
    return amounts.get("cpu", 0) // MILLI, amounts.get("memory", 0) // _MIB


def _describe(node: Node, driver: str, slice_infos: list[SliceInfo]) -> Hardware:
    """The model is what the first device's attributes call it, or else the node's labels, and its capacity."""
    devices = [(s.pool, device_info.device) for s in slice_infos for device_info in s.device_set.items]
    first = devices[0][1]
    names = _model_names(first.attributes.items()) or _model_names(node.labels.items())
    return _hardware(
        driver,
        repr((names, [capacity.value for capacity in first.capacity.values()])),
        _cpu_and_memory(node.allocatable)[0],
        tuple([(device.name, shares.size(pool, device.name)) for pool, device in devices if device.name in pool.cards]),
        next((tuple(device.capacity.items()) for _, device in devices if device.shareable), ()),
    )


def _model_names(facts: Iterable[tuple[str, object]]) -> list[object]:
    return [value for key, value in facts if any(word in key.rpartition("/")[2].lower() for word in _MODEL_WORDS)]


@lru_cache(1024)
def _hardware(
    driver: str,
    model: str,
    node_cpu: int,
    partitions: tuple[tuple[str, float], ...],
    capacity: tuple[tuple[str, Capacity], ...],
) -> Hardware:
    return Hardware(driver, model, node_cpu, dict(partitions), dict(capacity))
