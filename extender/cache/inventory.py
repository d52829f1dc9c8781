"""Every device: its pool, the claims that use it, its taints and its health."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from extender.cache.store import link
from policy.devices import health, pools
from policy.devices.health import Finding
from policy.devices.pools import DeviceInfo, DeviceSet, DeviceUse, Pool, SliceInfo
from policy.devices.rules import Rule
from policy.model.claims import Claim, Condition
from policy.model.classes import DeviceClass, TaintRule
from policy.model.nodes import Node
from policy.model.quarantines import Record
from policy.model.slices import DeviceId, PoolId, Slice

HealthSignal = Finding | Record | tuple[Condition, ...]
"""What a pod, a quarantine or a claim's status says about a device."""
Signals = tuple[tuple[DeviceId, HealthSignal], ...]

ANYWHERE = ""
"""In place of a node's name: the slice may reach many nodes."""


class Inventory:
    """Every pool of devices, with the claims that use each device and what is known of its health."""

    def __init__(
        self,
        rules: tuple[Rule, ...],
        classes: Mapping[str, DeviceClass],
        slices_changed: Callable[[Pool, set[str]], None],
        health_changed: Callable[[Pool, set[str]], None],
    ) -> None:
        """`slices_changed` hears when a pool's slices change, and `health_changed` when only its health does.

        Both are given the nodes that it reaches, or reached.
        """
        self.pools: dict[PoolId, Pool] = {}
        self._rules, self._classes = rules, classes
        self._pool_slices_changed, self._pool_health_changed = slices_changed, health_changed
        self._slices: dict[PoolId, dict[str, Slice]] = {}
        self._by_node: dict[str, set[PoolId]] = {}
        self._taint_rules: dict[str, set[TaintRule]] = {}  # By pool name, which may be empty.
        self._signals_by_source: dict[Hashable, Signals] = {}
        self._signals_by_pool: dict[PoolId, set[tuple[str, Hashable, HealthSignal]]] = {}

    def find(self, device: DeviceId) -> DeviceInfo:
        pool = self.pools.get(device.pool)
        device_info = pool and (pool.overlay.get(device.name) or pool.listed(device.name))
        return device_info or pools.unlisted(device, self._rules)

    def uses(self, device: DeviceId) -> tuple[DeviceUse, ...]:
        pool = self.pools.get(device.pool)
        return pool.uses.get(device.name, ()) if pool else ()

    def with_overlapping(self, device: DeviceId) -> list[DeviceId]:
        """The device, and then those of its card that are the same hardware."""
        pool = self.pools.get(device.pool)
        return [device, *(DeviceId(device.pool, name) for name in (pool.overlapping(device.name) if pool else ()))]

    def is_held(self, device: DeviceId) -> bool:
        """A real claim has the device to itself."""
        return any(use.consumed is None and not use.placeholder for use in self.uses(device))

    def is_held_twice(self, device: DeviceId) -> bool:
        return sum(use.consumed is None and not use.placeholder for use in self.uses(device)) > 1

    def node_of(self, device: DeviceId) -> str:
        """Empty unless its slice names one."""
        pool = self.pools.get(device.pool)
        if not pool:
            return ""
        names = [device.name] if pool.listed(device.name) else pool.overlapping(device.name)
        return next((s.source.node for s in pool.slice_infos for name in names if name in s.device_set.by_name), "")

    def devices(self) -> Iterator[DeviceId]:
        """Those that are listed, and those that are only held or reported."""
        for pool in self.pools.values():
            listed = [name for slice_info in pool.slice_infos for name in slice_info.device_set.by_name]
            yield from (DeviceId(pool.id, name) for name in dict.fromkeys((*listed, *pool.uses, *pool.overlay)))

    def unmapped_drivers(self) -> list[str]:
        device_sets = {slice_info.device_set for pool in self.pools.values() for slice_info in pool.slice_infos}
        return sorted(
            {
                device_info.device.driver
                for c in device_sets
                for device_info in c.items
                if device_info.config.mappings is None
            }
        )

    def health_sources(self) -> list[str]:
        """A kubelet reports Unknown for a driver that says nothing, so that alone is no source."""
        device_sets = {slice_info.device_set for pool in self.pools.values() for slice_info in pool.slice_infos}
        known = [*(s.items for s in device_sets), *(pool.overlay.values() for pool in self.pools.values())]
        findings = (finding for infos in known for info in infos for finding in info.findings)
        return sorted({f.source for f in findings if f.state != health.UNKNOWN} - {health.MAINTENANCE, health.CARD})

    def slices_for(self, node: Node) -> tuple[SliceInfo, ...]:
        ids = self._by_node.get(node.name, set()) | self._by_node.get(ANYWHERE, set())
        return pools.in_allocator_order((self.pools[pool] for pool in ids), node)

    def device_sets_of(self, node: str) -> tuple[DeviceSet, ...]:
        """Of the slices that name the node or, for `ANYWHERE`, of those that name none."""
        reached = [self.pools[pool] for pool in sorted(self._by_node.get(node, ()))]
        return tuple([s.device_set for pool in reached for s in pool.slice_infos if s.source.node == node])

    def nodes_of(self, pool: PoolId) -> set[str]:
        return {s.node for s in self._slices.get(pool, {}).values()}

    def adopt(self, rules: tuple[Rule, ...], failed: Callable[[Slice], None] | None = None) -> Iterator[None]:
        """Revalues the pools, one for each step. `failed` hears of each slice of a pool that makes that raise."""
        self._rules = rules
        for pool_id in list(self.pools):
            try:
                if pool_id in self.pools:
                    self._rebuild_pool(pool_id, self.nodes_of(pool_id))
            except Exception:
                if not failed:
                    raise
                for source in self._slices.get(pool_id, {}).values():
                    failed(source)
            yield

    def slice_changed(self, old: Slice | None, new: Slice | None) -> None:
        before = {s.pool: self.nodes_of(s.pool) for s in (old, new) if s}
        if old:
            del self._slices[old.pool][old.name]
        if new:
            self._slices.setdefault(new.pool, {})[new.name] = new
        for pool_id, nodes in before.items():
            self._rebuild_pool(pool_id, nodes)

    def _rebuild_pool(self, pool_id: PoolId, before: set[str]) -> None:
        after = self.nodes_of(pool_id)
        for node in before ^ after:
            link(self._by_node, node, pool_id, node in after)
        pool = self._pool(pool_id)
        pool.set_slices(self._slices.get(pool_id, {}).values(), self._rules)
        self._assess(pool)
        self._pool_slices_changed(pool, before | after)
        self._forget_if_empty(pool)

    def count_uses(self, claim: Claim, present: bool, placeholder: bool) -> None:
        for result in claim.results or ():
            if result.admin:
                continue
            pool, name = self._pool(result.device.pool), result.device.name
            uses = pool.uses.pop(name, ())
            if present:
                uses += (DeviceUse(claim.key, None if result.exclusive else result.consumed or {}, placeholder),)
            else:
                uses = tuple([use for use in uses if use.claim != claim.key])
            if uses:
                pool.uses[name] = uses
            self._forget_if_empty(pool)

    def rule_changed(self, old: TaintRule | None, new: TaintRule | None) -> None:
        for rule, present in ((old, False), (new, True)):
            if rule and rule.taint:
                link(self._taint_rules, rule.pool, rule, present)
        for rule in filter(None, (old, new)):
            if rule.driver and rule.pool:
                self._reassess({PoolId(rule.driver, rule.pool)} & self.pools.keys())
            else:
                self._reassess([p for p in self.pools if rule.driver in ("", p.driver) and rule.pool in ("", p.name)])

    def classes_changed(self) -> None:
        if any(rule.device_class for rules in self._taint_rules.values() for rule in rules):
            self._reassess(list(self.pools))

    def set_signals(self, source: Hashable, signals: Signals) -> None:
        """Replaces all that `source` said before."""
        earlier = self._signals_by_source.pop(source, ())
        if signals:
            self._signals_by_source[source] = signals
        if signals != earlier:
            for listed, present in ((earlier, False), (signals, True)):
                for device, signal in listed:
                    link(self._signals_by_pool, device.pool, (device.name, source, signal), present)
            self._reassess({device.pool for device, _ in earlier + signals})

    def _reassess(self, pool_ids: Iterable[PoolId]) -> None:
        for pool_id in pool_ids:
            pool = self._pool(pool_id)
            self._assess(pool)
            self._pool_health_changed(pool, self.nodes_of(pool_id))
            self._forget_if_empty(pool)

    def _assess(self, pool: Pool) -> None:
        overlay: dict[str, DeviceInfo] = {}

        def current(name: str) -> DeviceInfo:
            return overlay.get(name) or pool.listed(name) or pools.unlisted(DeviceId(pool.id, name), self._rules)

        rules = [*self._taint_rules.get(pool.id.name, ()), *self._taint_rules.get("", ())]
        for rule in sorted(rules, key=lambda rule: rule.name):
            for name in [rule.device] if rule.device else [n for s in pool.slice_infos for n in s.device_set.by_name]:
                device_info = current(name)
                if device_info.listed and health.rule_selects(
                    rule, DeviceId(pool.id, name), device_info.device, self._classes
                ):
                    overlay[name] = _tainted(device_info, rule)
        for name, _, signal in self._signals_by_pool.get(pool.id, ()):
            device_info = current(name)
            if findings := _findings(signal, device_info):
                overlay[name] = device_info._replace(findings=(*device_info.findings, *findings))
        pool.overlay = overlay
        self._spread_over_cards(pool)
        pool.unaffected = all(map(_leaves_allocation_alone, overlay.values()))

    def _spread_over_cards(self, pool: Pool) -> None:
        """Passes each device's own faults to those that overlap it, and no further.

        Somebody's DeviceTaintRule is not passed on, since its author chose the devices. Nor is a driver's taint to
        a device that the driver has tainted too, which a claim may tolerate.
        """
        origins = {name: self.find(DeviceId(pool.id, name)) for name in sorted(pool.faulty() | pool.tainted())}
        for name, origin in origins.items():
            faults = [f for f in origin.findings if f.state == health.UNHEALTHY and f.source != health.TAINT]
            taints = health.from_taints((taint for taint in origin.device.taints if taint.blocks), origin.config)
            for other in pool.overlapping(name) if faults or taints else ():
                info = self.find(DeviceId(pool.id, other))
                if passed := faults + ([] if any(taint.blocks for taint in info.device.taints) else taints):
                    findings = (*info.findings, *(health.from_overlap(name, finding) for finding in passed))
                    pool.overlay[other] = info._replace(findings=findings, inherits_from=(*info.inherits_from, name))

    def _pool(self, pool_id: PoolId) -> Pool:
        if pool_id not in self.pools:
            self.pools[pool_id] = Pool(pool_id)
        return self.pools[pool_id]

    def _forget_if_empty(self, pool: Pool) -> None:
        if not (pool.slice_infos or pool.uses or pool.id in self._signals_by_pool):
            self.pools.pop(pool.id, None)
            self._slices.pop(pool.id, None)


def _tainted(device_info: DeviceInfo, rule: TaintRule) -> DeviceInfo:
    taints = (rule.taint,) if rule.taint else ()
    if rule.quarantine:
        return device_info._replace(withheld=device_info.withheld + taints)
    findings = health.from_taints(taints if rule.has_selector else (), device_info.config)
    return device_info._replace(taints=device_info.taints + taints, findings=(*device_info.findings, *findings))


def _findings(signal: HealthSignal, device_info: DeviceInfo) -> list[Finding]:
    if isinstance(signal, Finding):
        return [signal]
    return (
        health.from_quarantine(signal)
        if isinstance(signal, Record)
        else health.from_conditions(signal, device_info.config)
    )


def _leaves_allocation_alone(device_info: DeviceInfo) -> bool:
    """Pods and claims speak only of devices that they hold, and nobody else can pick an exclusive one."""
    return not (device_info.taints or device_info.withheld or device_info.fault) and not (
        device_info.device.shareable and device_info.health.state == health.HEALTHY
    )
