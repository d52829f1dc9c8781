"""The scheduler's own filters that look at other pods, for a node that it has not offered us or that a plan changes.

Each follows the plugin of the same name in kubernetes/pkg/scheduler/framework/plugins.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator

from policy.devices.pools import Expired, OutOfTime
from policy.model import matching, topology
from policy.model.nodes import Node
from policy.model.pods import Pod, PodAttributes
from policy.model.topology import PodTerm, Spread
from policy.placement import volume_filters
from policy.state.node_info import NodeInfo, PodInfo
from policy.state.scenario import Scenario

PORTS, SPREAD, AFFINITY, FEATURES = "NodePorts", "PodTopologySpread", "InterPodAffinity", "NodeDeclaredFeatures"
MEANINGS = {
    PORTS: "a host port is taken",
    SPREAD: "it would break the topology spread",
    AFFINITY: "pod affinity or anti-affinity forbids it",
    FEATURES: "the node does not declare a feature that the pod needs",
    **volume_filters.MEANINGS,
}

_Rule = tuple[int, str]
"""What a count is for, and its topology key. A spread constraint goes by its index, and the others as below."""
_ATTRACTS, _REPELS = -1, -2


def likeness(pod: Pod, label_keys: Collection[str]) -> Hashable:
    """Equal for pods that can share their InTreeFilters, if no other pod's anti-affinity reads any other label."""
    own, constraints = pod.attributes, pod.constraints
    terms: tuple[PodTerm | Spread, ...] = (*own.anti_affinity, *constraints.pod_affinity, *constraints.spread)
    keys = {*label_keys, *keys_read_by(terms), *(key for spread in constraints.spread for key in spread.label_keys)}
    return pod.namespace, constraints, own.anti_affinity, own.ports, *map(own.labels.get, sorted(keys))


def keys_read_by(terms: Iterable[PodTerm | Spread]) -> set[str]:
    return {requirement.key for term in terms for requirement in term.selector or ()}


