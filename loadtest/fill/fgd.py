"""Fragmentation Gradient Descent, the paper's rule. It is told the mix of pods beforehand, and chooses the GPU too."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from loadtest.fill.simulation import Room
from loadtest.fill.trace import WHOLE, Pod

_POPULAR = 0.95
"""The target workload is the commonest kinds of pod, up to this share of all."""


class Fgd:
    """A pod goes where it adds least to the free GPUs that a pod drawn from the target workload could not use."""

    def __init__(self, pods: Sequence[Pod]) -> None:
        kinds = Counter(pod._replace(memory=0) for pod in pods).most_common()
        popular = kinds[: bisect_right(list(accumulate(count for _, count in kinds)), _POPULAR * len(pods)) + 1]
        total = sum(count for _, count in popular)
        by_gpus: dict[Pod, list[tuple[int, float]]] = {}
        for kind, count in sorted(popular):
            if kind.share:
                by_gpus.setdefault(kind._replace(cpu=0), []).append((kind.cpu, count / total))
        self._workload = [
            (kind, [cpu for cpu, _ in own], [0, *accumulate(weight for _, weight in own)])
            for kind, own in by_gpus.items()
        ]
        """For each request for GPUs, the pods' CPUs in order, and the share of the workload up to each."""
        self._usable_by_kind = cache(self._usable_by_kind)  # type: ignore[method-assign]
        self._fragmentation = cache(self._fragmentation)  # type: ignore[method-assign]
        self._choices: dict[Pod, dict[Room, tuple[int, Sequence[int]]]] = {}

    def place(self, pod: Pod, fitting: list[int], rooms: Sequence[Room]) -> tuple[int, Sequence[int]]:
        known = self._choices.setdefault(pod._replace(memory=0), {})
        choices = [known.get(room := rooms[n]) or known.setdefault(room, self._choose(pod, room)) for n in fitting]
        scores = [score for score, _ in choices]
        best = scores.index(max(scores))
        return fitting[best], choices[best][1]

    def _choose(self, pod: Pod, room: Room) -> tuple[int, Sequence[int]]:
        """The node's score, which as a scheduler plugin's is a whole number from 0 to 100, and the best GPUs."""
        picks = [room.first_fit(pod)]
        if 0 < pod.share < WHOLE:
            picks = [[room.shares.index(free)] for free in dict.fromkeys(room.shares) if free >= pod.share]
        before = self._of(room)
        gains = [(int(100 / (1 + math.exp((self._of(room.after(pod, p)) - before) / WHOLE))), p) for p in picks]
        return max(gains, key=lambda gain: gain[0])

    def _of(self, room: Room) -> float:
        return self._fragmentation(room.cpu, tuple(sorted(room.shares)), room.model)

    def _fragmentation(self, cpu: int, shares: tuple[int, ...], model: str) -> float:
        """A pod that takes no GPU, or cannot run here, finds all useless. Any other, the GPUs that have too little."""
        usable = self._usable_by_kind(shares, model)
        return sum(shares) - sum([amount * weights[bisect_right(cpus, cpu)] for amount, cpus, weights in usable])

    def _usable_by_kind(self, shares: tuple[int, ...], model: str) -> list[tuple[int, list[int], list[float]]]:
        found = []
        for kind, cpus, weights in self._workload:
            enough = [free for free in shares if free >= kind.share]
            if len(enough) >= kind.gpus and (not kind.models or model in kind.models):
                found.append((sum(enough), cpus, weights))
        return found
