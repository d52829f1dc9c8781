"""The objects that we watch, and the wiring that keeps everything derived from them current."""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import structlog

from extender.cache.gangs import Gangs
from extender.cache.health_tracker import HealthTracker
from extender.cache.inventory import Inventory
from extender.cache.ledger import Ledger
from extender.cache.packing import Packing
from extender.cache.quotas import Quotas
from extender.cache.store import Store, Subscribers, link
from extender.cache.unlisted import UnlistedDevices
from extender.cache.unreadable import ClosedNodes
from extender.cache.work_queue import WorkQueue
from policy.accounting import charges, footprint, quota
from policy.config.settings import Policy
from policy.devices.health import UNHEALTHY, Finding
from policy.devices.pools import Pool
from policy.model import features, kinds, quantity
from policy.model.claim_statuses import ClaimStatus
from policy.model.claims import Claim, ClaimKey
from policy.model.classes import DeviceClass, TaintRule
from policy.model.jobs import Job
from policy.model.limits import Budget, Quota
from policy.model.nodes import Node
from policy.model.pods import Pod
from policy.model.requests import Template
from policy.model.slices import DeviceId, Slice
from policy.model.volumes import StorageClass, Volume, VolumeClaim
from policy.placement import demand
from policy.state.cluster_state import ClusterState, Storage
from policy.state.node_info import PodInfo

EVERY_NAMESPACE = ""

log = structlog.get_logger()


@dataclass(slots=True)
class AssumedPod:
    """A pod that bind has accepted or found on a node, and that counts there before the watches confirm it."""

    pod_info: PodInfo
    claims_version: int
    """The newest version of a claim that bind read."""
    devices: frozenset[DeviceId]
    """Those that it holds exclusively."""
    bound_at: float | None = None
    """When we learned that the Binding had succeeded."""


