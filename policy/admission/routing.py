"""Sends pods to our scheduler."""

from typing import NamedTuple

from policy.model import fields, gang_declarations, matching
from policy.model.fields import Json
from policy.model.matching import Taint

DEFAULT_SCHEDULER = "default-scheduler"


class Routing(NamedTuple):
    """Which pods go to which scheduler. With no `scheduler`, none is moved."""

    scheduler: str = ""
    everything: bool = False
    """Pods without claims too."""
    pool_taint: str = ""
    """The key of a NoSchedule taint that our scheduler's pods should tolerate."""


def routed(pod: Json, routing: Routing, has_claims: bool, live: bool = True) -> Json:
    """A pod that names another scheduler, or a node, is returned as it is.

    Unless our scheduler is `live`, a pod is diverted: it gets only the toleration. A gang starts only if one
    scheduler has all of it, so a pod that may be a member is always routed, with claims or without.
    """
    spec = fields.section(pod, "spec")
    named = fields.text(spec, "schedulerName") or DEFAULT_SCHEDULER
    grouped = gang_declarations.may_be_member(pod)
    wanted = named == routing.scheduler or (
        named == DEFAULT_SCHEDULER and (has_claims or grouped or routing.everything)
    )
    if not (routing.scheduler and wanted) or spec.get("nodeName"):
        return pod
    spec = spec | ({"schedulerName": routing.scheduler} if live or grouped else {})
    if routing.pool_taint and matching.untolerated(
        [Taint(routing.pool_taint, "", "NoSchedule")], matching.parse_tolerations(spec)
    ):
        toleration = {"key": routing.pool_taint, "operator": "Exists", "effect": "NoSchedule"}
        spec["tolerations"] = [*fields.sequence(spec, "tolerations"), toleration]
    return pod | {"spec": spec}
