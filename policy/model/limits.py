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
    used: tuple[tuple[str, int], ...] = ()
    """Its status, which is what the API server admits by."""


class Budget(NamedTuple):
    """A PodDisruptionBudget."""

    namespace: str
    name: str
    selector: Selector | None
    """None covers no pod, and an empty one every pod."""
    allowed: int
    frees_unready: bool
    """Evicting a pod that is not Ready spends nothing."""
    unobserved: tuple[str, int, bool] | None = None
    """For one with no status: `minAvailable` or `maxUnavailable`, its number, and whether that is a percentage."""


def parse_quota(raw: Json) -> Quota:
    metadata, spec = fields.section(raw, "metadata"), fields.section(raw, "spec")
    scopes = tuple(Requirement(scope, "Exists", ()) for scope in fields.texts(spec, "scopes"))
    scopes += matching.parse_requirements(fields.section(spec, "scopeSelector"), "matchExpressions", "scopeName")
    hard = quantity.read_all(spec, "hard")
    used = tuple(quantity.read_all_clamped(fields.section(raw, "status"), "used").items())
    return Quota(fields.namespace(metadata), fields.required(metadata, "name"), hard, scopes, used)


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
        None if status else _rule(spec),
    )


def _rule(spec: Json) -> tuple[str, int, bool] | None:
    for key in ("minAvailable", "maxUnavailable"):
        if spec.get(key) is not None:
            written = str(spec[key])
            return key, fields.integer({key: written.removesuffix("%")}, key), written.endswith("%")
    return None
