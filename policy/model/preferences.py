"""A pod's wishes that the scheduler scores: preferred affinity and anti-affinity, and soft spread constraints."""

from typing import NamedTuple

from policy.model import fields, matching
from policy.model.fields import Json
from policy.model.matching import NodeTerm, Selector

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class PodPreference(NamedTuple):
    """A wish to be near to some pods, or away from them."""

    topology_key: str
    selector: Selector
    label_keys: tuple[str, ...]
    """A spread constraint's `matchLabelKeys`. The API server writes those of an affinity term into its selector."""


class Preferences(NamedTuple):
    """What the scheduler's score for a node depends on. Weights are left out, as we never add them up."""

    nodes: tuple[NodeTerm, ...]
    pods: tuple[PodPreference, ...]


def parse_preferences(spec: Json) -> Preferences | None:
    """None for a pod that has no wishes."""
    affinity = fields.section(spec, "affinity")

    def preferred(kind: str, key: str) -> list[Json]:
        return [fields.section(item, key) for item in fields.sections(fields.section(affinity, kind), _PREFERRED)]

    nodes = matching.parse_node_selector({"nodeSelectorTerms": preferred("nodeAffinity", "preference")}) or ()
    terms = preferred("podAffinity", "podAffinityTerm") + preferred("podAntiAffinity", "podAffinityTerm")
    spreads = fields.sections(spec, "topologySpreadConstraints")
    terms += [spread for spread in spreads if fields.text(spread, "whenUnsatisfiable") == "ScheduleAnyway"]
    pods = tuple(
        PodPreference(
            fields.text(term, "topologyKey"),
            matching.parse_selector(fields.section(term, "labelSelector")),
            fields.texts(term, "matchLabelKeys"),
        )
        for term in terms
    )
    return Preferences(nodes, pods) if nodes or pods else None
