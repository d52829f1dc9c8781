"""Wakes the pods that we rejected when they fit again: the highest priority first, and no more than fit."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import structlog

from extender.cache import waiting
from extender.cache.cluster import EVERY_NAMESPACE
from extender.cache.desk import ClaimMissing, Desk
from extender.cache.waiting import Waiter
from extender.controllers.nominating import Nominator
from extender.controllers.preemption import Preemptor
from extender.kube import claims as kube_claims
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from extender.pacing import Pacer
from policy.model.claims import Claim
from policy.model.pods import Pod
from policy.placement import scoring
from policy.placement.node_info import NodeInfo

_GATHER_SECONDS = 0.05
_TICK_SECONDS = 0.25
_RETRY_SECONDS = 1
_UNSEEN_SECONDS = 10
"""A pod that the watch has not shown by now does not exist."""
_PASSED_SECONDS = 30
"""How long a pod that has passed filter keeps its hold without being bound."""
_NODES_PER_STEP = 500

log = structlog.get_logger()


@dataclass
class Waker:
    api: Api
    desk: Desk
    readiness: Readiness
    nominator: Nominator
    preemptor: Preemptor
    _pacer: Pacer = field(default_factory=Pacer)

    async def run(self) -> None:
        desk = self.desk
        while True:
            await desk.cluster.dirty_nodes.wait(_TICK_SECONDS if desk.waiting.waiters else None)
            await asyncio.sleep(_GATHER_SECONDS)
            await self.readiness.wait_until_ready()
            await self._round()

    async def _round(self) -> None:
        cluster, now = self.desk.cluster, self.desk.clock()
        changed, dirty_namespaces = cluster.dirty_nodes.take(), cluster.dirty_namespaces.take()
        due = []
        for waiter in list(self.desk.waiting.waiters.values()):
            if waiter.uid not in cluster.unbound:
                if now - waiter.heard > _UNSEEN_SECONDS:
                    self.desk.forget(waiter.uid)
                continue
            pod = cluster.pods.items[waiter.uid]
            if (
                (waiter.alarm or now + 1) <= now
                or pod.namespace in dirty_namespaces
                or EVERY_NAMESPACE in dirty_namespaces
            ):
                waiter.fresh, waiter.alarm = True, None
            if changed or waiter.fresh or waiter.nomination:
                due.append((-pod.attributes.priority, pod.created, waiter.uid))
        for place, (_, _, uid) in enumerate(sorted(due)):
            await self._pacer.yield_if_due()
            await self.readiness.wait_until_ready()
            if uid in self.desk.waiting.waiters and uid in cluster.unbound:
                await self._attend(self.desk.waiting.waiters[uid], changed, first=place == 0)

    async def _attend(self, waiter: Waiter, changed: Collection[str], first: bool) -> None:
        try:
            await self._step(waiter, replace(self.desk.cluster.pods.items[waiter.uid]), changed, first)
        except ClaimMissing:
            pass  # Its arrival stirs the waiter.
        except Exception as error:
            behind = isinstance(error, ApiError) and error.status in (404, 409)
            waiter.remind(self.desk.clock() + (_GATHER_SECONDS if behind else _RETRY_SECONDS))
            if not behind:
                log.warning("could not wake a pod", cause=str(error), exc_info=not isinstance(error, ApiError))
        if waiter.uid not in self.desk.cluster.unbound:  # It was bound or deleted while we worked.
            self.desk.forget(waiter.uid)

    async def _step(self, waiter: Waiter, pod: Pod, changed: Collection[str], first: bool) -> None:
        desk = self.desk
        fresh, waiter.fresh = waiter.fresh or bool(waiter.nomination), False
        if not waiter.rejected or pod.uid in desk.busy or pod.uid in desk.cluster.ledger.pod_infos:
            return self._stand_by(waiter, pod)
        # Until the scheduler has recorded its failure, it would overwrite a nomination.
        if not pod.pending or pod.pending.failure is None or await self.nominator.follow(waiter, pod):
            return None
        plan = desk.plan_of(pod)
        waiter.plan = plan
        claims = desk.claims_of(pod)
        held = list(desk.holds.of(pod.uid))
        nodes = self._candidates(waiter, None if fresh or (held and not plan) else changed)
        # Room that has appeared during this round goes first to the pods ahead of this one, in the next.
        nodes = held + [node for node in nodes if node not in held and (first or node not in desk.cluster.dirty_nodes)]
        if node := await self._find(waiter, pod, claims, nodes):
            return await self.nominator.nominate(waiter, pod, node, hold=True)
        desk.hold(pod, [plan.node] if plan else [])
        if not plan and not await self._free_stranded(waiter, pod, claims):
            await self.preemptor.attempt(waiter, pod, claims, nodes)
        return None

    def _stand_by(self, waiter: Waiter, pod: Pod) -> None:
        """The scheduler has the pod in hand."""
        waiter.nomination = None
        if self.desk.holds.of(pod.uid) and self.desk.clock() < waiter.heard + _PASSED_SECONDS:
            waiter.remind(waiter.heard + _PASSED_SECONDS)
        elif not self.desk.plan_of(pod):
            self.desk.hold(pod, [])
        if waiter.rejected:
            waiter.remind(self.desk.clock() + _RETRY_SECONDS)

    def _candidates(self, waiter: Waiter, changed: Collection[str] | None) -> list[str]:
        """The offered nodes, and the others too if the scheduler saw only a sample."""
        offered = [node for node in waiter.offered if changed is None or node in changed]
        if waiter.complete:
            return offered
        if self.desk.clock() < waiter.explores_from:
            waiter.remind(waiter.explores_from)
            return offered
        exhausted = len(waiter.setbacks) >= waiting.MAX_SETBACKS
        others = changed if changed is not None else () if exhausted else self.desk.cluster.ledger.node_infos
        return list(dict.fromkeys((*offered, *others)))

    async def _find(self, waiter: Waiter, pod: Pod, claims: Sequence[Claim], nodes: list[str]) -> str | None:
        """A node that fits now, with no `await` between the verdict and the return."""
        desk = self.desk
        for start in range(0, len(nodes), _NODES_PER_STEP):
            await self._pacer.yield_if_due()
            node_infos = self._node_infos(pod, nodes[start : start + _NODES_PER_STEP])
            verdicts = desk.evaluator(pod, claims).verdicts(node_infos, desk.deadline())
            points = scoring.scores(node_infos, verdicts, desk.cluster.policy.scoring)
            passing = [
                (-p, node_info.node.name)
                for p, node_info, v in zip(points, node_infos, verdicts, strict=True)
                if not v.reason
            ]
            for _, node in sorted(passing):
                await self._pacer.yield_if_due()
                if any(self._fits(waiter, pod, claims, node_info) for node_info in self._node_infos(pod, [node])):
                    return node
        return None

    def _node_infos(self, pod: Pod, nodes: Sequence[str]) -> list[NodeInfo]:
        listed = self.desk.cluster.ledger.node_infos
        return self.desk.with_nominated_pods(pod, [listed[node] for node in nodes if node in listed])

    def _fits(self, waiter: Waiter, pod: Pod, claims: Sequence[Claim], node_info: NodeInfo) -> bool:
        """Thoroughly, as this time the scheduler has not found free devices for us."""
        if waiter.bars(self.desk.cluster.ledger.node_infos[node_info.node.name]):
            return False
        if pod.pending and not pod.pending.constraints.admit(node_info.node):
            return False
        return (
            not self.desk.evaluator(pod, claims, exact=True)
            .verdict(node_info.after_removing([]), self.desk.deadline())
            .reason
        )

    async def _free_stranded(self, waiter: Waiter, pod: Pod, claims: Sequence[Claim]) -> bool:
        """A failed attempt can leave claims allocated badly. The scheduler frees them only for another node."""
        stranded = [c for c in claims if c.results and c.protected and all(map(pod.is_consumer, c.consumers))]
        if not stranded or not waiter.rejected or pod.uid in self.desk.busy:
            return False
        anew = [replace(claim, results=None, reach=None) if claim in stranded else claim for claim in claims]
        node_infos = [
            node_info.without_claims({claim.key for claim in stranded})
            for node_info in self._node_infos(pod, waiter.offered)
        ]
        if all(v.reason for v in self.desk.evaluator(pod, anew, exact=True).verdicts(node_infos, self.desk.deadline())):
            return False
        self.desk.busy.add(pod.uid)
        try:
            for claim in stranded:
                await kube_claims.free(self.api, pod, claim)
        finally:
            self.desk.busy.discard(pod.uid)
        return True
