"""The objects that we watch, and the wiring that keeps everything derived from them current."""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from extender.cache.health_tracker import HealthTracker
from extender.cache.inventory import Inventory
from extender.cache.ledger import Ledger
from extender.cache.quotas import Quotas
from extender.cache.store import Store, WorkQueue, link
from policy.accounting import charges, footprint, quota
from policy.config.settings import Policy
from policy.devices.pools import Pool
from policy.model import kinds
from policy.model.claim_statuses import ClaimStatus
from policy.model.claims import Claim, ClaimKey
from policy.model.classes import DeviceClass, TaintRule
from policy.model.limits import Budget, Quota
from policy.model.nodes import Node
from policy.model.pods import Pod
from policy.model.requests import Template
from policy.model.slices import Slice
from policy.placement import demand
from policy.placement.node_info import PodInfo

EVERY_NAMESPACE = ""


@dataclass(slots=True)
class AssumedPod:
    holding: PodInfo
    claims_version: int
    """The newest version of a claim that bind read."""
    bound_at: float | None = None
    """When we learned that the Binding had succeeded."""


class Cluster:
    """Whatever order events come in, the result is what a fresh list would give.

    The one addition is reservations. A reserved pod is counted at its reserved cost until the watches
    show both that it is bound and the allocations that bind read, and at its derived cost from then on.
    """

    def __init__(self, policy: Policy, homes: Collection[str] = (), minor: int = footprint.LATEST_MINOR) -> None:
        self.policy, self.minor = policy, minor
        self.pods: Store[str, Pod] = Store(self._pod_changed)
        self.claims: Store[ClaimKey, Claim] = Store(self._claim_changed)
        self.classes: Store[str, DeviceClass] = Store(self._class_changed)
        self.templates: Store[ClaimKey, Template] = Store()
        self.budgets: Store[ClaimKey, Budget] = Store(self._budget_changed)
        self.taint_rules: Store[str, TaintRule] = Store(self._rule_changed)
        self.claims.advanced = self._claims_advanced

        bell = asyncio.Event()
        self.grown: WorkQueue[str] = WorkQueue(bell)
        """Nodes, and then namespaces, where a waiting pod may now fare better."""
        self.eased: WorkQueue[str] = WorkQueue(bell)
        self.unrecorded: WorkQueue[str] = WorkQueue()
        """Bound pods whose claims cost something, and that lack our annotation."""

        self.inventory = Inventory(policy.rules, self.classes.items, self._restocked, self._reassessed)
        self.reports = HealthTracker(self.inventory, self.claims.items, homes)
        self.quotas = Quotas(policy, self.eased.add)
        self.ledger = Ledger(policy, self.inventory, self.quotas, self.grown.add)
        self.resource_quotas: Store[ClaimKey, Quota] = Store(self.quotas.quota_changed)
        self.nodes: Store[str, Node] = Store(self.ledger.node_changed)
        self.slices: Store[str, Slice] = Store(self.inventory.slice_changed)

        self.reservations: dict[str, AssumedPod] = {}
        self.users: dict[ClaimKey, set[str]] = {}
        """The UIDs of the pods that name each claim."""
        self.unbound: set[str] = set()
        self.extended: dict[str, str] = {}
        self.epoch = 0
        """Changes when quotes made earlier no longer hold."""
        self.pending_changed: Callable[[str, Pod | None], None] = lambda uid, pod: None
        """Hears when an unbound pod or one of its claims changes, and with None when it is one no more."""
        self.landed: Callable[[Pod, bool], None] = lambda pod, ours: None
        self._awaiting_claims: set[str] = set()

    @property
    def stores(self) -> Mapping[str, Store[Any, Any]]:
        return {
            kinds.NODE.name: self.nodes,
            kinds.CLASS.name: self.classes,
            kinds.TAINT_RULE.name: self.taint_rules,
            kinds.SLICE.name: self.slices,
            kinds.TEMPLATE.name: self.templates,
            kinds.CLAIM.name: self.claims,
            kinds.QUOTA.name: self.resource_quotas,
            kinds.BUDGET.name: self.budgets,
            kinds.POD.name: self.pods,
        }

    def reserve(self, holding: PodInfo, claims_version: int) -> AssumedPod:
        reservation = self.reservations[holding.pod.uid] = AssumedPod(holding, claims_version)
        self.ledger.post(holding.pod.uid, holding)
        return reservation

    def release(self, uid: str) -> None:
        self.reservations.pop(uid, None)
        self._recount(uid)

    def entries_of(self, pod: Pod) -> tuple[ClaimStatus, ...]:
        return charges.of_bound_pod(pod, self.claims.items, self.inventory.find)

    def adopt(self, policy: Policy) -> Iterator[None]:
        """Recounts everything in short steps. Events may come between them; verdicts must not."""
        self.policy = policy
        self.epoch += 1
        self.ledger.adopt(policy)
        self.quotas.reset(policy)
        for resource_quota in self.resource_quotas.items.values():
            self.quotas.quota_changed(None, resource_quota)
        yield from self.inventory.adopt(policy.rules)
        for uid in list(self.ledger.holdings):
            self._recount(uid)
            yield
        for name in self.ledger.rooms:
            self.grown.add(name)
        self.epoch += 1

    def _recount(self, uid: str) -> None:
        pod = self.pods.items.get(uid)
        if reservation := self.reservations.get(uid):
            bound_here = pod and pod.node == reservation.holding.node and not pod.finished
            if bound_here and self.claims.version < reservation.claims_version:
                self._awaiting_claims.add(uid)
            elif pod and (pod.node or pod.finished):
                del self.reservations[uid]
                reservation = None
        if reservation:
            self.ledger.post(uid, reservation.holding)
        else:
            self.ledger.post(uid, self._holding(pod) if pod and pod.node and not pod.finished else None)

    def _holding(self, pod: Pod) -> PodInfo:
        requested = footprint.total(pod.shape, (), pod.granted, (), self.minor)
        holding = PodInfo(pod, pod.node, requested, requested, "bound")
        if not pod.claims:
            return holding
        if entries := self.entries_of(pod):
            recorded = [entry.claim for entry in pod.recorded]
            holding.total = footprint.total(pod.shape, entries, pod.granted, recorded, self.minor)
            if pod.annotation is None:
                self.unrecorded.add(pod.uid)
        if names := self.policy.class_names:
            claims = filter(None, map(self.claims.items.get, pod.claim_keys()))
            counted = ((claim.key, quota.count_devices(claim.spec, claim.picks or (), names)) for claim in claims)
            holding.devices = tuple(pair for pair in counted if pair[1])
        return holding

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        uid = new.uid if new else old.uid if old else ""
        for pod, present in ((old, False), (new, True)):
            for key in pod.claim_keys() if pod and pod.claims else ():
                link(self.users, key, uid, present)
        if not new:
            self.reservations.pop(uid, None)
            self.unrecorded.discard(uid)
        elif new.node and old and not old.node:
            self.landed(new, uid in self.reservations)
        self._recount(uid)
        if (old and old.reports) or (new and new.reports):
            self.reports.pod_changed(uid, new)
        if new and not (new.node or new.finished or new.terminating):
            self.unbound.add(uid)
            self.pending_changed(uid, new)
        elif uid in self.unbound:
            self.unbound.remove(uid)
            self.pending_changed(uid, None)

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        key = new.key if new else old.key if old else ("", "")
        if (old and old.picks) != (new and new.picks) or (old and old.quarantine) != (new and new.quarantine):
            for claim, present in ((old, False), (new, True)):
                if claim and claim.picks:
                    self.inventory.count_uses(claim, present, bool(self.reports.owned(claim.quarantine)))
                    for pool in {pick.device.pool for pick in claim.picks}:
                        self.ledger.restamp(self.inventory.nodes_of(pool))
        self.reports.claim_changed(key, old, new)
        for uid in self.users.get(key, ()):
            pod = self.pods.items[uid]
            self._recount(uid)
            if pod.reports:
                self.reports.pod_changed(uid, pod)
            if uid in self.unbound:
                self.pending_changed(uid, pod)

    def _claims_advanced(self) -> None:
        awaiting, self._awaiting_claims = self._awaiting_claims, set()
        for uid in awaiting:
            self._recount(uid)

    def _restocked(self, pool: Pool, nodes: set[str]) -> None:
        self._reassessed(pool, nodes)
        claims = {use.claim for uses in pool.uses.values() for use in uses}
        for uid in {uid for claim in claims for uid in self.users.get(claim, ())}:
            self._recount(uid)

    def _reassessed(self, pool: Pool, nodes: set[str]) -> None:
        self.ledger.restock(nodes)
        self.reports.pool_changed(pool)

    def _class_changed(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        self.extended = demand.extended_resources(self.classes.items.values())
        self.epoch += 1
        self.inventory.classes_changed()
        for name in self.ledger.rooms:
            self.grown.add(name)

    def _rule_changed(self, old: TaintRule | None, new: TaintRule | None) -> None:
        self.inventory.rule_changed(old, new)
        self.reports.quarantine_changed(old.quarantine if old else None, new.quarantine if new else None)

    def _budget_changed(self, old: Budget | None, new: Budget | None) -> None:
        if old and not (new and new.allowed < old.allowed):
            self.eased.add(EVERY_NAMESPACE)
