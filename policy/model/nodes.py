"""Nodes."""

from sys import intern
from typing import NamedTuple

from policy.model import fields, matching, quantity
from policy.model.fields import Json
from policy.model.matching import Taint
from policy.model.quantity import Amounts

_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")


class Node(NamedTuple):
    """A Node. A cordon counts as a taint."""

    name: str
    allocatable: Amounts
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    features: frozenset[str] = frozenset()
    """Those that it declares."""

    @property
    def is_cordoned(self) -> bool:
        return _CORDON in self.taints

    def cordoned(self) -> "Node":
        return self._replace(taints=(*self.taints, _CORDON))


def parse_node(raw: Json) -> Node:
    metadata, spec, status = (fields.section(raw, key) for key in ("metadata", "spec", "status"))
    return Node(
        intern(fields.required(metadata, "name")),
        quantity.read_all(status, "allocatable") or quantity.read_all(status, "capacity"),
        fields.labels(fields.section(metadata, "labels")),
        matching.parse_taints(spec) + ((_CORDON,) if fields.flag(spec, "unschedulable") else ()),
        frozenset(map(intern, fields.texts(status, "declaredFeatures"))),
    )
