"""Counts how many pods like one would fit."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from extender.analysis import inquiry as inquiries
from extender.analysis.inquiry import Inquiry
from policy.devices import forecast
from policy.placement import in_tree_filters
from policy.placement.verdict import Verdict
from policy.planning.workload import Member
from policy.state.node_info import NodeInfo

MAX_PLACEMENTS = 5000
"""Pods with claims are placed one by one, and counting stops here, or at a pick that we cannot foresee."""
_MAX_PER_NODE = 128
_MAX_SECONDS = 10
"""Of processor time. Each pod that shares a claim makes the next one slower to place."""
_MAY_CHANGE = (inquiries.exclusion(in_tree_filters.SPREAD),)


class Room(NamedTuple):
    """How many pods fit, and what then stops the next."""

    pods: int
    limits: dict[str, int]
    """The number of nodes for each cause."""
    complete: bool = True


def measure(inquiry: Inquiry, member: Member, nodes: Iterable[str]) -> Room:
    """Fills the nodes in order, again and again, as a spread may open one anew. It changes the scenario."""
    filler, limits, remaining = _Filler(inquiry, member), {}, list(nodes)
    while remaining:
        before = filler.placed
        for node in remaining:
            if not (limit := filler.fill(node)):
                return Room(filler.placed + 1, {}, complete=False)
            limits[node] = limit
        remaining = [node for node in remaining if limits[node] in _MAY_CHANGE and filler.placed > before]
    return Room(filler.placed, dict(Counter(limits.values()).most_common()))


class _Filler:
    """Places replicas of one pod."""

    def __init__(self, inquiry: Inquiry, member: Member) -> None:
        self.placed = 0
        self._inquiry, self._first, self._next, self._steps = inquiry, member, member, 0
        self._until = time.process_time() + _MAX_SECONDS

    def fill(self, node: str) -> str:
        """Returns what stops the next replica there, or "" if counting has to stop."""
        inquiry, pod, before = self._inquiry, self._first.pod, self.placed
        while True:
            (node_info,), fit = inquiry.node_infos(self._next.pod, [node]), inquiry.fit(self._next)
            (verdict,) = inquiry.verdicts(self._next, [node_info])
            if verdict.reason:
                return inquiries.cause_of(verdict)
            if excluded := fit.excluded_by(node_info):
                return inquiries.exclusion(excluded)
            one_by_one = (
                pod.claims or pod.volumes or verdict.cost.allocated or inquiry.cluster.quotas.limit(pod.namespace)
            )
            if not (one_by_one or fit.filters.binds_copies):
                fitting, resource = _by_division(verdict, node_info)
                self.placed += fitting
                return inquiries.cause_of(verdict.short_of(resource, resolvable=True))
            too_long = self._steps == MAX_PLACEMENTS or self.placed - before == _MAX_PER_NODE
            uncertain = verdict.cost.doubt not in ("", forecast.ORDER, forecast.GATE)
            if too_long or uncertain or time.process_time() > self._until:
                return ""
            inquiry.place(self._next, node_info, verdict)
            self.placed, self._steps = self.placed + 1, self._steps + 1
            self._next = inquiry.replica(self._first, self._steps)


def _by_division(verdict: Verdict, node_info: NodeInfo) -> tuple[int, str]:
    return min((node_info.free[resource] // amount, resource) for resource, amount in verdict.cost.needs)
