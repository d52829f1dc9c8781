"""Small random clusters with one waiting workload, and the best plan for it by brute force.

The brute force reads only the plain records here, and shares no code with the product.
"""

import math
from collections import Counter
from functools import partial
from itertools import combinations, product
from typing import NamedTuple

from extender.sandbox import objects
from tests.support import gangs
from tests.support.builders import DRIVER, allocated, cpu_device, running
from tests.support.cluster import budget

PRIORITY = 5
"""That of the waiting workload."""
_REPELLED = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["w", "y"]}]}
_TERM = {"topologyKey": "kubernetes.io/hostname", "labelSelector": _REPELLED}
_APART = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_TERM]}}


class Node(NamedTuple):
    cpus: int
    gpus: int
    rack: str


class Running(NamedTuple):
    node: int
    cpus: int
    claim: int | None
    priority: int
    is_bare: bool
    gang: str
    budget: str


class Member(NamedTuple):
    cpus: int
    gpus: int


class Cost(NamedTuple):
    """Less is better, field by field. A gang that goes whole counts at its highest priority."""

    top_priority: int
    lost: int
    pods: int
    priority_sum: int


class SmallCluster(NamedTuple):
    """Nodes, claims, running pods and members are named by their index."""

    nodes: list[Node]
    claims: list[tuple[int, range]]
    """The node and the GPUs of each."""
    pods: list[Running]
    gang_sizes: dict[str, int]
    budgets: dict[str, int]
    members: list[Member]
    topology: str
    """The annotation that names the rack, if there is one."""
    gpu_cpus: int
    """What each GPU costs in CPUs."""
    is_apart: bool
    """By anti-affinity, a member shares its node with no other member, and with no pod of the budget `y`."""

    def cost(self, victims):
        """None if these pods may not go together."""
        priorities = {index: self.pods[index].priority for index in victims}
        for gang, size in self.gang_sizes.items():
            members = {index for index, pod in enumerate(self.pods) if pod.gang == gang}
            if members <= victims:
                priorities |= dict.fromkeys(members, max(self.pods[index].priority for index in members))
            elif len(members - victims) < size:
                return None
        spent = Counter(self.pods[index].budget for index in victims)
        top = max(priorities.values(), default=-1)
        if top >= PRIORITY or any(spent[name] > allowed for name, allowed in self.budgets.items()):
            return None
        return Cost(top, sum(self.pods[index].is_bare for index in victims), len(victims), sum(priorities.values()))

    def room(self, victims):
        """The free CPUs and GPUs of each node."""
        room = [[node.cpus, set(range(node.gpus))] for node in self.nodes]
        for pod in (pod for index, pod in enumerate(self.pods) if index not in victims):
            gpus = () if pod.claim is None else self.claims[pod.claim][1]
            room[pod.node][0] -= (
                math.inf if self.is_apart and pod.budget == "y" else pod.cpus + len(gpus) * self.gpu_cpus
            )
            room[pod.node][1].difference_update(gpus)
        return room

    def fits(self, room, nodes):
        """`nodes` has the node of each member."""
        cpus, gpus = [0] * len(room), [0] * len(room)
        for member, node in zip(self.members, nodes, strict=True):
            cpus[node] += member.cpus + member.gpus * self.gpu_cpus
            gpus[node] += member.gpus
            if cpus[node] > room[node][0] or gpus[node] > len(room[node][1]):
                return False
        is_crowded = self.is_apart and len(set(nodes)) < len(nodes)
        return not is_crowded and (self.topology != gangs.REQUIRED or self.racks(nodes) == 1)

    def racks(self, nodes):
        return len({self.nodes[node].rack for node in nodes})

    def placements(self, victims):
        room = self.room(victims)
        return (nodes for nodes in product(range(len(room)), repeat=len(self.members)) if self.fits(room, nodes))

    def least_cost(self):
        """None if there is no plan."""
        lower = [index for index, pod in enumerate(self.pods) if pod.priority < PRIORITY]
        if not any(self.placements(set(lower))):
            return None
        subsets = (set(some) for count in range(len(lower) + 1) for some in combinations(lower, count))
        allowed = sorted((cost, sorted(victims)) for victims in subsets if (cost := self.cost(victims)))
        return next((cost for cost, victims in allowed if any(self.placements(victims))), None)

    def objects(self, chance):
        """With random names. Returns them, and the index that each name stands for."""
        nodes, pods, members = (
            [f"{prefix}{number}" for number in chance.sample(range(100), len(named))]
            for prefix, named in (("n", self.nodes), ("r", self.pods), ("w", self.members))
        )
        made, gpu = [objects.device_class(DRIVER)], partial(cpu_device, cpus=1) if self.gpu_cpus else objects.device
        for name, node in zip(nodes, self.nodes, strict=True):
            made.append(objects.node(name, node.cpus, labels={"rack": node.rack}))
            made.append(objects.resource_slice(name, DRIVER, [gpu(f"d{n}") for n in range(node.gpus)]))
        for index, (node, gpus) in enumerate(self.claims):
            made.append(allocated(f"c{index}", *(f"d{n}" for n in gpus), node=nodes[node]))
        for index, (name, pod) in enumerate(zip(pods, self.pods, strict=True)):
            metadata = {
                "creationTimestamp": f"2026-01-01T00:{index // 60 % 60:02}:{index % 60:02}Z",
                "labels": {"app": pod.budget} | ({gangs.GANG: pod.gang} if pod.gang else {}),
                "annotations": {gangs.SIZE: str(self.gang_sizes[pod.gang])} if pod.gang else {},
                "ownerReferences": [] if pod.is_bare else [{"kind": "ReplicaSet", "uid": name, "controller": True}],
            }
            claims = [] if pod.claim is None else [f"c{pod.claim}"]
            made.append(running(name, pod.cpus, nodes[pod.node], None, metadata, claims=claims, priority=pod.priority))
        for name, allowed in self.budgets.items():
            made.append(budget(name, {"app": name}) | {"status": {"disruptionsAllowed": allowed}})
        for name, member in zip(members, self.members, strict=True):
            made += [objects.claim(name, objects.request(DRIVER, member.gpus))] if member.gpus else []
            spec = {"cpu": member.cpus, "priority": PRIORITY, "affinity": _APART if self.is_apart else {}}
            spec["resourceClaims"] = [{"name": "gpus", "resourceClaimName": name}] if member.gpus else []
            annotations = {self.topology: "rack"} if self.topology else {}
            made.append(
                gangs.member(name, None, str(len(members)), {gangs.GANG: "waiting", "app": "w"}, annotations, **spec)
            )
        return made, {name: index for names in (nodes, pods, members) for index, name in enumerate(names)}


