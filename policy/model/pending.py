"""What matters about a pod only until it is bound: where it may go, and how scheduling stands."""

from dataclasses import dataclass
from typing import NamedTuple

from policy.model import fields, matching, topology
from policy.model.fields import Json
from policy.model.matching import NodeSelector, Selector, Toleration
from policy.model.nodes import Node
from policy.model.topology import PodTerm, Spread

PLAN_CONDITION = "dra-extender/PreemptionPlanned"
_CONSTRAINTS = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints")


@dataclass(frozen=True, slots=True, eq=False)
class Constraints:
    """The nodes that a pod may use, by its selector, required affinity and tolerations."""

    labels: Selector
    affinity: NodeSelector | None
    tolerations: tuple[Toleration, ...]
    affinity_selectors: tuple[Selector, ...]
    """Required pod affinity: evicting a pod that one of these selects could cost us the node."""
    pod_affinity: tuple[PodTerm, ...] = ()
    spread: tuple[Spread, ...] = ()

    def admit(self, node: Node) -> bool:
        return self.select(node) and not matching.untolerated(node.taints, self.tolerations)

    def select(self, node: Node) -> bool:
        """By the selector and the node affinity alone."""
        return matching.selects(self.labels, node.labels) and matching.selects_node(
            self.affinity, node.name, node.labels
        )


class PlanRecord(NamedTuple):
    """A preemption under way. It is stored as the message of a condition on the preemptor."""

    node: str
    victims: tuple[str, ...]
    """UIDs."""

    def __str__(self) -> str:
        return f"node={self.node} victims={','.join(self.victims)}"


class Pending(NamedTuple):
    """An unbound pod's constraints, and the parts of its status that scheduling writes."""

    constraints: Constraints
    nominated: str
    failure: str | None
    """The scheduler's message, once an attempt has failed."""
    plan: PlanRecord | None
    volumes: tuple[str, ...] = ()
    """The names of its PersistentVolumeClaims."""
    gates: tuple[str, ...] = ()

    @property
    def lacks_devices(self) -> bool:
        """The scheduler has found a node that would do but for its devices, at once or in its own preemption."""
        return "cannot allocate all claims" in (self.failure or "")


def parse_pending(spec: Json, status: Json, name: str = "") -> Pending:
    failure = plan = None
    for condition in fields.sections(status, "conditions"):
        state = (condition.get("type"), condition.get("status"))
        if state == ("PodScheduled", "False"):
            failure = fields.text(condition, "message")
        elif state == (PLAN_CONDITION, "True"):
            node, _, victims = fields.text(condition, "message").removeprefix("node=").partition(" victims=")
            plan = PlanRecord(node, tuple(filter(None, victims.split(","))))
    constraints = _parse_constraints({k: spec.get(k) for k in _CONSTRAINTS})
    gates = tuple([fields.text(gate, "name") for gate in fields.sections(spec, "schedulingGates")])
    return Pending(constraints, fields.text(status, "nominatedNodeName"), failure, plan, _volumes(spec, name), gates)


def _volumes(spec: Json, pod_name: str) -> tuple[str, ...]:
    names = []
    for volume in fields.sections(spec, "volumes"):
        if "persistentVolumeClaim" in volume:
            names.append(fields.text(fields.section(volume, "persistentVolumeClaim"), "claimName"))
        elif volume.get("ephemeral"):
            names.append(f"{pod_name}-{fields.text(volume, 'name')}")
    return tuple(names)


@fields.shared(1024)
def _parse_constraints(raw: Json) -> Constraints:
    affinity = fields.section(raw, "affinity")
    terms = topology.parse_terms(fields.section(affinity, "podAffinity"))
    return Constraints(
        matching.parse_equalities(raw, "nodeSelector"),
        matching.parse_node_selector(fields.section(fields.section(affinity, "nodeAffinity"), topology.REQUIRED)),
        matching.parse_tolerations(raw),
        tuple(term.selector or () for term in terms),
        terms,
        topology.parse_spread(raw),
    )
