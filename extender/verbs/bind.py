"""The bind verb: the one place where room is taken."""

import asyncio
from contextlib import nullcontext, suppress
from functools import partial

import structlog

from extender import faults
from extender.cache.cluster import AssumedPod
from extender.kube import claims as kube_claims
from extender.kube import pods as kube_pods
from extender.kube.errors import ApiError
from extender.kube.statuses import StatusWriter
from extender.telemetry import events
from extender.verbs import bind_check, fresh_node
from extender.verbs.barrier import Barriers
from extender.verbs.bind_check import Decision
from extender.verbs.context import Context, Unavailable
from extender.verbs.wire import Binding
from policy.model import claim_statuses
from policy.model.claims import Claim
from policy.model.fields import Json
from policy.model.pods import Pod
from policy.model.text import printable
from policy.placement import verdict as verdicts
from policy.placement.verdict import PodCost, Reason

DEFAULT_TIMEOUT_SECONDS = 30
"""The least httpTimeout that we have ever told a scheduler to use."""
_MARGIN_SECONDS = 10
"""We give up waiting this long before the scheduler would. A bind that takes longer goes on after we have answered."""
CONFIRM_SECONDS = 10
"""A bound pod that the watch has not shown by now may have come and gone unseen."""
_POLL_SECONDS = 0.5

log = structlog.get_logger()


