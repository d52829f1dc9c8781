"""Every device: its pool, the claims that use it, its taints and its health."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from extender.cache.store import link
from policy.devices import health, pools
from policy.devices.health import Finding
from policy.devices.pools import DeviceInfo, DeviceUse, Pool, SliceInfo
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
    def __init__(
        self,
        rules: tuple[Rule, ...],
        classes: Mapping[str, DeviceClass],
        restocked: Callable[[Pool, set[str]], None],
        reassessed: Callable[[Pool, set[str]], None],
    ) -> None:
        """`restocked` hears when a pool's slices change, and `reassessed` when only its health does.

        Both are given the nodes that it reaches, or reached.
        """
        self.pools: dict[PoolId, Pool] = {}
        self._rules, self._classes = rules, classes
        self._restocked, self._reassessed = restocked, reassessed
        self._slices: dict[PoolId, dict[str, Slice]] = {}
        self._by_node: dict[str, set[PoolId]] = {}
        self._taint_rules: dict[str, set[TaintRule]] = {}  # By pool name, which may be empty.
        self._statements: dict[Hashable, Signals] = {}
        self._words: dict[PoolId, set[tuple[str, Hashable, HealthSignal]]] = {}

    def find(self, device: DeviceId) -> DeviceInfo:
        pool = self.pools.get(device.pool)
        item = pool and (pool.overlay.get(device.name) or pool.listed(device.name))
        return item or pools.unlisted(device, self._rules)

    def uses(self, device: DeviceId) -> tuple[DeviceUse, ...]:
        pool = self.pools.get(device.pool)
        return pool.uses.get(device.name, ()) if pool else ()

    def is_held(self, device: DeviceId) -> bool:
        """A real claim has the device to itself."""
        return any(use.consumed is None and not use.placeholder for use in self.uses(device))

    def devices(self) -> Iterator[DeviceId]:
        """Those that are listed, and those that are only held or reported."""
        for pool in self.pools.values():
            listed = [name for shelf in pool.shelves for name in shelf.catalog.by_name]
            yield from (DeviceId(pool.id, name) for name in dict.fromkeys((*listed, *pool.uses, *pool.overlay)))

    def unmapped_drivers(self) -> list[str]:
        catalogs = {shelf.catalog for pool in self.pools.values() for shelf in pool.shelves}
        return sorted({item.device.driver for c in catalogs for item in c.items if item.terms.worth is None})

    def shelves_for(self, node: Node) -> tuple[SliceInfo, ...]:
        ids = self._by_node.get(node.name, set()) | self._by_node.get(ANYWHERE, set())
        return pools.in_allocator_order((self.pools[pool] for pool in ids), node)

    def nodes_of(self, pool: PoolId) -> set[str]:
        return {s.node for s in self._slices.get(pool, {}).values()}

    def adopt(self, rules: tuple[Rule, ...]) -> Iterator[None]:
        """Revalues the pools, one for each step."""
        self._rules = rules
        for pool_id in list(self.pools):
            if pool_id in self.pools:
                self._restock(pool_id, self.nodes_of(pool_id))
            yield

    def slice_changed(self, old: Slice | None, new: Slice | None) -> None:
        before = {s.pool: self.nodes_of(s.pool) for s in (old, new) if s}
        if old:
            del self._slices[old.pool][old.name]
        if new:
            self._slices.setdefault(new.pool, {})[new.name] = new
        for pool_id, nodes in before.items():
            self._restock(pool_id, nodes)

    def _restock(self, pool_id: PoolId, before: set[str]) -> None:
        after = self.nodes_of(pool_id)
        for node in before ^ after:
            link(self._by_node, node, pool_id, node in after)
        pool = self._pool(pool_id)
        pool.stock(self._slices.get(pool_id, {}).values(), self._rules)
        self._assess(pool)
        self._restocked(pool, before | after)
        self._forget_if_empty(pool)

    def count_uses(self, claim: Claim, present: bool, placeholder: bool) -> None:
        for pick in claim.picks or ():
            if pick.admin:
                continue
            pool, name = self._pool(pick.device.pool), pick.device.name
            uses = pool.uses.pop(name, ())
            if present:
                uses += (DeviceUse(claim.key, None if pick.exclusive else pick.consumed or {}, placeholder),)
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

    def hear(self, speaker: Hashable, statement: Signals) -> None:
        """Replaces all that `speaker` said before."""
        earlier = self._statements.pop(speaker, ())
        if statement:
            self._statements[speaker] = statement
        if statement != earlier:
            for said, present in ((earlier, False), (statement, True)):
                for device, word in said:
                    link(self._words, device.pool, (device.name, speaker, word), present)
            self._reassess({device.pool for device, _ in earlier + statement})

    def _reassess(self, pool_ids: Iterable[PoolId]) -> None:
        for pool_id in pool_ids:
            pool = self._pool(pool_id)
            self._assess(pool)
            self._reassessed(pool, self.nodes_of(pool_id))
            self._forget_if_empty(pool)

    def _assess(self, pool: Pool) -> None:
        overlay: dict[str, DeviceInfo] = {}

        def current(name: str) -> DeviceInfo:
            return overlay.get(name) or pool.listed(name) or pools.unlisted(DeviceId(pool.id, name), self._rules)

        rules = [*self._taint_rules.get(pool.id.name, ()), *self._taint_rules.get("", ())]
        for rule in sorted(rules, key=lambda rule: rule.name):
            for name in [rule.device] if rule.device else [n for s in pool.shelves for n in s.catalog.by_name]:
                item = current(name)
                if item.listed and health.rule_selects(rule, DeviceId(pool.id, name), item.device, self._classes):
                    overlay[name] = _tainted(item, rule)
        for name, _, word in self._words.get(pool.id, ()):
            item = current(name)
            if findings := _findings(word, item):
                overlay[name] = item._replace(findings=(*item.findings, *findings))
        pool.overlay = overlay
        pool.plain = all(map(_is_beside_the_point, overlay.values()))

    def _pool(self, pool_id: PoolId) -> Pool:
        if pool_id not in self.pools:
            self.pools[pool_id] = Pool(pool_id)
        return self.pools[pool_id]

    def _forget_if_empty(self, pool: Pool) -> None:
        if not (pool.shelves or pool.uses or pool.id in self._words):
            self.pools.pop(pool.id, None)
            self._slices.pop(pool.id, None)


def _tainted(item: DeviceInfo, rule: TaintRule) -> DeviceInfo:
    taints = (rule.taint,) if rule.taint else ()
    if rule.quarantine:
        return item._replace(withheld=item.withheld + taints)
    findings = health.from_taints(taints, item.terms)
    return item._replace(taints=item.taints + taints, findings=(*item.findings, *findings))


def _findings(word: HealthSignal, item: DeviceInfo) -> list[Finding]:
    if isinstance(word, Finding):
        return [word]
    return health.from_quarantine(word) if isinstance(word, Record) else health.from_conditions(word, item.terms)


def _is_beside_the_point(item: DeviceInfo) -> bool:
    """Pods and claims speak only of devices that they hold, and nobody else can pick an exclusive one."""
    return not (item.taints or item.withheld or item.fault) and not (
        item.device.shareable and item.health.state == health.HEALTHY
    )
