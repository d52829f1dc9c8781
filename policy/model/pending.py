"""Where a pod may go, and how its scheduling stands."""

from dataclasses import dataclass
from typing import NamedTuple

from policy.model import fields, matching, topology, volumes
from policy.model.fields import Json
from policy.model.matching import NodeSelector, Selector, Toleration
from policy.model.nodes import Node
from policy.model.preferences import Preferences, parse_preferences
from policy.model.topology import PodTerm, Spread
from policy.model.volumes import VolumeClaim

PLAN_CONDITION = "dra-extender/PreemptionPlanned"
HOLD_CONDITION = "dra-extender/NodeHeld"
_CONSTRAINTS = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints")


@dataclass(frozen=True, slots=True, eq=False)
class Constraints:
    """The nodes that a pod may use, by its selector, required affinity and tolerations."""

    labels: Selector
    affinity: NodeSelector | None
    tolerations: tuple[Toleration, ...]
    pod_affinity: tuple[PodTerm, ...] = ()
    spread: tuple[Spread, ...] = ()
    preferences: Preferences | None = None
    features: frozenset[str] = frozenset()
    """Those that a node has to declare."""

    def admit(self, node: Node) -> bool:
        if (self.labels or self.affinity is not None) and not self.select(node):
            return False
        return not (node.taints and matching.untolerated(node.taints, self.tolerations))

    def select(self, node: Node) -> bool:
        """By the selector and the node affinity alone."""
        return matching.selects(self.labels, node.labels) and matching.selects_node(
            self.affinity, node.name, node.labels
        )


class VolumeRef(NamedTuple):
    """One PersistentVolumeClaim of a pod."""

    name: str
    template: VolumeClaim | None = None
    """Set for an ephemeral volume, whose claim is made anew for each pod."""


class PlanRecord(NamedTuple):
    """A preemption under way. It is stored as the message of a condition on the preemptor."""

    node: str
    victims: tuple[str, ...]
    """UIDs."""
    holds_node: bool = False
    """It is no preemption, but a hold on the whole node, which has a condition of its own."""

    @property
    def condition(self) -> str:
        return HOLD_CONDITION if self.holds_node else PLAN_CONDITION

    def __str__(self) -> str:
        return f"node={self.node}" if self.holds_node else f"node={self.node} victims={','.join(self.victims)}"


class Pending(NamedTuple):
    """The parts of an unbound pod's status that scheduling writes."""

    nominated: str
    failure: str | None
    """The scheduler's message, once an attempt has failed."""
    plan: PlanRecord | None
    gates: tuple[str, ...] = ()

    @property
    def lacks_devices(self) -> bool:
        """The scheduler has found a node that would do but for its devices, at once or in its own preemption."""
        return "cannot allocate all claims" in (self.failure or "")


def parse_pending(spec: Json, status: Json) -> Pending:
    failure = plan = None
    for condition in fields.sections(status, "conditions"):
        state = (condition.get("type"), condition.get("status"))
        if state == ("PodScheduled", "False"):
            failure = fields.text(condition, "message")
        elif state in ((PLAN_CONDITION, "True"), (HOLD_CONDITION, "True")):
            node, _, victims = fields.text(condition, "message").removeprefix("node=").partition(" victims=")
            plan = PlanRecord(node, tuple(filter(None, victims.split(","))), state[0] == HOLD_CONDITION)
    gates = tuple([fields.text(gate, "name") for gate in fields.sections(spec, "schedulingGates")])
    return Pending(fields.text(status, "nominatedNodeName"), failure, plan, gates)


def parse_constraints(spec: Json) -> Constraints:
    return _parse_constraints({key: spec.get(key) for key in _CONSTRAINTS} | {"features": _features(spec)})


def _features(spec: Json) -> list[str]:
    """As k8s.io/component-helpers/nodedeclaredfeatures infers them."""
    found = ["UserNamespacesHostNetworkSupport"] if spec.get("hostUsers") is False and spec.get("hostNetwork") else []
    for key in ("containers", "initContainers"):
        for container in fields.sections(spec, key):
            rules = fields.sections(container, "restartPolicyRules") if "restartPolicyRules" in container else ()
            found += [
                "RestartAllContainersOnContainerExits" for r in rules if r.get("action") == "RestartAllContainers"
            ]
    return found


def parse_volumes(spec: Json, pod_name: str) -> tuple[VolumeRef, ...]:
    refs = []
    for volume in fields.sections(spec, "volumes"):
        if "persistentVolumeClaim" in volume:
            refs.append(VolumeRef(fields.text(fields.section(volume, "persistentVolumeClaim"), "claimName")))
        elif ephemeral := fields.section(volume, "ephemeral"):
            template = volumes.parse_volume_claim(fields.section(ephemeral, "volumeClaimTemplate"))
            refs.append(VolumeRef(f"{pod_name}-{fields.text(volume, 'name')}", template))
        elif not volumes.INLINE_DISK_FIELDS.isdisjoint(volume):
            refs.append(VolumeRef("", volumes.INLINE_DISK))
    return tuple(refs)


@fields.shared(8192)
def _parse_constraints(raw: Json) -> Constraints:
    affinity = fields.section(raw, "affinity")
    return Constraints(
        matching.parse_equalities(raw, "nodeSelector"),
        matching.parse_node_selector(fields.section(fields.section(affinity, "nodeAffinity"), topology.REQUIRED)),
        matching.parse_tolerations(raw),
        topology.parse_terms(fields.section(affinity, "podAffinity")),
        topology.parse_spread(raw),
        parse_preferences(raw),
        frozenset(raw["features"]),
    )
