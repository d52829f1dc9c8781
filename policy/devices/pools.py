"""The devices that a node can reach, arranged so that identical hardware is examined once.

A `DeviceSet` holds what follows from one slice's content and the policy. It names no pool, so
identical slices share it, and with it every selector result. What is particular to a pool, that is
who uses its devices and what is reported about them, is kept sparsely on the `Pool`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import NamedTuple

from policy.devices import cards, health, rules, selectors
from policy.devices.cards import Card
from policy.devices.health import Finding
from policy.devices.rules import DeviceConfig, Rule
from policy.devices.selectors import Answer
from policy.model import matching
from policy.model.caches import BoundedDict
from policy.model.claims import ClaimKey
from policy.model.matching import Taint
from policy.model.nodes import Node
from policy.model.quantity import Amounts
from policy.model.slices import Device, DeviceId, PoolId, Slice

_MAX_SELECTIONS = 64

Expired = Callable[[], bool]
"""Says when the caller has waited long enough."""


class OutOfTime(Exception):
    """The deadline passed. The work done so far is cached, so the next call gets further."""


Match = Callable[[Sequence[str], Sequence[Device], Expired], list[Answer]]
"""Says, for each device, whether all the selectors select it. None is "cannot tell". It may raise OutOfTime."""


def match_in_process(expressions: Sequence[str], devices: Sequence[Device], expired: Expired) -> list[Answer]:
    """Nothing can interrupt one evaluation, so this is not for tenants' selectors."""
    answers: list[Answer] = []
    start: Answer = True
    for device in devices:
        if expired():
            raise OutOfTime
        each = (selectors.blame(text, selectors.compile_selector(text).answer(device)) for text in expressions)
        answers.append(reduce(selectors.then, each, start))
    return answers


class DeviceInfo(NamedTuple):
    """A device with all that we know of it."""

    device: Device
    config: DeviceConfig
    taints: tuple[Taint, ...] = ()
    findings: tuple[Finding, ...] = ()
    listed: bool = True
    withheld: tuple[Taint, ...] = ()
    """Our own quarantine taint: the allocator minds it, but the refusal is for ill health."""
    inherits_from: tuple[str, ...] = ()
    """The names of the devices that overlap it on its card, and are themselves broken or in maintenance."""

    @property
    def health(self) -> Finding:
        if not self.findings:
            return health.NO_SOURCE
        return health.verdict(finding for finding in self.findings if finding.source != health.MAINTENANCE)

    @property
    def fault(self) -> Finding | None:
        """Why it is Unhealthy, apart from taints, which a claim may tolerate."""
        faults = [f for f in self.findings if f.state == health.UNHEALTHY and f.source != health.TAINT]
        return health.verdict(faults) if faults else None


