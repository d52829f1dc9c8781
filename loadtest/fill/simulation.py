"""Fills a cluster in memory. The simulation finds the nodes that fit a pod, and a rule chooses among them."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from extender.cache.cluster import Cluster
from loadtest.fill import trace
from loadtest.fill.trace import WHOLE, Node, Pod
from loadtest.generator import GPU
from policy.config.settings import parse_policy
from policy.model import kinds
from policy.model.fields import Json
from policy.placement import demand
from policy.placement.estimator import CostEstimator, PricingInputs
from policy.placement.evaluator import Evaluator
from policy.placement.forecast_cache import ForecastCache

_KINDS = {kind.name: kind for kind in (kinds.CLASS, kinds.NODE, kinds.SLICE, kinds.CLAIM, kinds.POD)}


class Room(NamedTuple):
    """What a node has free."""

    cpu: int
    memory: int
    shares: tuple[int, ...]
    model: str

    def first_fit(self, pod: Pod) -> list[int]:
        """The GPUs that the scheduler's allocator would pick."""
        return [gpu for gpu, free in enumerate(self.shares) if free >= pod.share][: pod.gpus if pod.share else 0]

    def after(self, pod: Pod, gpus: Sequence[int]) -> "Room":
        shares = tuple([free - pod.share if gpu in gpus else free for gpu, free in enumerate(self.shares)])
        return Room(self.cpu - pod.cpu, self.memory - pod.memory, shares, self.model)


class Rule(Protocol):
    def place(self, pod: Pod, fitting: list[int], rooms: Sequence[Room]) -> tuple[int, Sequence[int]]:
        """The index of the node that it chooses, and the GPUs."""


def fill(nodes: Sequence[Node], pods: Sequence[Pod], rule: Rule) -> Json:
    """Nothing ends, and a pod that fits no node is dropped."""
    rooms = [Room(node.cpu, node.memory, (WHOLE,) * node.gpus, node.model) for node in nodes]
    largest, placed = [WHOLE * node.gpus for node in nodes], []
    for pod in pods:
        cpu, memory, gpus, share, models = pod
        fitting = [n for n, most in enumerate(largest) if most >= gpus * share]
        fitting = [n for n in fitting if (room := rooms[n])[0] >= cpu and room[1] >= memory]
        fitting = [n for n in fitting if rooms[n].model in models] if models else fitting
        placed.append(bool(fitting))
        if fitting:
            node, chosen = rule.place(pod, fitting, rooms)
            room = rooms[node] = rooms[node].after(pod, chosen)
            largest[node] = WHOLE * room.shares.count(WHOLE) or max(room.shares, default=0)
    return trace.outcome(nodes, pods, placed)


class Sampled:
    """Shows a rule only the nodes that the scheduler would: the first so many that fit, from where it last stopped."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._start = rule, 0

    def place(self, pod: Pod, fitting: list[int], rooms: Sequence[Room]) -> tuple[int, Sequence[int]]:
        enough = max(100, len(rooms) * max(5, 50 - len(rooms) // 125) // 100)
        first = bisect_left(fitting, self._start)
        sample = (fitting[first:] + fitting[:first])[:enough]
        self._start = sample[-1] + 1 if len(sample) == enough else self._start
        return self._rule.place(pod, sample, rooms)


class Packing:
    """dra-extender's own cache, verdicts and scores, with the objects that a cluster would send them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._cluster = Cluster(parse_policy(f"{{version: 1, scoring: {{pack: [{GPU}]}}}}".encode()))
        for obj in trace.hardware(nodes):
            self._put(obj)
        self._node_infos = [self._cluster.ledger.node_infos[node.name] for node in nodes]
        self._evaluators: dict[Pod, Evaluator] = {}

    def place(self, pod: Pod, fitting: list[int], rooms: Sequence[Room]) -> tuple[int, Sequence[int]]:
        """All GPUs have one capacity, so the verdict on one node that fits holds for the others."""
        cluster = self._cluster
        *claim, raw = trace.manifests(f"pod-{len(cluster.pods.items)}", pod)
        for obj in (*claim, raw):
            self._put(obj)
        parsed, node_infos = kinds.POD.parse(raw), [self._node_infos[n] for n in fitting]
        if pod not in self._evaluators:
            wanted = demand.demand_of(parsed, [kinds.CLAIM.parse(one) for one in claim], {})
            inputs = PricingInputs(cluster.classes.items, cluster.inventory.find, {})
            forecasts = ForecastCache(wanted.new_claims(), cluster.classes.items, cluster.minor, exact=False)
            self._evaluators[pod] = Evaluator(CostEstimator(wanted, inputs, forecasts))
        cluster.ledger.recompute()
        verdicts = [self._evaluators[pod].verdict(node_infos[0])] * len(fitting)
        points = cluster.packing.prioritize(parsed, node_infos, verdicts)
        node = fitting[points.index(max(points))]
        name, gpus = self._node_infos[node].node.name, rooms[node].first_fit(pod)
        share = {"request": "r", "driver": GPU, "pool": name, "consumedCapacity": {"share": str(pod.share)}}
        for one in claim:
            results = [share | {"device": f"gpu-{gpu}"} for gpu in gpus]
            self._put(one | {"status": {"allocation": {"devices": {"results": results}}}})
        self._put(raw | {"spec": raw["spec"] | {"nodeName": name}})
        return node, gpus

    def _put(self, obj: Json) -> None:
        kind = _KINDS[obj["kind"]]
        self._cluster.stores[kind.name].put(kind.key(obj["metadata"]), kind.parse(obj))