class Binder:
    """Answers the bind verb: checks the pod, assumes it, and writes its status and Binding.

    No lock is held across a call, and binds of different pods never wait for each other.
    An assumed pod is forgotten only when we know that its Binding did not happen and never will.
    """

    def __init__(self, context: Context, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        """`timeout` is the scheduler's httpTimeout."""
        self._seconds = timeout - _MARGIN_SECONDS
        self.barriers = Barriers(context, self._seconds)
        self.statuses = StatusWriter(context.api, minor=lambda: context.pending.cluster.minor)
        self._context = context
        self._cluster = context.cluster
        self._running: dict[str, tuple[Binding, asyncio.Task[str]]] = {}

    async def bind(self, binding: Binding) -> Json:
        self._context.require_ready()
        if binding.uid not in self._context.guard.busy:
            self._context.guard.busy.add(binding.uid)
            self._running[binding.uid] = (binding, asyncio.create_task(self._run(binding)))
        earlier, task = self._running.get(binding.uid, (None, None))
        if not task or earlier != binding:
            raise Unavailable("an earlier attempt to place this pod is still being settled")
        is_member = self.barriers.gang_of(binding.uid) is not None  # Its Binding may come only after the barrier.
        if not (await asyncio.wait([task], timeout=self._seconds + is_member * _MARGIN_SECONDS * 0.8))[0]:
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            raise Unavailable("the API server has not yet said whether the pod was bound")
        return {"Error": printable(task.result())}

    async def drain(self) -> None:
        if self._running:
            await asyncio.wait(
                [task for _, task in self._running.values()], timeout=DEFAULT_TIMEOUT_SECONDS - _MARGIN_SECONDS
            )

    async def sweep(self) -> None:
        """Forgets the assumed pods that were deleted before any watch showed them."""
        while True:
            await asyncio.sleep(CONFIRM_SECONDS / 2)
            if self._context.readiness.relisting():  # The watch shows nothing meanwhile.
                continue
            overdue = self._context.pending.clock() - CONFIRM_SECONDS
            for uid, assumed_pod in list(self._cluster.assumed_pods.items()):
                if assumed_pod.bound_at is not None and assumed_pod.bound_at < overdue:
                    with faults.logged("could not confirm a bind", uid=uid), suppress(ApiError):
                        if await kube_pods.node_of(self._context.api, assumed_pod.pod_info.pod) is None:
                            self._cluster.forget(uid)

    async def _run(self, binding: Binding) -> str:
        result = "failed"
        try:
            refusal = await self._bind(binding)
            result = "refused" if refusal else "bound"
            return refusal
        finally:
            self._context.metrics.binds.labels(result).inc()
            self._context.in_flight.remove(binding.uid)
            self._context.in_flight.recent.pop(binding.uid, None)
            self._context.guard.busy.discard(binding.uid)
            del self._running[binding.uid]

    async def _bind(self, binding: Binding) -> str:
        """Returns the refusal, if there is one."""
        context, node, term = self._context, binding.node, self._context.readiness.term
        if self.barriers.gang_of(binding.uid) is None:
            await context.batcher.join(len(self._cluster.unbound) - len(context.guard.busy))
        pod = await bind_check.read_pod(context, binding)
        bind_check.require_own(context, pod)
        if self._is_placed(pod, node):
            return ""
        if not context.guard.freeing.isdisjoint(pod.claim_keys()):
            raise Unavailable("a claim of the pod's PodGroup is being freed")
        claims = await bind_check.read_claims(context, pod, node)
        await fresh_node.confirm(context, node)

        # From here until the pod is assumed, nothing awaits.
        context.require_ready()
        self._require_term(term)
        if self._is_placed(pod, node):
            return ""
        decision = bind_check.decide(context, pod, claims, node)
        cost = decision.verdict.cost
        self._check_forecast(pod, node, cost)
        context.in_flight.remove(pod.uid)
        context.in_flight.note_verdict(decision.verdict)
        gang = self.barriers.gang_of(pod.uid)
        if decision.verdict.reason:
            if gang is not None and decision.verdict.reason is not Reason.GANG:
                self.barriers.fail(gang, f"member {pod} was refused")
            return await self._refuse(pod, claims, decision, term)
        assumed_pod = bind_check.assume(context, pod, claims, decision)
        async with nullcontext("") if gang is None else self.barriers.join(gang, pod) as cause:
            if cause:
                self._cluster.forget(pod.uid)
                refusal = verdicts.refuse(cost, Reason.GANG, f"its gang cannot be bound, as {cause}")
                return await self._refuse(pod, claims, decision._replace(verdict=refusal), term)
            await self._commit(assumed_pod, cost, term)
        return ""

    def _is_in_term(self, term: int | None) -> bool:
        """Leading again is not enough: in between, another leader may have given the room away."""
        return self._context.readiness.leading and self._context.readiness.term == term

    def _require_term(self, term: int | None) -> None:
        if not self._is_in_term(term):
            raise Unavailable("dra-extender's scheduler has lost the Lease")

    def _is_placed(self, pod: Pod, node: str) -> bool:
        pod_info = self._cluster.ledger.pod_infos.get(pod.uid)
        placed = pod_info.node if pod_info else pod.node
        if placed and placed != node:
            raise Unavailable(f"pod {pod} is already bound to node {placed}")
        return bool(placed)

    def _check_forecast(self, pod: Pod, node: str, cost: PodCost) -> None:
        filter_result = self._context.in_flight.recent.get(pod.uid)
        foreseen = filter_result.foreseen(node) if filter_result and pod.claims else None
        if foreseen and foreseen.cost.total != cost.total:
            self._context.metrics.misses.inc()

    async def _commit(self, assumed_pod: AssumedPod, cost: PodCost, term: int | None) -> None:
        """The status goes first, because the kubelet reads it when it admits the pod."""
        pod, node = assumed_pod.pod_info.pod, assumed_pod.pod_info.node
        wrote = False
        try:
            if self.statuses.is_due(pod, cost.entries) and not await self._is_recorded(pod, cost):
                wrote = True
                await self.statuses.write(pod, cost.entries)
            self._require_term(term)
            await self._send(pod, node, claim_statuses.render_annotation(cost.entries) if pod.claims else None)
        except Exception:
            self._cluster.forget(pod.uid)
            if wrote and self._is_in_term(term):
                with suppress(ApiError):  # Entries on an unbound pod cost nothing, and the next bind replaces them.
                    await self.statuses.clear(pod)
            raise
        assumed_pod.bound_at = self._context.pending.clock()

    async def _is_recorded(self, pod: Pod, cost: PodCost) -> bool:
        """The cached entries may be a failed attempt's, since cleared, so the server has to confirm them."""
        cached = self._cluster.pods.items.get(pod.uid, pod)
        if not (cached.recorded or pod.recorded) or not self.statuses.is_written(cached, cost.entries):
            return False
        fresh = await self._read(pod)
        return bool(fresh and self.statuses.is_written(fresh, cost.entries))

    async def _send(self, pod: Pod, node: str, annotation: str | None) -> None:
        """Raises only if the pod is certainly not bound to the node."""
        try:
            await kube_pods.bind(self._context.api, pod.namespace, pod.name, pod.uid, node, annotation)
        except ApiError as error:
            if error.definite and error.status != 409:  # A conflict may be with an earlier Binding to this node.
                raise
            if await self._outcome(pod, 0 if error.definite else kube_pods.BINDING_SECONDS) != node:
                raise

    async def _outcome(self, pod: Pod, unsettled_for: float) -> str:
        """The node that the pod turns out to be bound to, however long the server takes to say."""
        clock = self._context.pending.clock
        settled = clock() + unsettled_for
        while True:
            asked = clock()
            with suppress(ApiError):
                if (node := await kube_pods.node_of(self._context.api, pod)) != "" or asked >= settled:
                    return node or ""
            if (cached := self._cluster.pods.items.get(pod.uid)) and cached.node:
                return cached.node
            await asyncio.sleep(_POLL_SECONDS)

    async def _refuse(self, pod: Pod, claims: list[Claim], decision: Decision, term: int | None) -> str:
        """The claims are freed before we answer: afterwards would lose the race with the next attempt."""
        context, (node_info, outcomes, verdict) = self._context, decision
        message = f"dra-extender refused node {node_info.node.name}: {verdict.describe(node_info)}"
        context.pending.refusals.record(pod, claims, node_info, outcomes, verdict)
        context.metrics.refusals.labels(verdict.reason).inc()
        context.events.emit(events.about_pod(pod), "BindRefused", message)
        log.info("bind refused", pod=str(pod), node=node_info.node.name, cause=verdict.describe(node_info))
        try:
            if claims and await kube_pods.node_of(context.api, pod) == "" and self._is_in_term(term):
                deallocate = partial(kube_claims.free, context.api)
                freed = [claim for claim in claims if await context.guard.free(pod, claim, deallocate)]
                twice = bind_check.allocated_twice(context, pod, freed)
                await context.withhold([result.device for claim in freed for result in claim.results or ()], twice)
        except ApiError as error:
            log.warning("could not free a refused pod's claims", pod=str(pod), cause=str(error))
        return message

    async def _read(self, pod: Pod) -> Pod | None:
        return await kube_pods.read(self._context.api, pod.namespace, pod.name, pod.uid)