class Selection(NamedTuple):
    """The devices of a DeviceSet that some selectors select, or may."""

    items: tuple[DeviceInfo, ...]
    doubtful: tuple[str, ...]
    """The names of those among them on which a selector could not be evaluated."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class DeviceSet:
    """The devices of one slice, with the policy applied. Identical slices share one."""

    items: tuple[DeviceInfo, ...]
    by_name: dict[str, DeviceInfo] = field(init=False)
    per_device_reach: bool = field(init=False)
    binds_late: bool = field(init=False)
    faulty: tuple[str, ...] = field(init=False)
    publishes_mappings: bool = field(init=False)
    has_taints: bool = field(init=False)
    has_groups: bool = field(init=False)
    has_fractional_steps: bool = field(init=False)
    understood: bool = field(init=False)
    _selections: BoundedDict[tuple[str, ...], tuple[Selection, dict[str, str]]] = field(
        default_factory=lambda: BoundedDict(_MAX_SELECTIONS)
    )

    def __post_init__(self) -> None:
        self.by_name = {device_info.device.name: device_info for device_info in self.items}
        self.per_device_reach = any(device_info.device.reach for device_info in self.items)
        self.binds_late = any(device_info.device.binds_late for device_info in self.items)
        self.publishes_mappings = any(device_info.device.mappings for device_info in self.items)
        devices = [device_info.device for device_info in self.items]
        self.has_taints = any(device.taints for device in devices)
        self.has_groups = any(device.groups for device in devices)
        self.has_fractional_steps = any(c.fractional for device in devices for c in device.capacity.values())
        self.understood = all(device.understood for device in devices)
        self.faulty = tuple(
            device_info.device.name for device_info in self.items if device_info.findings and device_info.fault
        )

    def select(self, expressions: tuple[str, ...], expired: Expired, match: Match = match_in_process) -> Selection:
        return self.select_with_errors(expressions, expired, match)[0]

    def select_with_errors(
        self, expressions: tuple[str, ...], expired: Expired, match: Match
    ) -> tuple[Selection, dict[str, str]]:
        """The errors are by name, for those of the doubtful devices on which the allocator would fail too."""
        if (known := self._selections.get(expressions)) is not None:
            return known
        answers = list(zip(self.items, match(expressions, [info.device for info in self.items], expired), strict=True))
        selection = Selection(
            tuple([info for info, answer in answers if answer is not False]),
            tuple([info.device.name for info, answer in answers if not isinstance(answer, bool)]),
        )
        errors = {info.device.name: answer for info, answer in answers if isinstance(answer, str)}
        self._selections[expressions] = selection, errors
        return selection, errors


class DeviceUse(NamedTuple):
    """One claim's allocation of one device."""

    claim: ClaimKey
    consumed: Amounts | None
    """None takes the whole device."""
    placeholder: bool = False


@dataclass(slots=True, eq=False)
class CounterSet:
    """Counters that several devices draw on, as the partitions of one GPU do."""

    limits: Amounts


@dataclass(slots=True, eq=False)
class Pool:
    """One driver's pool: its current slices, and what is known of its devices beyond them."""

    id: PoolId
    slice_infos: tuple["SliceInfo", ...] = ()
    unusable: frozenset[str] = frozenset()
    """The names of the slices that the allocator will not use, as it finds their pool incomplete or invalid."""
    uses: dict[str, tuple[DeviceUse, ...]] = field(default_factory=dict)
    overlay: dict[str, DeviceInfo] = field(default_factory=dict)
    """Devices of which more is known than their DeviceSet says."""
    unaffected: bool = True
    """True if no taint rule or health report affects an allocatable device. Like nodes can then share a forecast."""
    _views: Sequence[Sequence[Slice]] = ()
    _cards: dict[str, Card] | None = None

    @property
    def valid(self) -> bool:
        """Complete and valid, from every node that it reaches."""
        return not self.unusable

    @property
    def cards(self) -> Mapping[str, Card]:
        """By the name of each device that is part of one. They are worked out when first asked for."""
        if self._cards is None:
            found = [card for view in self._views for card in cards.find_cards(view)]
            self._cards = {name: card for card in found for name in card.devices}
        return self._cards

    def listed(self, name: str) -> DeviceInfo | None:
        for slice_info in self.slice_infos:
            if device_info := slice_info.device_set.by_name.get(name):
                return device_info
        return None

    def overlapping(self, name: str) -> Sequence[str]:
        """The other devices that are the same hardware. The name may be the one that we give a card in no slice."""
        if card := self.cards.get(name):
            return card.overlapping(name)
        devices = () if self.listed(name) else (device for s in self.slice_infos for device in s.source.devices)
        return [device.name for device in devices if cards.goes_by(device, name)]

    def faulty(self) -> set[str]:
        """The names of the devices that are Unhealthy for a reason other than a taint."""
        published = {name for slice_info in self.slice_infos for name in slice_info.device_set.faulty}
        return published | {name for name, device_info in self.overlay.items() if device_info.fault}

    def tainted(self) -> set[str]:
        """The names of the devices that have a blocking taint."""
        published = [info for s in self.slice_infos if s.device_set.has_taints for info in s.device_set.items]
        return {i.device.name for i in (*published, *self.overlay.values()) if any(taint.blocks for taint in i.taints)}

    def set_slices(self, slices: Iterable[Slice], driver_rules: tuple[Rule, ...]) -> None:
        """Takes the current slices, in the order in which the allocator walks them."""
        self._views, self._cards = _views(sorted(slices, key=lambda s: s.name)), None
        slice_infos, unusable = list[SliceInfo](), set[str]()
        for view in self._views:
            own = [{name: CounterSet(limits) for name, limits in s.counters.items()} for s in view]
            pooled = {name: counters for sets in own for name, counters in sets.items()}
            infos = [
                SliceInfo(self, s, _device_set(s.devices, driver_rules), pooled | sets)
                for s, sets in zip(view, own, strict=True)
            ]
            names = [device.name for s in view for device in s.devices]
            complete = all(s.pool_size in (0, len(view)) for s in view)
            if not (complete and len(set(names)) == len(names) and all(map(_counters_exist, infos))):
                unusable.update(s.name for s in view)
            slice_infos += infos
        self.slice_infos, self.unusable = tuple(slice_infos), frozenset(unusable)


