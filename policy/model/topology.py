"""What ties a pod to other pods: host ports, required pod affinity and hard spread."""

from sys import intern
from typing import NamedTuple

from policy.model import fields, matching
from policy.model.fields import Json
from policy.model.matching import Requirement, Selector

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_ANY_ADDRESS = "0.0.0.0"


class HostPort(NamedTuple):
    """A port that a container takes on its node."""

    port: int
    protocol: str
    address: str

    def conflicts_with(self, other: "HostPort") -> bool:
        same_address = self.address == other.address or _ANY_ADDRESS in (self.address, other.address)
        return same_address and (self.port, self.protocol) == (other.port, other.protocol)


class PodTerm(NamedTuple):
    """One required term of a pod's affinity or anti-affinity."""

    topology_key: str
    selector: Selector | None
    """None selects no pod."""
    namespaces: tuple[str, ...]
    namespace_selector: Selector | None
    """With neither this nor `namespaces`, the term is about its own pod's namespace."""


class Spread(NamedTuple):
    """One topology spread constraint with `whenUnsatisfiable: DoNotSchedule`."""

    topology_key: str
    selector: Selector | None
    label_keys: tuple[str, ...]
    max_skew: int
    min_domains: int
    honors_affinity: bool
    honors_taints: bool


def container_ports(spec: Json) -> list[Json]:
    """Those that take a port of the host. An init container's counts only if it goes on running."""
    found = []
    for key in ("containers", "initContainers"):
        for container in fields.sections(spec, key):
            if "ports" in container and (key == "containers" or container.get("restartPolicy") == "Always"):
                wanted = "containerPort" if fields.flag(spec, "hostNetwork") else "hostPort"
                found += [p | {"hostPort": p[wanted]} for p in fields.sections(container, "ports") if p.get(wanted)]
    return found


def parse_ports(raw: Json) -> tuple[HostPort, ...]:
    return tuple(
        HostPort(port, fields.text(item, "protocol") or "TCP", fields.text(item, "hostIP") or _ANY_ADDRESS)
        for item in fields.sections(raw, "ports")
        if (port := fields.integer(item, "hostPort"))
    )


@fields.shared(4096)
def parse_terms(rules: Json) -> tuple[PodTerm, ...]:
    """From a pod's `podAffinity` or `podAntiAffinity`."""
    return tuple(
        PodTerm(
            intern(fields.text(term, "topologyKey")),
            _selector(term, "labelSelector"),
            fields.texts(term, "namespaces"),
            _selector(term, "namespaceSelector"),
        )
        for term in fields.sections(rules, REQUIRED)
    )


def parse_spread(spec: Json) -> tuple[Spread, ...]:
    return tuple(
        Spread(
            fields.text(item, "topologyKey"),
            _selector(item, "labelSelector"),
            fields.texts(item, "matchLabelKeys"),
            fields.integer(item, "maxSkew"),
            fields.integer(item, "minDomains", 1),
            fields.text(item, "nodeAffinityPolicy") != "Ignore",
            fields.text(item, "nodeTaintsPolicy") == "Honor",
        )
        for item in fields.sections(spec, "topologySpreadConstraints")
        if fields.text(item, "whenUnsatisfiable") != "ScheduleAnyway"
    )


def with_label_keys(affinity: Json, labels: Json) -> Json:
    """A pod's affinity as the API server stores it, with `matchLabelKeys` and `mismatchLabelKeys` in its selectors."""

    def merged(term: Json) -> Json:
        added = [
            {"key": key, "operator": operator, "values": [labels[key]]}
            for name, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
            for key in fields.texts(term, name)
            if key in labels
        ]
        if not added or term.get("labelSelector") is None:
            return term
        selector = fields.section(term, "labelSelector")
        expressions = [*fields.sections(selector, "matchExpressions"), *added]
        return term | {"labelSelector": selector | {"matchExpressions": expressions}}

    return affinity | {
        kind: rules | {REQUIRED: list(map(merged, fields.sections(rules, REQUIRED)))}
        for kind in ("podAffinity", "podAntiAffinity")
        if (rules := fields.section(affinity, kind))
    }


def spread_selector(spread: Spread, labels: dict[str, str]) -> Selector | None:
    own = tuple(Requirement(key, "In", (labels[key],)) for key in spread.label_keys if key in labels)
    return None if spread.selector is None else spread.selector + own


def parse_namespace(raw: Json) -> dict[str, str]:
    """Its labels."""
    return fields.labels(fields.section(fields.section(raw, "metadata"), "labels"))


def _selector(raw: Json, key: str) -> Selector | None:
    return None if raw.get(key) is None else matching.parse_selector(fields.section(raw, key))
