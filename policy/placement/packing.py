"""Packs devices: a pod goes to the node whose worth to later pods it lowers least. `pod_mix` defines that worth."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import chain

from policy.model.caches import BoundedDict
from policy.model.claims import DeviceResult
from policy.model.pods import Pod
from policy.model.quantity import Amounts
from policy.placement import node_cards, wishes
from policy.placement.node_cards import Arrival, Hardware, Need, NodeCards
from policy.placement.pod_mix import PodKind, PodMix, Worth
from policy.placement.verdict import Verdict
from policy.placement.wishes import SentPod
from policy.state.node_info import TOP_SCORE, NodeInfo

WINDOW = 500
"""The mix is that of so many pods: the last that got devices."""
MAX_REMEMBERED = 50_000
"""The most ranks and worths that are kept, however many kinds of pod and node there are."""

_WITHOUT_DEVICES = [7 + 3 * score // TOP_SCORE for score in range(TOP_SCORE + 1)]
"""By the usual score. At the default weight, 7 outweighs the scheduler's own spreading of a Deployment."""

# A rank is one integer, as those are quick to compare. Each of these outweighs all that follow it, and lower is better.
_REFUSED, _AVOIDED, _LOST, _FREE, _NOT_HEALTHY = 2**61, 2**60, 2**24, 2, 1
_LOSS_STEPS = 1000
"""Losses that differ by less than a thousandth of a card are ties."""


