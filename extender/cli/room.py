"""Counts how many pods like one would fit."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from extender.cli import what_if
from extender.cli.what_if import WhatIf
from policy.devices import forecast
from policy.model.pods import Pod
from policy.placement.node_info import NodeInfo
from policy.placement.verdict import Verdict

MAX_PLACEMENTS = 5000
"""Pods with claims are placed one by one, and counting stops here, or at a pick that we cannot foresee."""
_MAX_PER_NODE = 128
_MAX_SECONDS = 10
"""Of processor time. Each pod that shares a claim makes the next one slower to place."""


class Room(NamedTuple):
    """How many pods fit, and what then stops the next."""

    pods: int
    limits: dict[str, int]
    """The number of nodes for each cause."""
    complete: bool = True


def measure(trial: WhatIf, pod: Pod, nodes: Iterable[str]) -> Room:
    """Fills the nodes in order. It changes the trial, so it comes last."""
    copies, placed, steps = _copies(trial, pod), 0, 0
    limits: Counter[str] = Counter()
    until = time.process_time() + _MAX_SECONDS
    for node in nodes:
        before = placed
        while True:
            copy = next(copies) if placed else pod
            (node_info,) = trial.node_infos(copy, [node])
            (verdict,) = trial.verdicts(copy, [node_info])
            if verdict.reason:
                limits[what_if.cause_of(verdict)] += 1
                break
            if not (pod.claims or verdict.cost.allocated or trial.cluster.quotas.limit(pod.namespace)):
                fitting, resource = _by_division(verdict, node_info)
                placed += fitting
                limits[what_if.cause_of(verdict.short_of(resource, resolvable=True))] += 1
                break
            too_long = steps == MAX_PLACEMENTS or placed - before == _MAX_PER_NODE or time.process_time() > until
            if too_long or verdict.cost.doubt not in ("", forecast.ORDER, forecast.GATE):
                return Room(placed + 1, {}, complete=False)
            trial.place(copy, node, verdict.cost)
            placed, steps = placed + 1, steps + 1
    return Room(placed, dict(limits.most_common()))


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
