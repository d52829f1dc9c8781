"""What limits a namespace's pods: ResourceQuotas and PodDisruptionBudgets."""

from typing import NamedTuple

from policy.model import fields, matching, quantity
from policy.model.fields import Json
from policy.model.matching import Requirement, Selector
from policy.model.quantity import Amounts


class Quota(NamedTuple):
    """A ResourceQuota."""

    namespace: str
    name: str
    hard: Amounts
    scopes: Selector


class Budget(NamedTuple):
    """A PodDisruptionBudget."""

    namespace: str
    name: str
    selector: Selector | None
    """None covers no pod, and an empty one every pod."""
    allowed: int
    frees_unready: bool
    """Evicting a pod that is not Ready spends nothing."""


def parse_quota(raw: Json) -> Quota:
    metadata, spec = fields.section(raw, "metadata"), fields.section(raw, "spec")
    scopes = tuple(Requirement(scope, "Exists", ()) for scope in fields.texts(spec, "scopes"))
    scopes += matching.parse_requirements(fields.section(spec, "scopeSelector"), "matchExpressions", "scopeName")
    hard = quantity.read_all(spec, "hard")
    return Quota(fields.namespace(metadata), fields.required(metadata, "name"), hard, scopes)


def parse_budget(raw: Json) -> Budget:
    metadata, spec, status = (fields.section(raw, key) for key in ("metadata", "spec", "status"))
    current = fields.integer(status, "observedGeneration") >= fields.integer(metadata, "generation")
    intact = fields.integer(status, "currentHealthy") >= fields.integer(status, "desiredHealthy") > 0
    return Budget(
        fields.namespace(metadata),
        fields.required(metadata, "name"),
        None if spec.get("selector") is None else matching.parse_selector(fields.section(spec, "selector")),
        fields.integer(status, "disruptionsAllowed") if current else 0,
        intact or spec.get("unhealthyPodEvictionPolicy") == "AlwaysAllow",
    )