class Cluster:
    """The stores of watched objects, and all that is derived from them.

    Whatever order events come in, the result is what a fresh list would give.
    The one addition is assumed pods. Such a pod is counted at the cost that bind found until the watches
    show both that it is bound and the allocations that bind read, and at its derived cost from then on.
    """

    def __init__(self, policy: Policy, namespaces: Collection[str] = (), minor: int = features.LATEST_MINOR) -> None:
        self.policy, self.minor = policy, minor
        self.pods: Store[str, Pod] = Store(self._pod_changed)
        self.claims: Store[ClaimKey, Claim] = Store(self._claim_changed)
        self.classes: Store[str, DeviceClass] = Store(self._class_changed)
        self.templates: Store[ClaimKey, Template] = Store()
        self.budgets: Store[ClaimKey, Budget] = Store(self._budget_changed)
        self.taint_rules: Store[str, TaintRule] = Store(self._rule_changed)
        self.namespaces: Store[str, dict[str, str]] = Store()
        self.volumes: Store[str, Volume] = Store()
        self.volume_claims: Store[ClaimKey, VolumeClaim] = Store()
        self.storage_classes: Store[str, StorageClass] = Store()
        self.attach_limits: Store[str, dict[str, int]] = Store()
        self.csi_drivers: Store[str, bool] = Store()
        self.jobs: Store[ClaimKey, Job] = Store()
        self.gangs = Gangs(self.pods, self.jobs, self.classes)
        self.claims.advanced.add(self._claims_advanced)

        wakeup = asyncio.Event()
        self.dirty_nodes: WorkQueue[str] = WorkQueue(wakeup)
        """Nodes, and then namespaces, where a waiting pod may now fare better."""
        self.dirty_namespaces: WorkQueue[str] = WorkQueue(wakeup)
        self.unrecorded: WorkQueue[str] = WorkQueue()
        """Bound pods whose claims cost something, and that lack our annotation."""

        self.inventory = Inventory(
            policy.rules, self.classes.items, self._pool_slices_changed, self._pool_health_changed
        )
        self.health = HealthTracker(self.inventory, self.claims.items, namespaces)
        self.quotas = Quotas(policy, self.dirty_namespaces.add)
        self.ledger = Ledger(policy, self.inventory, self.quotas, self.dirty_nodes.add)
        self.packing = Packing(lambda: self.policy, self.ledger, self.pods, self.claims)
        self.resource_quotas: Store[ClaimKey, Quota] = Store(self.quotas.quota_changed)
        self.nodes: Store[str, Node] = Store(self.ledger.node_changed)
        self.slices: Store[str, Slice] = Store(self.inventory.slice_changed)

        self.assumed_pods: dict[str, AssumedPod] = {}
        self.users: dict[ClaimKey, set[str]] = {}
        """The UIDs of the pods that name each claim."""
        self.unbound: set[str] = set()
        self.extended: dict[str, str] = {}
        self.generation = 0
        """Changes when cost estimates made earlier no longer hold."""
        self.pending_changed: Subscribers[[str, Pod | None]] = Subscribers()
        """Hears when an unbound pod or one of its claims changes, and with None when it is one no more."""
        self.pod_bound: Subscribers[[Pod, bool]] = Subscribers()
        """Hears of each pod that gets a node, and whether we bound it."""
        self.policy_changed: Subscribers[[]] = Subscribers()
        self._awaiting_claims: set[str] = set()

        self._unlisted = UnlistedDevices(
            self.inventory, self.ledger, self.claims, self.slices, self.classes.items, lambda: self.policy.rules
        )
        self._closed = ClosedNodes(self.ledger, self.inventory)
        self._unreadable_claims: dict[ClaimKey, str] = {}
        for kind in (kinds.NODE, kinds.SLICE, kinds.CLAIM, kinds.POD):
            self.stores[kind.name].readability_changed.add(partial(self._closed.readability_changed, kind))
        self.claims.readability_changed.add(self._claim_readability_changed)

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
            kinds.NAMESPACE.name: self.namespaces,
            kinds.VOLUME.name: self.volumes,
            kinds.VOLUME_CLAIM.name: self.volume_claims,
            kinds.STORAGE_CLASS.name: self.storage_classes,
            kinds.CSI_NODE.name: self.attach_limits,
            kinds.CSI_DRIVER.name: self.csi_drivers,
            kinds.JOB.name: self.jobs,
            **self.gangs.stores,
        }

    @cached_property
    def state(self) -> ClusterState:
        """The same cache, as decisions see it."""
        ledger = self.ledger
        return ClusterState(
            lambda: ledger.node_infos,
            ledger.pod_infos,
            ledger.terminating,
            ledger.priorities,
            ledger.anti_affinity,
            self.pods.items,
            self.claims.items,
            self.users,
            self.budgets.items,
            self.jobs.items,
            self.namespaces.items,
            Storage(
                self.volume_claims.items,
                self.volumes.items,
                self.storage_classes.items,
                self.attach_limits.items,
                self.csi_drivers.items,
                lambda kind: bool(self.stores[kind].version or self.stores[kind].items),
            ),
            self.inventory.find,
            self.inventory.uses,
            self._unlisted.on,
            self.gangs.of,
            lambda: features.of(self.minor),
        )

    def assume(self, pod_info: PodInfo, claims_version: int) -> AssumedPod:
        devices = frozenset([result.device for result in pod_info.results if result.exclusive and not result.admin])
        assumed_pod = self.assumed_pods[pod_info.pod.uid] = AssumedPod(pod_info, claims_version, devices)
        self.ledger.set_pod(pod_info.pod.uid, pod_info)
        return assumed_pod

    def assume_bound(self, pod: Pod, claims: Mapping[ClaimKey, Claim], now: float) -> None:
        """Counts a pod that a fresh read has shown on a node, if it takes more than the ledger knows."""
        cached, counted = self.pods.items.get(pod.uid), self.ledger.pod_infos.get(pod.uid)
        newest = cached if cached and cached.version >= pod.version else pod
        own = {key: claim for key in newest.claim_keys() if (claim := claims.get(key) or self.claims.items.get(key))}
        pod_info = self._pod_info(newest, own)
        if (
            not counted
            or counted.node != pod.node
            or quantity.largest((counted.total, pod_info.total)) != counted.total
        ):
            self.assume(pod_info, max((claim.version for claim in own.values()), default=0)).bound_at = now
            if newest is cached:  # No event of the pod's own need follow.
                self._recount(pod.uid)

    def drop_all_but(self, node: str, running: Collection[str], version: int) -> None:
        """Drops the pods that a fresh list of the node, at this resourceVersion, shows to have ended."""
        node_info = self.ledger.node_infos.get(node)
        for uid in list(node_info.pods) if node_info else ():
            cached = self.pods.items.get(uid)
            if uid not in running and cached and cached.node and cached.version <= version:
                self.pods.drop(uid)

    def forget(self, uid: str) -> None:
        self.assumed_pods.pop(uid, None)
        self._recount(uid)

    def placed_users(self, key: ClaimKey, besides: Pod) -> list[Pod]:
        """The other pods that use the claim and count on a node."""
        placed = self.ledger.pod_infos
        return [placed[uid].pod for uid in sorted(self.users.get(key, ())) if uid in placed and uid != besides.uid]

    def holders_of(self, device: DeviceId) -> list[Pod]:
        """The pods that count on a node and have the device, other than by admin access."""
        uids = {uid for use in self.inventory.uses(device) for uid in self.users.get(use.claim, ())}
        return [self.ledger.pod_infos[uid].pod for uid in sorted(uids) if uid in self.ledger.pod_infos]

    def broken_devices(self) -> dict[DeviceId, Finding]:
        """Those that are Unhealthy, for whatever reason."""
        pools = filter(None, map(self.inventory.pools.get, sorted(self.health.troubled)))
        suspects = (DeviceId(pool.id, name) for pool in pools for name in sorted(pool.faulty() | pool.tainted()))
        findings = {device: self.inventory.find(device).health for device in suspects}
        return {device: finding for device, finding in findings.items() if finding.state == UNHEALTHY}

    def entries_of(self, pod: Pod) -> tuple[ClaimStatus, ...]:
        return charges.of_bound_pod(pod, self.claims.items, self.inventory.find)

    def adopt(self, policy: Policy) -> Iterator[None]:
        """Recounts everything in short steps. Events may come between them; verdicts must not."""
        self.policy = policy
        self.generation += 1
        self.ledger.adopt(policy)
        self.quotas.reset(policy)
        for resource_quota in self.resource_quotas.items.values():
            self.quotas.quota_changed(None, resource_quota)
        yield from self.inventory.adopt(policy.rules, self._slice_failed)
        for uid in list(self.ledger.pod_infos):
            self._recount(uid)
            yield
        for name in self.ledger.node_infos:
            self.dirty_nodes.add(name)
        self.generation += 1
        self.policy_changed()

    def _slice_failed(self, source: Slice) -> None:
        log.exception("could not apply the policy to a slice", slice=source.name)
        raw = {"metadata": {"name": source.name}, "spec": {"nodeName": source.node}}
        self.slices.mark_unreadable(source.name, raw, "the policy could not be applied to it: see the log")

    def _recount(self, uid: str) -> None:
        pod = self.pods.items.get(uid)
        if assumed_pod := self.assumed_pods.get(uid):
            bound_here = pod and pod.node == assumed_pod.pod_info.node and not pod.finished
            if bound_here and self.claims.version < assumed_pod.claims_version:
                self._awaiting_claims.add(uid)
            elif pod and (pod.node or pod.finished):
                del self.assumed_pods[uid]
                assumed_pod = None
        running = pod if pod and pod.node and not pod.finished else None
        try:
            if assumed_pod:
                self.ledger.set_pod(uid, assumed_pod.pod_info)
            else:
                self.ledger.set_pod(uid, self._pod_info(running, self.claims.items) if running else None)
            problem = running and self._unreadable_claims and self._claim_problem(running)
        except Exception as error:  # One pod must not keep an event from reaching the others.
            log.exception("could not count a pod", uid=uid)
            problem = f"Pod {pod} cannot be counted: {type(error).__name__} in dra-extender: see its log"
        if running and problem:
            self._closed.close(uid, [running.node], problem)
        else:
            self._closed.reopen(uid)

    def _claim_problem(self, pod: Pod) -> str:
        return next(filter(None, map(self._unreadable_claims.get, pod.claim_keys())), "")

    def _pod_info(self, pod: Pod, claims: Mapping[ClaimKey, Claim]) -> PodInfo:
        resources, status = pod.resources, pod.status_resources
        requested = footprint.requested(resources, status, self.minor)
        total = footprint.total(resources, (), status, (), self.minor) if resources.mirrored else requested
        pod_info = PodInfo(pod, pod.node, total, requested, "bound")
        if pod.resize_deferred and status:
            without = replace(pod, resize_deferred=False, status_resources=replace(status, infeasible=True))
            pod_info.admitted = self._pod_info(without, claims).total
        if not pod.claims:
            return pod_info
        if entries := charges.of_bound_pod(pod, claims, self.inventory.find):
            recorded = [entry.claim for entry in pod.recorded]
            pod_info.total = footprint.total(resources, entries, status, recorded, self.minor, bound=True)
            if pod.annotation is None:
                self.unrecorded.add(pod.uid)
        if names := self.policy.class_names:
            own = filter(None, map(claims.get, pod.claim_keys()))
            counted = ((claim.key, quota.count_devices(claim.spec, claim.results or (), names)) for claim in own)
            pod_info.devices = tuple(pair for pair in counted if pair[1])
        return pod_info

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        uid = new.uid if new else old.uid if old else ""
        for pod, present in ((old, False), (new, True)):
            for key in pod.claim_keys() if pod and pod.claims else ():
                link(self.users, key, uid, present)
        if not new:
            self.assumed_pods.pop(uid, None)
            self.unrecorded.discard(uid)
        elif new.node and old and not old.node:
            self.pod_bound(new, uid in self.assumed_pods)
        self._recount(uid)
        if (old and old.reports) or (new and new.reports):
            self.health.pod_changed(uid, new)
        if new and not (new.node or new.finished or new.terminating):
            self.unbound.add(uid)
            self.pending_changed(uid, new)
        elif uid in self.unbound:
            self.unbound.remove(uid)
            self.pending_changed(uid, None)

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        key = new.key if new else old.key if old else ("", "")
        reallocated = (old and (old.results, old.spec)) != (new and (new.results, new.spec))
        if reallocated or (old and old.quarantine) != (new and new.quarantine):
            for claim, present in ((old, False), (new, True)):
                if claim and claim.results:
                    self.inventory.count_uses(claim, present, bool(self.health.owned(claim.quarantine)))
                    for pool in {result.device.pool for result in claim.results}:
                        self.ledger.allocations_changed(self.inventory.nodes_of(pool))
        self.health.claim_changed(key, old, new)
        for uid in self.users.get(key, ()):
            pod = self.pods.items[uid]
            if reallocated:
                self._recount(uid)
            if pod.reports:
                self.health.pod_changed(uid, pod)
            if uid in self.unbound:
                self.pending_changed(uid, pod)

    def _claim_readability_changed(self, key: ClaimKey, raw: object, cause: str) -> None:
        """The claim's allocation need not name a node, but the pods that use it do."""
        if cause:
            self._unreadable_claims[key] = f"ResourceClaim {'/'.join(key)} cannot be read: {cause}"
        else:
            del self._unreadable_claims[key]
        for uid in self.users.get(key, ()):
            self._recount(uid)

    def _claims_advanced(self) -> None:
        awaiting, self._awaiting_claims = self._awaiting_claims, set()
        for uid in awaiting:
            self._recount(uid)

    def _pool_slices_changed(self, pool: Pool, nodes: set[str]) -> None:
        self._pool_health_changed(pool, nodes)
        claims = {use.claim for uses in pool.uses.values() for use in uses}
        for uid in {uid for claim in claims for uid in self.users.get(claim, ())}:
            self._recount(uid)

    def _pool_health_changed(self, pool: Pool, nodes: set[str]) -> None:
        self.ledger.devices_changed(nodes)
        self.health.pool_changed(pool)

    def _class_changed(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        self.extended = demand.extended_resources(self.classes.items.values())
        self.generation += 1
        self.inventory.classes_changed()
        for name in self.ledger.node_infos:
            self.dirty_nodes.add(name)

    def _rule_changed(self, old: TaintRule | None, new: TaintRule | None) -> None:
        applies = new and (new.has_selector or features.of(self.minor).applies_rules_without_selector)
        self.inventory.rule_changed(old, new if applies else None)
        self.health.quarantine_changed(old.quarantine if old else None, new.quarantine if new else None)

    def _budget_changed(self, old: Budget | None, new: Budget | None) -> None:
        if old and not (new and new.allowed < old.allowed):
            self.dirty_namespaces.add(EVERY_NAMESPACE)
