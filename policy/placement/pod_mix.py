"""What a node's free cards are worth to the pods that the cluster has lately run.

The worth of a node is the number of cards that such pods could still put to work on it:

1. Each card is worth the most that the pods' shares could fill of it, and less if few pods are small enough.
2. Filling the cards takes CPU and memory. The sum of step 1 shrinks as the node runs short of either.
3. Pods of several cards add what they could take of the node, and so does a pod of the whole node, seen or not.

Shares of a card are in hundredths, CPU is in thousandths of a core, and memory is in MiB.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

WHOLE = 100
"""A whole card."""

_RARE = 0.02
"""Room that only this share of the pods could use is worth half."""
_LARGE_POD_WEIGHT = 0.3
_WHOLE_NODE_WEIGHT = 0.012
_MAX_SHARES = 24
_MAX_LARGE_KINDS = 8
_MAX_SHARPNESS = 32
_MAX_NEED = 1e9
"""More could overflow when raised to the sharpness."""


class PodKind(NamedTuple):
    """What one pod takes of one driver's cards, and of the node."""

    cards: int
    share: int
    """Of each of them."""
    cpu: int
    memory: int
    driver: str
    selectors: int
    """A hash of all that decides which models of card it may have."""


class _Fill(NamedTuple):
    """What the free part of one card is worth, and what filling it would take."""

    worth: float = 0
    cpu: float = 0
    memory: float = 0
    most: int = 0


class _LargePods(NamedTuple):
    """Pods of several whole cards that could go on a node, if it has the CPU and memory."""

    cpu: int
    memory: int
    pods: int
    worth: float
    """Of each."""


class Worth(NamedTuple):
    """The worth of a node's free cards, as a function of its free CPU and memory."""

    cards: float
    cpu_needed: float
    memory_needed: float
    sharpness: float
    large_pods: tuple[_LargePods, ...]
    whole_node: float
    node_cpu: int

    def given(self, cpu: int, memory: int) -> float:
        """The least of what the cards, the CPU and the memory allow, with the corners rounded off by a p-norm.

        The more pods differ, the rounder the corners are: CPU beyond the usual need may still be wanted.
        """
        cards, cpu_needed, memory_needed, sharpness, large_pods, whole_node, node_cpu = self
        cpu, memory = cpu if cpu > 0 else 1, memory if memory > 0 else 1
        shortness = 1 + (cpu_needed / cpu) ** sharpness + (memory_needed / memory) ** sharpness
        worth: float = cards * shortness ** (-1 / sharpness)
        for pod_cpu, pod_memory, pods, each in large_pods:
            worth += min(pods, cpu // pod_cpu, memory // pod_memory) * each
        return worth + whole_node * (1 + cpu / node_cpu) / 2 if whole_node else worth


class PodMix:
    """A fixed sample of pods. `models` gives, for each `selectors`, the models of card that are known to pass them."""

    def __init__(self, kinds: Collection[PodKind] = (), models: Mapping[int, Collection[str]] | None = None) -> None:
        self._kinds, self._models = Counter(kinds), models or {}
        self._users: dict[tuple[str, str], _Users] = {}
        self._by_selectors: dict[tuple[str, frozenset[int]], _Users] = {}

    def worth(self, driver: str, model: str, free: Sequence[int], node_cpu: int) -> Worth:
        """`free` has the free share of each card."""
        users = self._users.get((driver, model)) or self._users_of(driver, model)
        cards = cpu = memory = 0.0
        for share in free:
            if share:
                fill = users[share]
                cards, cpu, memory = cards + fill.worth, cpu + fill.cpu, memory + fill.memory
        whole = free.count(WHOLE)
        large_pods = [
            _LargePods(kind.cpu or 1, kind.memory or 1, whole // kind.cards, weight * kind.cards * _LARGE_POD_WEIGHT)
            for kind, weight in (users.large if whole > 1 else ())
            if kind.cards <= whole
        ]
        whole_node = whole * _WHOLE_NODE_WEIGHT if whole == len(free) > 1 else 0
        # Where pods differ, the frugal ones can fill a node that is short, so less than the mean will do.
        cpu, memory = min(cpu / (1 + users.variation), _MAX_NEED), min(memory / (1 + users.variation), _MAX_NEED)
        return Worth(cards, cpu, memory, users.sharpness, tuple(large_pods), whole_node, node_cpu or 1)

    def _users_of(self, driver: str, model: str) -> "_Users":
        """Models that the same pods may have share the work."""
        passed = frozenset(selectors for selectors, models in self._models.items() if model in models)
        if (driver, passed) not in self._by_selectors:
            own = {kind: count for kind, count in self._kinds.items() if kind.driver == driver}
            pods = sum(own.values())
            weights = {kind: count / pods for kind, count in own.items() if kind.selectors in passed}
            self._by_selectors[driver, passed] = _Users(weights, _variation(own))
        users = self._users[driver, model] = self._by_selectors[driver, passed]
        return users


class _Users(dict[int, _Fill]):
    """The pods that may have one model of card. It maps a card's free share to how they would fill it."""

    def __init__(self, weights: Mapping[PodKind, float], variation: float) -> None:
        super().__init__({0: _Fill()})
        self.variation = variation
        self.sharpness = min(1 + 1 / variation, _MAX_SHARPNESS) if variation else _MAX_SHARPNESS
        self.large = _sample({kind: w for kind, w in weights.items() if kind.cards > 1 and kind.share == WHOLE})
        by_share: dict[int, tuple[float, float, float]] = {}
        for kind, weight in weights.items():
            total, cpu, memory = by_share.get(kind.share, (0, 0, 0))
            each = weight / kind.cards
            by_share[kind.share] = total + weight, cpu + each * kind.cpu, memory + each * kind.memory
        self._shares = sorted(by_share.items(), key=lambda item: item[1], reverse=True)[:_MAX_SHARES]

    def __missing__(self, free: int) -> _Fill:
        """The next pod is any that fits, by its weight, and the rest of the card is then filled likewise."""
        fitting = cpu = memory = 0.0
        most = 0
        for share, (weight, own_cpu, own_memory) in self._shares:
            if share <= free:
                rest = self[free - share]
                fitting, most = fitting + weight, max(most, share + rest.most)
                cpu, memory = cpu + own_cpu + weight * rest.cpu, memory + own_memory + weight * rest.memory
        worth = most / WHOLE * fitting / (fitting + _RARE)
        fill = self[free] = _Fill(worth, cpu / fitting, memory / fitting, most) if fitting else _Fill()
        return fill


def _variation(counts: Mapping[PodKind, int]) -> float:
    """How much pods differ in the CPU or memory that they take for a card: the mean deviation, over the mean."""
    found = [0.0]
    cards = sum(count * kind.share for kind, count in counts.items())
    for resource in ("cpu", "memory"):
        amounts = [(count, getattr(kind, resource) / kind.cards, kind.share) for kind, count in counts.items()]
        if total := sum(count * amount for count, amount, _ in amounts):
            found.append(sum(count * abs(amount - share * total / cards) for count, amount, share in amounts) / total)
    return max(found)


def _sample(weights: Mapping[PodKind, float]) -> list[tuple[PodKind, float]]:
    """A few kinds that stand for them all: in order of size, those at even steps of the total weight."""
    if len(weights) <= _MAX_LARGE_KINDS:
        return list(weights.items())
    step, passed, found = sum(weights.values()) / _MAX_LARGE_KINDS, 0.0, []
    for kind, weight in sorted(weights.items()):
        if steps := round((passed + weight) / step) - round(passed / step):
            found.append((kind, steps * step))
        passed += weight
    return found
