"""The solver against brute force, on seeded random clusters."""

import random
from collections import Counter
from itertools import combinations

import pytest

from extender.cache.cluster import Cluster
from extender.queue.pending import PendingWorkloads
from policy.config import settings
from policy.model import kinds
from policy.planning import preemption, steps
from policy.planning.plan import Plan
from tests.support import gangs
from tests.support.small_clusters import small_cluster

POLICY = settings.parse_policy(b"{version: 1, preemption: {devices: true}}")
WORKLOADS = {
    "pod": (1, True),
    "2-alike": (2, True),
    "3-alike": (3, True),
    "2-unlike": (2, False),
    "3-unlike": (3, False),
}


def solve(small, names, order):
    """The victims, each member's node and each member's GPUs, or None. `names` and `order` are seeds."""
    cache, (made, index) = Cluster(POLICY), small.objects(random.Random(names))
    random.Random(order).shuffle(made)
    for raw in made:
        raw["metadata"]["uid"], kind = raw["metadata"]["name"], kinds.BY_NAME[raw["kind"]]
        cache.stores[kind.name].put(kind.key(raw["metadata"]), kind.parse(raw))
    pending, pod = PendingWorkloads(cache), cache.pods.items[min(cache.unbound)]
    workloads, planner = pending.workloads, pending.evaluators.planner()
    workload = workloads.together(cache.gangs.of(pod)) if len(small.members) > 1 else workloads.alone(pod)
    nodes, victims = sorted(planner.state.nodes()), preemption.victims_of(planner, workload)
    if not isinstance(plan := steps.finish(preemption.plan(planner, workload, nodes, victims)), Plan):
        return None
    placements = sorted(plan.placements, key=lambda placement: index[placement.uid])
    gpus = [[int(result.device.name[1:]) for result in p.pod_info.results] for p in placements]
    return [index[uid] for uid in plan.victims], [index[p.node] for p in placements], gpus


def faults(small, victims, nodes, gpus):
    """The rules that a plan breaks."""
    going = set(victims)
    room, cost = small.room(going), small.cost(going)
    taken = [(node, gpu) for node, some in zip(nodes, gpus, strict=True) for gpu in some]
    fewer = (set(some) for count in range(len(going)) for some in combinations(going, count))
    rules = {
        "fits": small.fits(room, nodes),
        "names the GPUs of each": list(map(len, gpus)) == [member.gpus for member in small.members],
        "names free GPUs, once": len(set(taken)) == len(taken) and all(gpu in room[node][1] for node, gpu in taken),
        "names each victim once": len(going) == len(victims),
        "keeps to priorities, budgets and whole gangs": cost,
        "spares whom it can": not any(small.cost(some) and small.fits(small.room(some), nodes) for some in fewer),
    }
    if small.topology == gangs.PREFERRED:
        rules["uses as few racks as it can"] = small.racks(nodes) == min(map(small.racks, small.placements(going)))
    return [rule for rule, is_kept in rules.items() if not is_kept]


@pytest.mark.parametrize(("size", "alike"), WORKLOADS.values(), ids=WORKLOADS)
def test_every_plan_keeps_the_rules_and_nearly_every_one_is_the_cheapest(size, alike):
    """Members are placed one after another, so a gang may now and then miss the best plan, or the only one."""
    seen = Counter()
    for seed in range(150 if size == 1 else 70):
        small = small_cluster(random.Random(seed), size, alike)
        least, found = small.least_cost(), solve(small, seed, seed)
        assert (faults(small, *found) if found else []) == [], (seed, small, found)
        cost = found and small.cost(set(found[0]))
        seen["evicts"] += bool(least and least.pods)
        seen["missed"] += bool(least and not found)
        seen["higher priority"] += bool(cost and cost.top_priority > least.top_priority)
        seen["dearer"] += bool(cost and cost > least)
    assert seen["evicts"] >= 25
    assert seen["missed"] + seen["higher priority"] <= (size > 1), seen
    assert seen["dearer"] <= seen["evicts"] * (0.05 if alike else 0.15), seen


@pytest.mark.parametrize(("size", "alike"), WORKLOADS.values(), ids=WORKLOADS)
def test_a_plan_does_not_depend_on_the_order_in_which_objects_arrive(size, alike):
    for seed in range(12):
        small = small_cluster(random.Random(seed), size, alike)
        assert solve(small, seed, 1) == solve(small, seed, 2), seed


def test_what_a_pods_plan_costs_does_not_depend_on_names():
    """Names break ties between nodes. For a gang that can change what is left for the next member."""
    for seed in range(50):
        small = small_cluster(random.Random(seed), 1)
        costs = {(found := solve(small, names, names)) and small.cost(set(found[0])) for names in range(2)}
        assert len(costs) == 1, seed