class InTreeFilters:
    """Says which filter rules a node of a scenario out for one pod.

    It counts the cluster's pods once, on first use, and then follows the scenario's journal. That count looks at every
    pod only if this one has affinity or spread of its own. A pod that holds room can keep it away, but not attract it.
    """

    def __init__(self, pod: Pod, scenario: Scenario, cordoned: Collection[str] = ()) -> None:
        """`cordoned` names the nodes that a drain would cordon."""
        self._pod, self._scenario, self._state, self._cordoned = pod, scenario, scenario.state, cordoned
        self._affinity, self._spread = pod.constraints.pod_affinity, pod.constraints.spread
        self._anti_affinity = pod.attributes.anti_affinity
        self._has_terms = bool(self._affinity or self._spread or self._anti_affinity)
        self._spread_selectors = [topology.spread_selector(s, pod.attributes.labels) for s in self._spread]
        self._counts: dict[_Rule, Counter[str]] = {}
        """By the value of the rule's topology key."""
        self._fewest: dict[_Rule, int] = {}
        self._matches: dict[tuple[PodAttributes, str], list[_Rule]] = {}
        self._counting, self._followed = self._count_cluster(), 0

    @property
    def binds_copies(self) -> bool:
        """True if placing one such pod could change where the next may go."""
        return self._has_terms or bool(self._pod.attributes.ports)

    @property
    def applies(self) -> bool:
        """True if other pods have a say in where this one goes. It is known after the first use."""
        return self.binds_copies or bool(self._counts)

    def unknown(self) -> list[str]:
        """What the scheduler will check for this pod, and we cannot."""
        by_label = any(term.namespace_selector for term in (*self._affinity, *self._anti_affinity))
        return ["namespaces' labels"] if by_label and not self._state.namespaces else []

    def excluded_by(self, node_info: NodeInfo, expired: Expired) -> str:
        """The first filter that fails, or "". It may raise OutOfTime, and then goes on from there when asked again."""
        for _ in self._counting:
            if expired():
                raise OutOfTime
        self._follow_journal()
        node = node_info.node
        if not self._pod.constraints.features <= node.features and self._state.features().checks_declared_features:
            return FEATURES
        if self._pod.attributes.ports and self._has_port_taken(node_info):
            return PORTS
        if not all(self._keeps_spread(index, node) for index in range(len(self._spread))):
            return SPREAD
        return "" if self._keeps_affinity(node) else AFFINITY

    def _count_cluster(self) -> Iterator[None]:
        """In short steps, between which the cluster may change."""
        node_infos = self._state.nodes()
        for (namespace, term), nodes in list(self._state.anti_affinity.items()):
            if self._selects(term, namespace, self._pod):
                counts = self._counts.setdefault((_REPELS, term.topology_key), Counter())
                for name, pods in nodes.items():
                    if name in node_infos and term.topology_key in (labels := node_infos[name].node.labels):
                        counts[labels[term.topology_key]] += pods
            yield
        for node_info in list(node_infos.values()) if self._has_terms else ():
            for index, spread in enumerate(self._spread):
                if self._is_domain(spread, node_info.node):  # An empty domain counts too.
                    counts = self._counts.setdefault((index, spread.topology_key), Counter())
                    counts[node_info.node.labels[spread.topology_key]] += 0
            for pod_info in node_info.pods.values():
                if rules := self._rules_of(pod_info.pod):
                    self._count(pod_info, rules, 1)
            yield

    def _follow_journal(self) -> None:
        journal = self._scenario.journal
        for pod_info, sign in journal[self._followed :]:
            if self._has_terms or pod_info.pod.attributes.anti_affinity:
                rules = self._rules_of(pod_info.pod) + self._repelled_by(pod_info.pod)
                self._count(pod_info, [r for r in rules if r[0] != _ATTRACTS or pod_info.state != "held"], sign)
                self._fewest.clear()
        self._followed = len(journal)

    def _count(self, pod_info: PodInfo, rules: list[_Rule], sign: int) -> None:
        if node_info := self._state.nodes().get(pod_info.node):
            node = node_info.node
            for kind, key in rules:
                counts = kind < 0 or (not pod_info.pod.terminating and self._is_domain(self._spread[kind], node))
                if counts and key in node.labels:
                    self._counts.setdefault((kind, key), Counter())[node.labels[key]] += sign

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
        labels = {**self._state.namespaces.get(pod.namespace, {}), "kubernetes.io/metadata.name": pod.namespace}
        return pod.namespace in term.namespaces or matching.selects(term.namespace_selector, labels)

    def _is_domain(self, spread: Spread, node: Node) -> bool:
        """True if the node takes part in the constraint's counts."""
        if not all(other.topology_key in node.labels for other in self._spread):
            return False
        constraints, taints = (
            self._pod.constraints,
            node.cordoned().taints if node.name in self._cordoned else node.taints,
        )
        tolerated = not (spread.honors_taints and matching.untolerated(taints, constraints.tolerations))
        return tolerated and (not spread.honors_affinity or constraints.select(node))

    def _has_port_taken(self, node_info: NodeInfo) -> bool:
        taken = [port for pod_info in node_info.pods.values() for port in pod_info.pod.attributes.ports]
        return any(port.conflicts_with(other) for port in self._pod.attributes.ports for other in taken)

    def _keeps_spread(self, index: int, node: Node) -> bool:
        spread, selector = self._spread[index], self._spread_selectors[index]
        if (value := node.labels.get(spread.topology_key)) is None:
            return False
        counts = self._counts.get(rule := (index, spread.topology_key), Counter())
        if rule not in self._fewest:
            self._fewest[rule] = min(counts.values()) if len(counts) >= max(spread.min_domains, 1) else 0
        itself = selector is not None and matching.selects(selector, self._pod.attributes.labels)
        return counts[value] + itself - self._fewest[rule] <= spread.max_skew

    def _keeps_affinity(self, node: Node) -> bool:
        def has_pods(rule: _Rule) -> bool:
            value = node.labels.get(rule[1])
            return value is not None and self._counts.get(rule, Counter())[value] > 0

        if any(has_pods(rule) for rule in self._counts if rule[0] == _REPELS):
            return False
        rules = [(_ATTRACTS, term.topology_key) for term in self._affinity]
        if all(map(has_pods, rules)):
            return True
        # The first of a group that attracts itself may go to any node that has the topology keys.
        others = sum(counts.total() for rule, counts in self._counts.items() if rule[0] == _ATTRACTS)
        return others <= 0 and all(key in node.labels for _, key in rules) and self._attracts(self._pod)