class SliceInfo(NamedTuple):
    """One slice's devices."""

    pool: Pool
    source: Slice
    device_set: DeviceSet
    counters: dict[str, CounterSet]

    @property
    def usable(self) -> bool:
        return self.source.name not in self.pool.unusable

    def seen_from(self, node: Node) -> "SliceInfo | None":
        if self.source.node:
            return self if self.source.node == node.name else None
        if not matching.selects_node(self.source.reach, node.name, node.labels):
            return None
        if not self.device_set.per_device_reach:
            return self
        items = self.device_set.items
        mask = tuple(matching.selects_node(device_info.device.reach, node.name, node.labels) for device_info in items)
        return self._replace(device_set=_subset(self.device_set, mask)) if any(mask) else None


def in_allocator_order(pools: Iterable[Pool], node: Node) -> tuple[SliceInfo, ...]:
    ordered = sorted(pools, key=lambda pool: (any(s.device_set.binds_late for s in pool.slice_infos), pool.id))
    return tuple(seen for pool in ordered for slice_info in pool.slice_infos if (seen := slice_info.seen_from(node)))


def unlisted(device: DeviceId, driver_rules: tuple[Rule, ...]) -> DeviceInfo:
    bare = Device(device.pool.driver, device.name, {}, {})
    return DeviceInfo(bare, rules.config_of_unlisted(device, driver_rules), listed=False)


def _views(published: list[Slice]) -> list[list[Slice]]:
    """The current slices, in the groups that the allocator takes for a whole pool (GatherPools, upstream).

    It looks no further than a node's own slices if those are complete, so several nodes can use one pool name.
    """
    by_node: dict[str, list[Slice]] = {}
    for source in published:
        by_node.setdefault(source.node, []).append(source)
    own = [] if "" in by_node else [_newest(slices) for slices in by_node.values()]
    complete = {view[0].node: view for view in own if view[0].pool_size == len(view)}
    rest = _newest([source for source in published if source.node not in complete])
    return [*complete.values(), *([rest] if rest else [])]


def _newest(slices: list[Slice]) -> list[Slice]:
    generation = max((source.generation for source in slices), default=0)
    return [source for source in slices if source.generation == generation]


@lru_cache(256)
def _device_set(devices: tuple[Device, ...], driver_rules: tuple[Rule, ...]) -> DeviceSet:
    items = []
    alike: dict[DeviceConfig, DeviceConfig] = {}
    for device in devices:
        config = rules.config_of(device, driver_rules)
        findings = health.from_taints(device.taints, config) + health.from_selector(device, config)
        items.append(DeviceInfo(device, alike.setdefault(config, config), device.taints, tuple(findings)))
    return DeviceSet(tuple(items))


@lru_cache(1024)
def _subset(device_set: DeviceSet, mask: tuple[bool, ...]) -> DeviceSet:
    return DeviceSet(tuple(device_info for device_info, wanted in zip(device_set.items, mask, strict=True) if wanted))


def _counters_exist(slice_info: SliceInfo) -> bool:
    return all(
        name in slice_info.counters and amounts.keys() <= slice_info.counters[name].limits.keys()
        for device in slice_info.source.devices
        for name, amounts in device.counters
    )
