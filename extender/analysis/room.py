"""Counts how many pods like one would fit."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from extender.analysis import what_if
from extender.analysis.what_if import WhatIf
from policy.devices import forecast
from policy.model.pods import Pod
from policy.placement import other_filters
from policy.placement.node_info import NodeInfo
from policy.placement.verdict import Verdict

MAX_PLACEMENTS = 5000
"""Pods with claims are placed one by one, and counting stops here, or at a pick that we cannot foresee."""
_MAX_PER_NODE = 128
_MAX_SECONDS = 10
"""Of processor time. Each pod that shares a claim makes the next one slower to place."""
_MAY_CHANGE = (what_if.exclusion(other_filters.SPREAD),)


class Room(NamedTuple):
    """How many pods fit, and what then stops the next."""

    pods: int
    limits: dict[str, int]
    """The number of nodes for each cause."""
    complete: bool = True


def measure(trial: WhatIf, pod: Pod, nodes: Iterable[str]) -> Room:
    """Fills the nodes in order, again and again, as a spread may open one anew. It changes the trial, so it is last."""
    filler, limits, remaining = _Filler(trial, pod), {}, list(nodes)
    while remaining:
        before = filler.placed
        for node in remaining:
            if not (limit := filler.fill(node)):
                return Room(filler.placed + 1, {}, complete=False)
            limits[node] = limit
        remaining = [node for node in remaining if limits[node] in _MAY_CHANGE and filler.placed > before]
    return Room(filler.placed, dict(Counter(limits.values()).most_common()))


class _Filler:
    """Places copies of one pod."""

    def __init__(self, trial: WhatIf, pod: Pod) -> None:
        self.placed = 0
        self._trial, self._pod, self._copies, self._steps = trial, pod, _copies(trial, pod), 0
        self._filters, self._next = trial.evaluators.other_filters(pod), pod
        self._until = time.process_time() + _MAX_SECONDS

    def fill(self, node: str) -> str:
        """Returns what stops the next copy there, or "" if counting has to stop."""
        trial, pod, before = self._trial, self._pod, self.placed
        while True:
            (node_info,) = trial.node_infos(self._next, [node])
            (verdict,) = trial.verdicts(self._next, [node_info])
            if verdict.reason:
                return what_if.cause_of(verdict)
            if excluded := self._filters.excluded_by(node_info):
                return what_if.exclusion(excluded)
            one_by_one = pod.claims or verdict.cost.allocated or trial.cluster.quotas.limit(pod.namespace)
            if not (one_by_one or self._filters.binds_copies):
                fitting, resource = _by_division(verdict, node_info)
                self.placed += fitting
                return what_if.cause_of(verdict.short_of(resource, resolvable=True))
            too_long = self._steps == MAX_PLACEMENTS or self.placed - before == _MAX_PER_NODE
            uncertain = verdict.cost.doubt not in ("", forecast.ORDER, forecast.GATE)
            if too_long or uncertain or time.process_time() > self._until:
                return ""
            trial.place(self._next, node, verdict.cost)
            self._filters.add(trial.cluster.ledger.pod_infos[self._next.uid])
            self.placed, self._steps, self._next = self.placed + 1, self._steps + 1, next(self._copies)


def _by_division(verdict: Verdict, node_info: NodeInfo) -> tuple[int, str]:
    return min((node_info.free[resource] // amount, resource) for resource, amount in verdict.cost.needs)


def _copies(trial: WhatIf, pod: Pod) -> Iterator[Pod]:
    """Each gets its own claims from the templates, as a replica does. Named claims and a PodGroup's are shared."""
    claims = dict(zip(pod.claim_keys(), trial.with_claims(pod)[1], strict=True))
    own = {key[1]: claim.spec for key, claim in claims.items() if not claim.group}
    for serial in count(1):
        refs = tuple(
            trial.new_claim(pod, ref, own[ref.name], serial) if ref.template and ref.name in own else ref
            for ref in pod.claims
        )
        yield replace(pod, uid=f"{pod.uid}#{serial}", name=f"{pod.name}#{serial}", claims=refs)