class Packer:
    """Scores nodes for a policy that packs these drivers' devices. It keeps the mix of pods, and the pods in flight."""

    def __init__(self, drivers: Collection[str], find_node: Callable[[str], NodeInfo | None]) -> None:
        """`find_node` gives the ledger's entry for a name."""
        self.drivers, self._find_node = drivers, find_node
        self._kinds: deque[PodKind] = deque(maxlen=WINDOW)
        self._models: BoundedDict[int, frozenset[str]] = BoundedDict(2 * WINDOW)
        self._news = 0
        """How much has been learned since the mix was made, in pods."""
        self._ranking = _Ranking(PodMix())
        self._sent: dict[str, SentPod] = {}
        self._arrivals: dict[str, dict[str, Arrival]] = {}
        """By node and UID, those of the pods in flight that were sent to one node only."""

    def learn(self, node_info: NodeInfo, total: Amounts, results: Iterable[DeviceResult], selectors: int) -> bool:
        """Adds a pod that runs on the node to the mix. False if it has none of the packed devices."""
        need = node_cards.need_of(total, results, self.drivers)
        for hardware in self._hardware(node_info) if need.devices else ():
            if taken := hardware.shares_of(need.devices):
                self._learn_models(selectors, {hardware.model})
                self._kinds.append(PodKind(len(taken), max(taken), need.cpu, need.memory, hardware.driver, selectors))
                self._news += 1
        return bool(need.devices)

    def scores(
        self,
        pod: Pod,
        selectors: int,
        node_infos: Sequence[NodeInfo],
        verdicts: Sequence[Verdict],
        usual: Callable[[Sequence[NodeInfo], Sequence[Verdict]], list[int]],
    ) -> list[int]:
        """From 0 to 10. The pod then counts where it scores best, until `forget`. `selectors` is as in a `PodKind`.

        The best node gets all the points and the rest none: any less loses to the scheduler's spreading. A pod that
        takes no packed device may have many best nodes, and the `usual` scores then rank those.
        """
        self.forget(pod.uid)
        distinct = dict.fromkeys(verdicts)
        if not (needs := self._needs(distinct)):
            return [0] * len(verdicts)
        takes_devices = any(need.devices for need in needs.values())
        nodes = self._read_all(node_infos)
        if takes_devices:
            self._learn_models(selectors, {hardware.model for node in set(nodes) for hardware, _ in node.cards})
        tables = self._tables(needs)
        if len(distinct) == 1:  # The usual case, and every pod pays for this loop on every node.
            ranks = list(map(tables[verdicts[0]].__getitem__, nodes))
        else:
            ranks = [_REFUSED if v.reason else tables[v][node] for node, v in zip(nodes, verdicts, strict=True)]
        best = _best(ranks, self._groups(pod, node_infos, verdicts, needs, takes_devices))
        if takes_devices:
            chosen = [min([(node_infos[index].node.name, index) for index in tied])[1] for tied in best]
            earned = [TOP_SCORE] * len(chosen)
        elif len(chosen := list(chain.from_iterable(best))) == len(ranks):
            return usual(node_infos, verdicts)
        else:
            by_room = usual([node_infos[index] for index in chosen], [verdicts[index] for index in chosen])
            earned = list(map(_WITHOUT_DEVICES.__getitem__, by_room))
        if takes_devices or len(chosen) == 1:
            names = [node_infos[index].node.name for index in chosen]
            self._send(pod, names, nodes[chosen[0]], needs[verdicts[chosen[0]]])
        points = [0] * len(ranks)
        for index, score in zip(chosen, earned, strict=True):
            points[index] = score
        return points

    def ranks(self, node_infos: Sequence[NodeInfo], verdicts: Sequence[Verdict]) -> list[int]:
        """For nodes that all fit. Lower is better."""
        tables = self._tables(self._needs(dict.fromkeys(verdicts)))
        return [tables[verdict][node] for node, verdict in zip(self._read_all(node_infos), verdicts, strict=True)]

    def forget(self, uid: str) -> None:
        """The pod is in flight no more: the ledger shows it, or its attempt has failed."""
        sent = self._sent.pop(uid, None)
        if sent and len(sent.nodes) == 1:
            del self._arrivals[name := sent.nodes[0]][uid]
            if not self._arrivals[name]:
                del self._arrivals[name]
            self._outdate(name)

    def _send(self, pod: Pod, names: list[str], first: NodeCards, need: Need) -> None:
        """The scheduler goes on to the next pod at once, so a burst would otherwise be scored on stale figures."""
        self._sent[pod.uid] = SentPod(pod, names)
        if len(names) == 1:
            # The scheduler knows where it put each pod. If it sees room that we do not, they went elsewhere.
            for uid in () if first.has_room(need) else list(self._arrivals.get(names[0], ())):
                self.forget(uid)
            self._arrivals.setdefault(names[0], {})[pod.uid] = Arrival(pod.uid, tuple(pod.claim_keys()), need)
            self._outdate(names[0])

    def _outdate(self, name: str) -> None:
        if node_info := self._find_node(name):
            node_info.packed = (None, *node_info.packed[1:])

    def _needs(self, verdicts: Iterable[Verdict]) -> dict[Verdict, Need]:
        """Where the allocator's pick could not be foreseen, the pod is taken to need what it does elsewhere."""
        needs = {v: node_cards.need_for(v.cost, self.drivers) for v in verdicts if not v.reason}
        foreseen = next((need for verdict, need in needs.items() if not verdict.cost.is_guess), None)
        return {verdict: foreseen if foreseen and verdict.cost.is_guess else need for verdict, need in needs.items()}

    def _learn_models(self, selectors: int, models: set[str]) -> None:
        """No selector is evaluated: a model passes if such a pod has run on it, or the scheduler has offered it."""
        known = self._models.pop(selectors, frozenset())
        self._models[selectors] = known | models
        if not models <= known and any(kind.selectors == selectors for kind in self._kinds):
            self._news += WINDOW

    def _read_all(self, node_infos: Sequence[NodeInfo]) -> list[NodeCards]:
        """`NodeInfo.packed` holds the `free` and `generation` that were read, the result, and then the hardware."""
        return [
            kept[2] if (kept := n.packed)[0] is n.free and kept[1] == n.generation else self._read(n)
            for n in node_infos
        ]

    def _read(self, node_info: NodeInfo) -> NodeCards:
        name, hardware = node_info.node.name, self._hardware(node_info)
        node = node_cards.read(node_info, hardware, self._arrivals.get(name, {}).values())
        if node_info.generation:
            node_info.packed = (node_info.free, node_info.generation, node, self._source(node_info), hardware)
        return node

    def _hardware(self, node_info: NodeInfo) -> tuple[Hardware, ...]:
        if node_info.packed[3:4] == (self._source(node_info),):
            hardware: tuple[Hardware, ...] = node_info.packed[4]
            return hardware
        return node_cards.hardware_of(node_info, self.drivers)

    def _source(self, node_info: NodeInfo) -> object:
        return self, node_info.node, node_info.layout

    def _tables(self, needs: dict[Verdict, Need]) -> dict[Verdict, "_Ranks"]:
        """A new mix makes all that was worked out useless, so it waits until a quarter of its pods are new."""
        if self._news * 4 > len(self._kinds):
            models = {kind.selectors: self._models.get(kind.selectors, ()) for kind in self._kinds}
            self._ranking, self._news = _Ranking(PodMix(self._kinds, models)), 0
        return {verdict: self._ranking.table(need, verdict.cost.healthy) for verdict, need in needs.items()}

    def _groups(
        self,
        pod: Pod,
        node_infos: Sequence[NodeInfo],
        verdicts: Sequence[Verdict],
        needs: dict[Verdict, Need],
        takes_devices: bool,
    ) -> Sequence[Hashable] | None:
        """The order of a claim's alternatives is a wish too, which the scheduler scores."""
        columns: list[Sequence[Hashable]] = []
        if preferences := pod.constraints.preferences:
            columns.append(wishes.groups(pod, preferences, node_infos, self._sent.values() if takes_devices else None))
        requests = {verdict: frozenset(result.request for result, _ in verdict.cost.allocated) for verdict in needs}
        if len({own for own in requests.values() if any("/" in name for name in own)}) > 1:
            columns.append([requests.get(verdict) for verdict in verdicts])
        return list(zip(*columns, strict=True)) if columns else None


