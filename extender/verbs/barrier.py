"""Keeps the bind calls of a gang's members open until all have arrived, so that all are bound or none is."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from extender.verbs.context import Context
from policy.model.pods import Pod
from policy.planning.plan import Plan
from policy.queue.phases import Nominated, Phase

_MEMBERS_AT_ONCE = 16
"""Past the barrier. Each needs a connection, and hundreds of TLS handshakes would stall us for seconds."""


@dataclass
class _Barrier:
    """One attempt to bind a gang."""

    phase: Nominated
    timer: asyncio.TimerHandle
    outcome: asyncio.Future[str] = field(default_factory=asyncio.Future)
    """Empty if the members may be bound, and otherwise why not."""
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_MEMBERS_AT_ONCE))


class Barriers:
    """A member comes here once it has passed bind's check and counts on its node.

    A barrier fails if its time runs out, if a member is refused, or if the gang's plan is given up for any reason.
    """

    def __init__(self, context: Context, seconds: float) -> None:
        """`seconds` is how long the first member may be kept waiting."""
        self._context, self._pending, self._seconds = context, context.pending, seconds
        self._open: dict[Hashable, _Barrier] = {}
        self._pending.phase_left.add(self._phase_left)

    def gang_of(self, uid: str) -> Hashable | None:
        """The key of the gang with which the pod has to be bound, if there is one."""
        key = self._pending.key_of(uid)
        queued = self._pending.queued.get(key)
        return key if queued and queued.is_gang and isinstance(queued.phase, Nominated) else None

    @asynccontextmanager
    async def join(self, key: Hashable, pod: Pod) -> AsyncIterator[str]:
        """Is entered once every member has arrived, or else with the reason why none may be bound."""
        queued = self._pending.queued[key]
        phase = queued.phase
        assert isinstance(phase, Nominated)
        if not (barrier := self._open.get(key)):
            timer = asyncio.get_running_loop().call_later(
                self._seconds, self.fail, key, "not every member came in time"
            )
            barrier = self._open[key] = _Barrier(phase, timer)
        with self._pending.changing(key):
            queued.passed(pod.uid, False, self._pending.clock())
        if all(uid in self._context.cluster.ledger.pod_infos for uid in reversed(phase.plan.by_uid)):
            if cause := self._what_has_changed(phase.plan):
                self.fail(key, cause)
            else:
                self._end(key, "")
        cause = await asyncio.shield(barrier.outcome)
        async with barrier.slots:
            yield cause

    def fail(self, key: Hashable, cause: str) -> None:
        """Refuses the members that wait. Unless some are already bound, the gang gives up its plan too."""
        self._end(key, cause)
        if (queued := self._pending.queued.get(key)) and isinstance(queued.phase, Nominated):
            with self._pending.changing(key):
                queued.barrier_failed(self._pending.clock())

    def fail_all(self, cause: str) -> None:
        for key in list(self._open):
            self._end(key, cause)

    def _what_has_changed(self, plan: Plan) -> str:
        """Since the first members passed their check."""
        cluster = self._context.cluster
        listed, broken = cluster.ledger.node_infos, cluster.broken_devices()
        for pod_info in filter(lambda p: p.state == "binding", map(cluster.ledger.pod_infos.__getitem__, plan.by_uid)):
            pod, node = pod_info.pod, pod_info.node
            if (cached := cluster.pods.items.get(pod.uid)) and cached.node:
                continue
            if pod.uid not in cluster.unbound:
                return f"member {pod} is being deleted"
            if node not in listed or not pod.constraints.admit(listed[node].node):
                return f"node {node} no longer takes member {pod}"
            for result in pod_info.results if broken else ():
                if result.device in broken and not (result.admin or result.tolerations):
                    return f"device {result.device} has become unhealthy"
        return ""

    def _phase_left(self, key: Hashable, phase: Phase) -> None:
        if (barrier := self._open.get(key)) and barrier.phase is phase:
            self._end(key, "its plan was given up")

    def _end(self, key: Hashable, cause: str) -> None:
        if barrier := self._open.pop(key, None):
            barrier.timer.cancel()
            barrier.outcome.set_result(cause)
            self._context.metrics.failed_barriers.inc(bool(cause))
