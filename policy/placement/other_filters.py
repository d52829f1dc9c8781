"""The scheduler's filters that look at other pods and at volumes, for when it has not offered us the node.

Each follows the plugin of the same name in kubernetes/pkg/scheduler/framework/plugins.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from policy.devices.pools import Expired, OutOfTime
from policy.model import matching, topology
from policy.model.claims import ClaimKey
from policy.model.nodes import Node
from policy.model.pods import Pod, PodAttributes
from policy.model.topology import PodTerm, Spread
from policy.model.volumes import Volume, VolumeClaim
from policy.placement.evaluator import never
from policy.placement.node_info import NodeInfo, PodInfo

PORTS, VOLUMES, SPREAD, AFFINITY = "NodePorts", "VolumeBinding", "PodTopologySpread", "InterPodAffinity"
MEANINGS = {
    PORTS: "a host port is taken",
    VOLUMES: "a volume is missing or out of reach",
    SPREAD: "it would break the topology spread",
    AFFINITY: "pod affinity or anti-affinity forbids it",
}

AntiAffinityIndex = Mapping[tuple[str, PodTerm], Mapping[str, int]]
"""For each namespace and required anti-affinity term, how many pods have it on each node."""

_Rule = tuple[int, str]
"""What a count is for, and its topology key. A spread constraint goes by its index, and the others as below."""
_ATTRACTS, _REPELS = -1, -2


class Surroundings(NamedTuple):
    """All that the filters need to know beyond one node."""

    node_infos: Mapping[str, NodeInfo]
    anti_affinity: AntiAffinityIndex
    namespaces: Mapping[str, Mapping[str, str]]
    """Their labels."""
    volume_claims: Mapping[ClaimKey, VolumeClaim]
    volumes: Mapping[str, Volume]
    knows_all_volume_claims: bool = False


class OtherFilters:
    """Says which filter rules a node out for one pod. It counts the other pods once, on first use.

    That count looks at every pod only if this one has affinity or spread of its own.
    """

    def __init__(self, pod: Pod, surroundings: Surroundings, held: Iterable[PodInfo] = ()) -> None:
        """`held` are the pods that hold room against this one. They can keep it away, but not attract it."""
        self._pod, self._around = pod, surroundings
        constraints = pod.constraints
        self._affinity = constraints.pod_affinity if constraints else ()
        self._spread = constraints.spread if constraints else ()
        self._spread_selectors = [topology.spread_selector(s, pod.attributes.labels) for s in self._spread]
        self._counts: dict[_Rule, Counter[str]] = {}
        """By the value of the rule's topology key."""
        self._fewest: dict[_Rule, int] = {}
        self._matches: dict[tuple[PodAttributes, str], list[_Rule]] = {}
        self._counting: Iterator[None] = self._count_all(list(held))

    @property
    def binds_copies(self) -> bool:
        """True if placing one such pod could change where the next may go."""
        own = self._pod.attributes
        return bool(own.ports or own.anti_affinity or self._affinity or self._spread)

    @property
    def applies(self) -> bool:
        """True if other pods or volumes have a say in where this pod goes. It is known after the first use."""
        return bool(self.binds_copies or self._counts or self._volume_claims)

    def left_out(self) -> list[str]:
        """What the scheduler will check for this pod, and we cannot."""
        around, pod = self._around, self._pod
        volumes = [around.volume_claims.get((pod.namespace, name)) for name in self._volume_claims]
        by_label = any(term.namespace_selector for term in (*self._affinity, *pod.attributes.anti_affinity))
        used = {
            "volumes that are not yet bound": any(not c or c.volume not in around.volumes for c in volumes),
            "volumes' access modes, zone labels and limits": volumes,
            "namespaces' labels": by_label and not around.namespaces,
        }
        return [name for name, applies in used.items() if applies]

    def excluded_by(self, node_info: NodeInfo, without: Collection[PodInfo] = (), expired: Expired = never) -> str:
        """The first filter that fails once the pods in `without` have gone, or "". It may raise OutOfTime."""
        for _ in self._counting:
            if expired():
                raise OutOfTime
        node, removed = node_info.node, Counter[tuple[_Rule, str]]()
        for pod_info in without if self._counts else ():
            removed.update(self._entries(pod_info, self._rules_of(pod_info.pod) + self._repelled_by(pod_info.pod)))
        if self._pod.attributes.ports and self._has_port_taken(node_info, without):
            return PORTS
        if not all(self._reaches(name, node) for name in self._volume_claims):
            return VOLUMES
        if not all(self._keeps_spread(index, node, removed) for index in range(len(self._spread))):
            return SPREAD
        return "" if self._keeps_affinity(node, removed) else AFFINITY

    def add(self, pod_info: PodInfo) -> None:
        """Counts a pod that has been placed since the first use."""
        self._count(pod_info, self._rules_of(pod_info.pod) + self._repelled_by(pod_info.pod))
        self._fewest.clear()

    @property
    def _volume_claims(self) -> tuple[str, ...]:
        return tuple(ref.name for ref in self._pod.volumes)

    def _count_all(self, held: list[PodInfo]) -> Iterator[None]:
        """In short steps, between which the cluster may change."""
        node_infos = self._around.node_infos
        for (namespace, term), nodes in list(self._around.anti_affinity.items()):
            if self._selects(term, namespace, self._pod):
                counts = self._counts.setdefault((_REPELS, term.topology_key), Counter())
                for name, pods in nodes.items():
                    if (
                        name in node_infos
                        and (value := node_infos[name].node.labels.get(term.topology_key)) is not None
                    ):
                        counts[value] += pods
            yield
        for pod_info in held:
            rules = self._rules_of(pod_info.pod) + self._repelled_by(pod_info.pod)
            self._count(pod_info, [rule for rule in rules if rule[0] != _ATTRACTS])
        for node_info in list(node_infos.values()) if self._affinity or self._spread or self._anti_affinity else ():
            for index, spread in enumerate(self._spread):
                if self._is_domain(spread, node_info.node):  # An empty domain counts too.
                    counts = self._counts.setdefault((index, spread.topology_key), Counter())
                    counts[node_info.node.labels[spread.topology_key]] += 0
            for pod_info in node_info.holders.values():
                if rules := self._rules_of(pod_info.pod):
                    self._count(pod_info, rules)
            yield

    @property
    def _anti_affinity(self) -> tuple[PodTerm, ...]:
        return self._pod.attributes.anti_affinity

    def _count(self, pod_info: PodInfo, rules: list[_Rule]) -> None:
        for rule, value in self._entries(pod_info, rules):
            self._counts.setdefault(rule, Counter())[value] += 1

    def _entries(self, pod_info: PodInfo, rules: list[_Rule]) -> Iterator[tuple[_Rule, str]]:
        """The counts that a pod is part of, on its node."""
        if node_info := self._around.node_infos.get(pod_info.node):
            node = node_info.node
            for kind, key in rules:
                counts = kind < 0 or (not pod_info.pod.terminating and self._is_domain(self._spread[kind], node))
                if counts and key in node.labels:
                    yield (kind, key), node.labels[key]

    def _rules_of(self, other: Pod) -> list[_Rule]:
        """Those of our pod's terms and constraints that select the other. Replicas share the answer."""
        if (rules := self._matches.get(key := (other.attributes, other.namespace))) is None:
            home = self._pod.namespace
            rules = [(_REPELS, term.topology_key) for term in self._anti_affinity if self._selects(term, home, other)]
            if self._attracts(other):
                rules += [(_ATTRACTS, term.topology_key) for term in self._affinity]
            for index, selector in enumerate(self._spread_selectors):
                # An empty selector counts nobody, although it selects the new pod itself.
                if selector and other.namespace == home and matching.selects(selector, other.attributes.labels):
                    rules.append((index, self._spread[index].topology_key))
            self._matches[key] = rules
        return rules

    def _repelled_by(self, other: Pod) -> list[_Rule]:
        terms = other.attributes.anti_affinity
        return [(_REPELS, term.topology_key) for term in terms if self._selects(term, other.namespace, self._pod)]

    def _attracts(self, other: Pod) -> bool:
        """One pod has to satisfy every term."""
        return all(self._selects(term, self._pod.namespace, other) for term in self._affinity)

    def _selects(self, term: PodTerm, home: str, pod: Pod) -> bool:
        if term.selector is None or not matching.selects(term.selector, pod.attributes.labels):
            return False
        if term.namespace_selector is None:
            return pod.namespace in (term.namespaces or (home,))
        labels = {**self._around.namespaces.get(pod.namespace, {}), "kubernetes.io/metadata.name": pod.namespace}
        return pod.namespace in term.namespaces or matching.selects(term.namespace_selector, labels)

    def _is_domain(self, spread: Spread, node: Node) -> bool:
        """True if the node takes part in the constraint's counts."""
        constraints = self._pod.constraints
        if not (constraints and all(other.topology_key in node.labels for other in self._spread)):
            return False
        tolerated = not (spread.honors_taints and matching.untolerated(node.taints, constraints.tolerations))
        return tolerated and (not spread.honors_affinity or constraints.select(node))

    def _has_port_taken(self, node_info: NodeInfo, without: Collection[PodInfo]) -> bool:
        gone = {pod_info.pod.uid for pod_info in without}
        taken = [port for uid, h in node_info.holders.items() if uid not in gone for port in h.pod.attributes.ports]
        return any(port.conflicts_with(other) for port in self._pod.attributes.ports for other in taken)

    def _reaches(self, claim: str, node: Node) -> bool:
        around = self._around
        if (found := around.volume_claims.get((self._pod.namespace, claim))) is None:
            # An ephemeral volume's claim is named for its pod, and made after it.
            return not around.knows_all_volume_claims or claim.startswith(f"{self._pod.name}-")
        name = found.volume
        return name not in around.volumes or matching.selects_node(around.volumes[name].reach, node.name, node.labels)

    def _keeps_spread(self, index: int, node: Node, removed: Counter[tuple[_Rule, str]]) -> bool:
        spread, selector = self._spread[index], self._spread_selectors[index]
        if (value := node.labels.get(spread.topology_key)) is None:
            return False
        counts = self._counts.get(rule := (index, spread.topology_key), Counter())
        if rule not in self._fewest:
            self._fewest[rule] = min(counts.values()) if len(counts) >= max(spread.min_domains, 1) else 0
        lowered = [counts[domain] - gone for (other, domain), gone in removed.items() if other == rule]
        itself = selector is not None and matching.selects(selector, self._pod.attributes.labels)
        return counts[value] - removed[rule, value] + itself - min([self._fewest[rule], *lowered]) <= spread.max_skew

    def _keeps_affinity(self, node: Node, removed: Counter[tuple[_Rule, str]]) -> bool:
        def has_pods(rule: _Rule) -> bool:
            value = node.labels.get(rule[1])
            return value is not None and self._counts.get(rule, Counter())[value] > removed[rule, value]

        if any(has_pods(rule) for rule in self._counts if rule[0] == _REPELS):
            return False
        rules = [(_ATTRACTS, term.topology_key) for term in self._affinity]
        if all(map(has_pods, rules)):
            return True
        # The first of a group that attracts itself may go to any node that has the topology keys.
        others = sum(counts.total() for rule, counts in self._counts.items() if rule[0] == _ATTRACTS)
        others -= sum(gone for (rule, _), gone in removed.items() if rule[0] == _ATTRACTS)
        return not others and all(key in node.labels for _, key in rules) and self._attracts(self._pod)
