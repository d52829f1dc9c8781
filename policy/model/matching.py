"""Label selectors, node selectors, taints and tolerations."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from policy.model import fields
from policy.model.fields import Json


class Requirement(NamedTuple):
    """One expression of a selector."""

    key: str
    operator: str
    values: tuple[str, ...]

    def holds(self, value: str | None) -> bool:
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        try:
            difference = int(value or "") - int(self.values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if self.operator == "Gt" else self.operator == "Lt" and difference < 0


Selector = tuple[Requirement, ...]


class NodeTerm(NamedTuple):
    """One term of a node selector. All its requirements must hold."""

    labels: Selector
    name: Selector


NodeSelector = tuple[NodeTerm, ...]
"""Any one term selects a node."""


class Taint(NamedTuple):
    """A taint on a node or a device."""

    key: str
    value: str
    effect: str

    @property
    def blocks(self) -> bool:
        return self.effect in ("NoSchedule", "NoExecute")

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Toleration(NamedTuple):
    """A pod's or a request's toleration."""

    key: str
    operator: str
    value: str
    effect: str

    def tolerates(self, taint: Taint) -> bool:
        operator = {"": "In", "Equal": "In"}.get(self.operator, self.operator)
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and Requirement(self.key, operator, (self.value,)).holds(taint.value)
        )


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(requirement.holds(labels.get(requirement.key)) for requirement in selector)


def selects_node(selector: NodeSelector | None, name: str, labels: Mapping[str, str]) -> bool:
    """No selector selects every node."""
    return selector is None or any(
        (term.labels or term.name) and selects(term.labels, labels) and all(r.holds(name) for r in term.name)
        for term in selector
    )


def untolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> Taint | None:
    for taint in taints:
        if taint.blocks and not any(toleration.tolerates(taint) for toleration in tolerations):
            return taint
    return None


def only_node(name: str) -> NodeSelector:
    return (NodeTerm((), (Requirement("metadata.name", "In", (name,)),)),)


def parse_requirements(raw: Json, key: str, subject: str = "key") -> Selector:
    return tuple(
        Requirement(fields.text(item, subject), fields.text(item, "operator"), fields.texts(item, "values"))
        for item in fields.sections(raw, key)
    )


def parse_equalities(raw: Json, key: str) -> Selector:
    wanted = fields.labels(fields.section(raw, key))
    return tuple(Requirement(name, "In", (value,)) for name, value in wanted.items())


def parse_selector(raw: Json) -> Selector:
    return parse_equalities(raw, "matchLabels") + parse_requirements(raw, "matchExpressions")


@fields.shared(8192)
def parse_node_selector(raw: Json) -> NodeSelector | None:
    terms = tuple(
        NodeTerm(parse_requirements(term, "matchExpressions"), parse_requirements(term, "matchFields"))
        for term in fields.sections(raw, "nodeSelectorTerms")
    )
    return terms if raw else None


def parse_taint(raw: Json) -> Taint:
    return Taint(*(fields.text(raw, key) for key in Taint._fields))


def parse_taints(raw: Json) -> tuple[Taint, ...]:
    return tuple(map(parse_taint, fields.sections(raw, "taints")))


def parse_tolerations(raw: Json) -> tuple[Toleration, ...]:
    items = fields.sections(raw, "tolerations")
    return tuple(Toleration(*(fields.text(item, key) for key in Toleration._fields)) for item in items)
