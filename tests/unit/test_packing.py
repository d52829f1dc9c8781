"""Packing, from the objects that the watches bring to the scores of the prioritize verb."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from extender.cache import packing as cache
from extender.cache.cluster import Cluster
from extender.sandbox import objects
from extender.verbs import filter as verbs
from extender.verbs.wire import ExtenderArgs
from loadtest.fill import fgd, simulation, trace
from policy.config.settings import parse_policy
from policy.model import kinds
from policy.placement import demand, packing, scoring
from policy.placement.estimator import CostEstimator, PricingInputs
from policy.placement.evaluator import Evaluator
from policy.placement.forecast_cache import ForecastCache
from policy.state.node_info import PodInfo
from tests.support.builders import DRIVER, allocated, running
from tests.support.partitions import partitioned

PACKS = f"{{version: 1, scoring: {{pack: [{DRIVER}]}}}}".encode()
KINDS = {kind.name: kind for kind in (kinds.CLASS, kinds.NODE, kinds.SLICE, kinds.CLAIM, kinds.POD)}
PREFERRED, HOSTNAME = "preferredDuringSchedulingIgnoredDuringExecution", "kubernetes.io/hostname"
TAINTED = {"taints": [{"key": "broken", "effect": "NoSchedule"}]}
SHAREABLE = {"allowMultipleAllocations": True, "capacity": {"memory": {"value": "100"}}}


def gpu_node(name, gpus=4, taken=0, cpu=96, labels=None, model="A", **more):
    devices = [objects.device(f"d{n}", {"model": model}, **more) for n in range(gpus)]
    held = [allocated(name, *(f"d{n}" for n in range(taken)), node=name)] if taken else []
    return [objects.node(name, cpu, "1Ti", labels), objects.resource_slice(name, DRIVER, devices), *held]


class Scheduler:
    """Offers each pod the nodes that fit it, and binds it to the first of those that score best."""

    def __init__(self, *groups, policy=PACKS):
        self.cluster, self.count = Cluster(parse_policy(policy)), 0
        self.put(objects.device_class(DRIVER), *(obj for group in groups for obj in group))

    def put(self, *made):
        for obj in made:
            kind = KINDS[obj["kind"]]
            self.cluster.stores[kind.name].put(kind.key(obj["metadata"]), kind.parse(obj))

    def offer(self, gpus=1, cpu=0, share=None, model=None, request=None, **spec):
        name = f"p{(count := self.count)}"
        exactly = {"capacity": {"requests": {"memory": str(share)}}} if share else {}
        if model:
            exactly["selectors"] = objects.selectors(f'device.attributes["{DRIVER}"].model == "{model}"')
        claims = [objects.claim(name, request or objects.request(DRIVER, gpus, **exactly))] if gpus else []
        self.count, self.made = count + 1, [*claims, objects.pod(name, cpu, claims=[name] * len(claims), **spec)]
        self.put(*self.made)
        cluster, self.pod = self.cluster, kinds.POD.parse(self.made[-1])
        wanted = demand.demand_of(self.pod, list(map(kinds.CLAIM.parse, claims)), {})
        forecasts = ForecastCache(wanted.new_claims(), cluster.classes.items, cluster.minor, exact=True)
        inputs = PricingInputs(cluster.classes.items, cluster.inventory.find, {})
        node_infos = list(cluster.ledger.node_infos.values())
        verdicts = Evaluator(CostEstimator(wanted, inputs, forecasts)).verdicts(node_infos)
        self.verdicts = {n: v for n, v in zip(node_infos, verdicts, strict=True) if not v.reason}
        return list(self.verdicts), list(self.verdicts.values())

    def scores(self, *args, **more):
        """The nodes that get any points. The pod stays in flight."""
        node_infos, verdicts = self.offer(*args, **more)
        points = self.cluster.packing.prioritize(self.pod, node_infos, verdicts)
        return {n.node.name: score for n, score in zip(node_infos, points, strict=True) if score}

    def best(self, *args, **more):
        """The same for a pod that is then deleted."""
        scores = self.scores(*args, **more)
        self.cluster.pods.drop(self.pod.uid)
        return set(scores)

    def planned(self, *args, **more):
        """The node that a plan would choose. Unlike the verb, that leaves what is kept of each node as it was."""
        node_infos, verdicts = self.offer(*args, **more)
        ranks = scoring.ranks(node_infos, verdicts, self.cluster.policy.scoring, self.cluster.packing.packer())
        return node_infos[ranks.index(min(ranks))].node.name

    def place(self, *args, on=None, **more):
        scores = self.scores(*args, **more)
        return self.bind(on or max(scores, key=scores.get))

    def allocate(self, node):
        results = [
            {"request": r.request, **r.device.to_json()}
            | ({"consumedCapacity": {"memory": f"{r.consumed['memory']}n"}} if r.consumed else {})
            for r, _ in self.verdicts[self.cluster.ledger.node_infos[node]].cost.allocated
        ]
        self.put(*(c | {"status": {"allocation": {"devices": {"results": results}}}} for c in self.made[:-1]))

    def bind(self, node):
        self.allocate(node)
        self.put(self.made[-1] | {"spec": self.made[-1]["spec"] | {"nodeName": node}})
        return node


MIXED = (gpu_node("a"), gpu_node("c", taken=2), gpu_node("b", taken=2), gpu_node("d", taken=3), [objects.node("plain")])


@pytest.mark.parametrize(
    ("gpus", "scores"), [(1, {"d": 10}), (2, {"b": 10}), (0, {"plain": 9})], ids=["fullest", "by-name", "no-claim"]
)
def test_with_nothing_learned_the_fullest_node_wins(gpus, scores):
    assert Scheduler(*MIXED).scores(gpus, cpu=1) == scores


@pytest.mark.parametrize(("policy", "scoring_nodes"), [(PACKS, ["d"]), (b"version: 1", ["a", "c", "b", "d"])])
async def test_the_prioritize_verb_packs_exactly_when_the_policy_says(monkeypatch, policy, scoring_nodes):
    scheduler = Scheduler(*MIXED, policy=policy)
    node_infos, verdicts = scheduler.offer()
    names = [node_info.node.name for node_info in node_infos]
    filtered = SimpleNamespace(names=names, node_infos=node_infos, verdicts=verdicts)
    monkeypatch.setattr(verbs, "_just_filtered", lambda *_: filtered)
    context = SimpleNamespace(cluster=scheduler.cluster, require_ready=lambda: None)
    reply = await verbs.prioritize(context, ExtenderArgs(scheduler.pod, names, None))
    assert [item["Host"] for item in reply if item["Score"]] == scoring_nodes


@pytest.mark.parametrize("cpu", [0, 1, 6, 10, 11, 12])
@pytest.mark.parametrize("gpus", [2, 8])
def test_like_pods_fill_one_node_before_the_next(cpu, gpus):
    scheduler = Scheduler(*(gpu_node(name, gpus, cpu=12 * gpus, model=name) for name in "abcd"))
    placed = Counter(scheduler.place(cpu=cpu) for _ in range(gpus * 3 // 2))
    assert placed == {"a": gpus, "b": gpus // 2}


@pytest.mark.parametrize(("share", "per_node"), [(30, 6), (50, 4), (81, 2)])
def test_like_shares_fill_one_node_before_the_next(share, per_node):
    scheduler = Scheduler(*(gpu_node(name, 2, **SHAREABLE) for name in "abc"))
    assert Counter(scheduler.place(share=share, cpu=2) for _ in range(per_node + 1)) == {"a": per_node, "b": 1}


def test_a_share_goes_where_it_leaves_no_sliver():
    scheduler = Scheduler(*(gpu_node(name, 1, **SHAREABLE) for name in "abc"))
    for share, node in ((60, "a"), (60, "b"), (40, "b"), (50, "c")):
        scheduler.place(share=share, on=node)
    assert (scheduler.best(share=40), scheduler.best(share=50)) == ({"a"}, {"c"})


def test_a_pod_keeps_off_the_fullest_node_if_it_would_take_the_cpus_that_its_gpus_need():
    scheduler = Scheduler(gpu_node("full", 8, cpu=64), gpu_node("rich", 8, cpu=200))
    for node in ["full"] * 4 + ["rich"]:
        scheduler.place(cpu=8, on=node)
    assert scheduler.best(cpu=8) == {"full"}
    assert scheduler.best(cpu=30) == {"rich"}
    assert scheduler.best(gpus=0, cpu=30) == {"rich"}


def test_a_pod_that_takes_any_model_leaves_the_one_that_others_need():
    scheduler = Scheduler(gpu_node("a", 8), gpu_node("b", 8, model="B"))
    for _ in range(5):
        scheduler.place(model="A")
    scheduler.place(on="b")
    assert scheduler.best() == {"b"}


def test_the_pods_that_run_at_the_start_are_the_mix_and_later_ones_take_their_place(monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 4)
    pods = [
        obj
        for n in range(4)
        for obj in (allocated(f"c{n}", f"d{n}", node="old"), running(f"r{n}", 20, "old", claims=[f"c{n}"]))
    ]
    scheduler = Scheduler(gpu_node("old"), pods, gpu_node("poor", 4, 1, cpu=40), gpu_node("rich", 8, 1, cpu=900))
    scheduler.put(*gpu_node("new", 4))
    assert scheduler.best(cpu=30) == {"rich"}
    for _ in range(4):
        scheduler.place(cpu=1, on="new")
    assert scheduler.best(cpu=30) == {"poor"}


def test_partitions_count_as_the_card_that_they_are():
    """The first node has three whole cards. The second has one left, which is offered as more devices than those."""
    cut = partitioned("cut", cards=2, parts=4)
    scheduler = Scheduler(gpu_node("whole", 4, 1), cut, [allocated("held", "card-0", node="cut")])
    assert scheduler.best() == {"cut"}


def broken(made, *names):
    for device in made[1]["spec"]["devices"]:
        device |= TAINTED if device["name"] in names else {}
    return made


CHANGES = {
    "allocation": lambda s: s.put(allocated("more", "d1", "d2", node="b")),
    "release": lambda s: s.cluster.claims.drop(("default", "a")),
    "broken-devices": lambda s: s.put(broken(gpu_node("b"), "d1", "d2")[1]),
    "fewer-devices": lambda s: s.put(gpu_node("b", 2)[1]),
    "cpu-taken": lambda s: s.put(running("hog", 80, node="a")),
    "node-shrinks": lambda s: s.put(objects.node("a", 16, "1Ti")),
    "soft-taint": lambda s: s.put(
        gpu_node("a")[0] | {"spec": {"taints": [{"key": "k", "effect": "PreferNoSchedule"}]}}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_score_follows_each_change_of_a_node(change):
    scheduler = Scheduler(gpu_node("a", taken=2), gpu_node("b", taken=1), gpu_node("z", 1))
    scheduler.place(cpu=8, on="z")
    assert scheduler.planned(cpu=16) == "a"
    CHANGES[change](scheduler)
    assert scheduler.planned(cpu=16) == "b"


@pytest.mark.parametrize("fault", [TAINTED, {"attributes": {"model": {"string": "broken"}}}], ids=["taint", "health"])
def test_a_broken_device_is_not_free(fault):
    rule = f"""drivers: [{{name: {DRIVER}, unhealthySelector: 'device.attributes["{DRIVER}"].model == "broken"'}}]"""
    damaged = gpu_node("b", taken=1)
    for device in damaged[1]["spec"]["devices"][2:]:
        device |= fault
    assert Scheduler(gpu_node("a", taken=2), damaged, policy=PACKS[:-1] + f", {rule}}}".encode()).best() == {"b"}


def test_a_node_whose_cards_are_replaced_is_known_by_their_model():
    scheduler = Scheduler(gpu_node("a", 8, 4), gpu_node("b", 8, 1))
    scheduler.place(model="A")
    assert scheduler.planned() == "a"
    scheduler.put(gpu_node("b", 8, model="B")[1])
    assert scheduler.planned() == "b"


def test_the_devices_of_a_pod_that_is_being_bound_are_taken_before_its_claim_is_seen():
    scheduler = Scheduler(gpu_node("a", taken=2), gpu_node("b", taken=1))
    assert scheduler.planned() == "a"
    results = tuple(result for result, _ in scheduler.offer(2)[1][1].cost.allocated)
    scheduler.cluster.assume(PodInfo(scheduler.pod, "b", {}, {}, "binding", results=results), 0)
    assert scheduler.planned() == "b"


def test_a_tie_goes_to_healthy_devices_and_a_pick_that_is_unknown_wins_nothing_by_that():
    scheduler = Scheduler(gpu_node("a", taken=1), gpu_node("b", taken=2), gpu_node("c", taken=2))
    scheduler.place(on="a")
    node_infos, verdicts = scheduler.offer()
    verdicts[0].cost.is_guess, verdicts[0].cost.allocated, verdicts[2].cost.healthy = True, (), True
    assert scheduler.cluster.packing.prioritize(scheduler.pod, node_infos, verdicts) == [0, 0, 10]


def test_a_pair_of_free_cards_is_kept_for_the_pods_that_need_two():
    scheduler = Scheduler(gpu_node("two", taken=2), gpu_node("three", taken=1), gpu_node("z", 2))
    assert scheduler.planned() == "two"
    scheduler.place(2, on="z")
    assert scheduler.planned() == "three"


def test_the_next_score_follows_a_change_of_policy():
    scheduler = Scheduler(*MIXED, policy=PACKS.replace(DRIVER.encode(), b"other.example.com"))
    assert len(scheduler.best()) == 4
    list(scheduler.cluster.adopt(parse_policy(PACKS)))
    assert scheduler.best() == {"d"}


@pytest.mark.parametrize("generation", [0, -1])
def test_a_copy_of_a_node_is_scored_as_it_would_be_and_leaves_the_real_one_alone(generation):
    scheduler = Scheduler(gpu_node("a", taken=2), gpu_node("b", taken=1))
    assert scheduler.best() == {"a"}
    (a, b), verdicts = scheduler.offer()
    emptied = replace(a, node_devices=a.node_devices._replace(released={("default", "a")}), generation=generation)
    rank = scheduler.cluster.policy.scoring, scheduler.cluster.packing.packer()
    assert scoring.ranks([emptied], verdicts[:1], *rank) > scoring.ranks([b], verdicts[1:], *rank)
    assert scoring.ranks([a], verdicts[:1], *rank) < scoring.ranks([b], verdicts[1:], *rank)


class TestPodsInFlight:
    """Once the pod in flight has landed on `a`, its last GPU needs the CPUs that are left."""

    @pytest.fixture
    def scheduler(self):
        scheduler = Scheduler(gpu_node("a", 4, 2, cpu=42), gpu_node("b", 8, 1, cpu=900), gpu_node("z", 1))
        scheduler.place(cpu=8, on="z")
        self.now = 0
        scheduler.cluster.packing.clock = lambda: self.now
        assert scheduler.scores(cpu=30) == {"a": 10}
        return scheduler

    def test_one_counts_where_it_was_sent(self, scheduler):
        assert scheduler.best(gpus=0, cpu=10) == {"b", "z"}

    @pytest.mark.parametrize("end", ["deleted", "failed", "elsewhere", "timeout"])
    def test_it_counts_there_no_more_once_its_attempt_is_over(self, scheduler, end):
        failed = {"status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no"}]}}
        match end:
            case "deleted":
                scheduler.cluster.pods.drop(scheduler.pod.uid)
            case "failed":
                scheduler.put(scheduler.made[-1] | failed)
            case "elsewhere":
                scheduler.put(running(scheduler.pod.name, node="b"))
            case "timeout":
                self.now += cache.IN_FLIGHT_SECONDS + 1
        assert "a" in scheduler.best(gpus=0, cpu=10)

    def test_it_counts_there_no_more_once_the_scheduler_sees_room_that_it_would_have_taken(self, scheduler):
        assert scheduler.scores(2) == {"a": 10}
        scheduler.cluster.pods.drop(scheduler.pod.uid)
        scheduler.put(running("plain", 20, node="a"))
        assert scheduler.best(gpus=0, cpu=14) == {"b", "z"}

    def test_its_devices_count_once_while_only_its_claim_has_been_seen(self, scheduler):
        scheduler.allocate("a")
        assert scheduler.best(gpus=0, cpu=10) == {"b", "z"}


def prefers(kind, term):
    return {"affinity": {kind: {PREFERRED: [{"weight": 100, **term}]}}}


def about_pods(kind, key):
    return prefers(kind, {"podAffinityTerm": {"topologyKey": key, "labelSelector": {"matchLabels": {"app": "x"}}}})


def spreads(key, when="ScheduleAnyway"):
    constraint = {"topologyKey": key, "maxSkew": 1, "labelSelector": {"matchLabels": {"app": "x"}}}
    return {"topologySpreadConstraints": [constraint | {"whenUnsatisfiable": when}]}


def zones():
    """Each zone has a fuller node and an emptier one. A pod of the app runs on the fullest of all."""
    nodes = {"a1": 3, "a2": 2, "b1": 1, "b2": 0}
    made = [gpu_node(name, taken=taken, labels={"zone": name[0]}) for name, taken in nodes.items()]
    return Scheduler(*made, [running("sibling", node="a1", labels={"app": "x"}), objects.node("plain")])


IN_B = {"preference": {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["b"]}]}}
WISHES = {
    "none": ({}, {"a1"}),
    "hard-spread": (spreads("zone", "DoNotSchedule"), {"a1"}),
    "node-affinity": (prefers("nodeAffinity", IN_B), {"a1", "b1"}),
    "affinity-by-zone": (about_pods("podAffinity", "zone"), {"a1", "b1"}),
    "spread-by-zone": (spreads("zone"), {"a1", "b1"}),
    "affinity-by-node": (about_pods("podAffinity", HOSTNAME), {"a1", "a2"}),
    "anti-affinity-by-node": (about_pods("podAntiAffinity", HOSTNAME), {"a1", "a2"}),
    "spread-by-node": (spreads(HOSTNAME), {"a1", "a2"}),
}


@pytest.mark.parametrize("wish", WISHES)
def test_the_best_of_the_nodes_that_a_wish_cannot_tell_apart_all_get_the_same_score(wish):
    spec, best = WISHES[wish]
    assert zones().scores(**spec) == dict.fromkeys(best, 10)


def test_a_wish_about_single_nodes_minds_the_siblings_that_may_be_on_their_way():
    scheduler, spec = zones(), about_pods("podAntiAffinity", HOSTNAME) | {"labels": {"app": "x"}}
    assert [set(scheduler.scores(**spec)) for _ in range(2)] == [{"a1", "a2"}, {"a1", "a2", "b1"}]


@pytest.mark.parametrize(
    ("spec", "best"),
    [
        ({}, {"plain"}),
        (prefers("nodeAffinity", IN_B), {"plain", "b1", "b2"}),
        (spreads(HOSTNAME), {"plain", "a1", "a2", "b1", "b2"}),
    ],
)
def test_a_pod_without_devices_may_wish_for_a_node_that_has_them(spec, best):
    assert zones().best(gpus=0, **spec) == best


def test_the_order_of_a_claims_alternatives_is_left_to_the_scheduler():
    options = [{"name": f"n{count}", "deviceClassName": DRIVER, "count": count} for count in (3, 1)]
    assert Scheduler(*MIXED).best(request={"name": "r", "firstAvailable": options}) == {"a", "d"}


def size_of(packer):
    """The number of entries in all that the packer keeps, apart from nodes and pods."""
    seen, found, left = set(), 0, [packer]
    while left:
        if id(item := left.pop()) not in seen:
            seen.add(id(item))
            found += len(item) if isinstance(item, dict | list | packing.deque) else 0
            left += item.values() if isinstance(item, dict) else ()
            left += vars(item).values() if hasattr(item, "__dict__") and not callable(item) else ()
    return found


def test_memory_is_bounded_however_many_kinds_of_pod_there_are(monkeypatch):
    for module, name in ((packing, "WINDOW"), (cache, "MAX_IN_FLIGHT")):
        monkeypatch.setattr(module, name, 8)
    monkeypatch.setattr(packing, "MAX_REMEMBERED", 200)
    scheduler = Scheduler(*(gpu_node(name, 8, **SHAREABLE) for name in "abc"))
    sizes = []
    for n in range(300):
        (scheduler.place if n < 40 else scheduler.scores)(share=1, cpu=f"{n + 1}m", tolerations=[{"key": f"k{n}"}])
        sizes.append(size_of(scheduler.cluster.packing.packer()))
    assert max(sizes[150:]) <= 1.1 * max(sizes[:150])


def test_a_pod_that_was_bound_with_absurd_requests_breaks_no_score():
    hog = [allocated("c", "d0", node="z"), running("hog", "9E", node="z", claims=["c"], requests={"memory": "8Ei"})]
    assert len(Scheduler(*MIXED, gpu_node("z", 1), hog).best(cpu=1)) == 1


def test_the_fill_test_allocates_more_than_fgd_and_starts_the_large_pods():
    """The workload is made up, and shares no size with the trace on which the score was tuned."""
    nodes = [trace.Node(f"n{n:02}", *((80_000, 2**19, 8), (64_000, 2**18, 4))[n % 2], "A") for n in range(40)]
    sizes = {(2, 1, 250): 10, (7, 1, 400): 10, (5, 1, 600): 10, (4, 1, 1000): 20, (14, 1, 1000): 25, (24, 2, 1000): 4}
    sizes |= {(72, 8, 1000): 1, (20, 0, 0): 10}
    workload = [trace.Pod(cpu * 1000, cpu * 3000, *gpus) for (cpu, *gpus), n in sizes.items() for _ in range(n)]
    totals = {"ours": Counter(), "fgd": Counter()}
    for seed in range(3):
        pods = trace.arrivals(random.Random(seed).choices(workload, k=900), nodes, seed)
        for name, rule in (("ours", simulation.Packing(nodes)), ("fgd", fgd.Fgd(workload))):
            totals[name].update({k: v for k, v in simulation.fill(nodes, pods, rule).items() if k != "curve"})
    assert totals["ours"]["allocated"] > totals["fgd"]["allocated"]
    assert totals["ours"]["largeStarted"] >= 0.75 * totals["ours"]["largeArrived"] > 0