def small_cluster(chance, size, alike=True):
    """With a waiting workload of so many members, and at most nine running pods."""
    nodes = [Node(chance.choice([4, 6]), chance.choice([2, 4]), chance.choice("ab")) for _ in range(min(size + 1, 4))]
    claims, pods, room = [], [], [[node.cpus, node.gpus] for node in nodes]
    for _ in range(9):
        node = chance.randrange(len(nodes))
        cpus, gpus = min(chance.randint(0, 3), room[node][0]), min(chance.randint(0, 2), room[node][1])
        shared = [index for index, claim in enumerate(claims) if claim[0] == node]
        claim = chance.choice(shared) if shared and chance.random() < 0.2 else None
        if gpus and claim is None:
            claim, room[node][1] = len(claims), room[node][1] - gpus
            claims.append((node, range(room[node][1], room[node][1] + gpus)))
        room[node][0] -= cpus
        gang, guard = chance.choice(["g", "g", "h", *[""] * 6]), chance.choice(["x", "x", "y", *[""] * 5])
        pods.append(
            Running(node, cpus, claim, chance.choice([1, 1, 1, 1, 2, 2, 3, 5]), chance.random() < 0.2, gang, guard)
        )
    counts = Counter(pod.gang for pod in pods)
    sizes = {gang: max(count - (chance.random() < 0.3), 2) for gang, count in counts.items() if gang and count > 1}
    pods = [pod if pod.gang in sizes else pod._replace(gang="") for pod in pods]
    members = [
        Member(chance.randint(1, 4 if size < 3 else 3), chance.randint(0, 3 if size < 2 else 2)) for _ in range(size)
    ]
    topology = chance.choice(["", gangs.REQUIRED, gangs.PREFERRED]) if size > 1 else ""
    budgets = {name: chance.randint(0, 2) for name in "xy"}
    is_unshared = len(claims) == sum(pod.claim is not None for pod in pods)  # A claim that costs CPUs cannot be shared.
    gpu_cpus, members = int(is_unshared and chance.random() < 0.6), members[:1] * size if alike else members
    nodes = [node._replace(cpus=node.cpus + node.gpus * gpu_cpus) for node in nodes]
    return SmallCluster(nodes, claims, pods, sizes, budgets, members, topology, gpu_cpus, chance.random() < 0.2)