def _best(ranks: list[int], groups: Sequence[Hashable] | None) -> list[list[int]]:
    """For each group, the indices of its nodes of the lowest rank."""
    if groups is None:
        lowest = min(ranks)
        return [[index for index, rank in enumerate(ranks) if rank == lowest]]
    found: dict[Hashable, list[int]] = {}
    for index, (rank, group) in enumerate(zip(ranks, groups, strict=True)):
        if rank == _REFUSED:
            continue
        if (tied := found.get(group)) is None or rank < ranks[tied[0]]:
            found[group] = [index]
        elif rank == ranks[tied[0]]:
            tied.append(index)
    return list(found.values())


class _Ranking:
    """Ranks nodes by one mix, and remembers what it has worked out until that grows too large."""

    def __init__(self, mix: PodMix) -> None:
        self._mix = mix
        self._tables: dict[tuple[Need, bool], _Ranks] = {}
        self._nodes: dict[NodeCards, float] = {}
        self._worths: dict[tuple[Hardware, tuple[int, ...], tuple[int, ...]], Worth] = {}
        self.remembered = 0

    def table(self, need: Need, healthy: bool) -> "_Ranks":
        if self.remembered > MAX_REMEMBERED:
            self._tables, self._nodes, self._worths, self.remembered = {}, {}, {}, 0
        if (table := self._tables.get((need, healthy))) is None:
            table = self._tables[need, healthy] = _Ranks(self, need, healthy)
            self.remembered += 10 + len(need.devices)
        return table

    def worth_now(self, node: NodeCards) -> float:
        if (worth := self._nodes.get(node)) is None:
            each = [self.worth(hardware, free, ()).given(node.cpu, node.memory) for hardware, free in node.cards]
            worth = self._nodes[node] = sum(each)
        return worth

    def worth(self, hardware: Hardware, free: tuple[int, ...], taken: tuple[int, ...]) -> Worth:
        if (worth := self._worths.get(key := (hardware, free, taken))) is None:
            left = node_cards.after_taking(free, taken)
            worth = self._worths[key] = self._mix.worth(hardware.driver, hardware.model, left, hardware.node_cpu)
            self.remembered += 4
        return worth


class _Ranks(dict[NodeCards, int]):
    """The rank of each node for one need."""

    def __init__(self, ranking: _Ranking, need: Need, healthy: bool) -> None:
        self._ranking, self._need, self._healthy = ranking, need, healthy
        self._taken: dict[Hardware, tuple[int, ...]] = {}

    def __missing__(self, node: NodeCards) -> int:
        """Ties go to the fullest node, or for a pod that takes no device, to those that have none."""
        ranking, (cpu, memory, devices) = self._ranking, self._need
        loss, left = ranking.worth_now(node), 0
        for hardware, free in node.cards:
            if (taken := self._taken.get(hardware)) is None:
                taken = self._taken[hardware] = hardware.shares_of(devices)
            loss -= ranking.worth(hardware, free, taken).given(node.cpu - cpu, node.memory - memory)
            left += sum(free) if devices else 1
        ranking.remembered += 1
        rank = self[node] = (
            node.avoided * _AVOIDED
            + round(loss * _LOSS_STEPS) * _LOST
            + left * _FREE
            + (not self._healthy) * _NOT_HEALTHY
        )
        return rank
