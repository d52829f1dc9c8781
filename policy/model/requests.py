"""What a ResourceClaim, or its template, asks for."""

from dataclasses import dataclass
from typing import NamedTuple

from policy.model import classes, fields, matching, quantity
from policy.model.fields import Json
from policy.model.matching import Toleration

_REQUEST_FIELDS = {"name", "deviceClassName", "allocationMode", "count", "selectors", "capacity", "tolerations"}
_REQUEST_FIELDS |= {"adminAccess"}
_CONSTRAINT_FIELDS = {"requests", "matchAttribute", "distinctAttribute"}
MAX_ALTERNATIVES = 256
"""The most requests, each alternative counted, that we work through for one pod. One claim can have this many."""


class Request(NamedTuple):
    """An `exactly` request, or one alternative of a `firstAvailable`, named `parent/alternative`."""

    name: str
    device_class: str
    amount: int | None = 1
    """How many devices; None asks for all that match."""
    selectors: tuple[str, ...] = ()
    capacity: tuple[tuple[str, int], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    admin: bool = False


class Constraint(NamedTuple):
    """A claim's `matchAttribute` or `distinctAttribute`."""

    attribute: str
    distinct: bool
    requests: tuple[str, ...]

    def covers(self, request: str) -> bool:
        return not self.requests or request in self.requests or request.partition("/")[0] in self.requests


@dataclass(frozen=True, slots=True, eq=False)
class ClaimSpec:
    """The devices that a claim asks for. Claims made from one template share it."""

    requests: tuple[tuple[Request, ...], ...]
    """Each request's alternatives, in order of preference."""
    constraints: tuple[Constraint, ...] = ()
    understood: bool = True
    """False when it uses a feature newer than we are, so that its allocation cannot be foreseen."""

    @property
    def size(self) -> int:
        """Its number of requests, each alternative counted. An empty claim is some work too."""
        return sum(map(len, self.requests)) or 1

    def request(self, name: str) -> Request | None:
        return next((r for alternatives in self.requests for r in alternatives if r.name == name), None)


class Template(NamedTuple):
    """A ResourceClaimTemplate."""

    namespace: str
    name: str
    spec: ClaimSpec


def parse_template(raw: Json) -> Template:
    metadata, spec = fields.section(raw, "metadata"), fields.section(fields.section(raw, "spec"), "spec")
    return Template(fields.namespace(metadata), fields.required(metadata, "name"), parse_spec(spec))


def parse_spec(raw: Json) -> ClaimSpec:
    """Leaves out `config`, which is the driver's own and may be any JSON."""
    devices = fields.section(raw, "devices")
    known = fields.only(raw, {"devices"}) and fields.only(devices, {"requests", "constraints", "config"})
    return _parse_devices(
        {"requests": devices.get("requests"), "constraints": devices.get("constraints"), "known": known}
    )


@fields.shared(4096)
def _parse_devices(devices: Json) -> ClaimSpec:
    requests = [_alternatives(request) for request in fields.sections(devices, "requests")]
    constraints = tuple(map(_constraint, fields.sections(devices, "constraints")))
    understood = (
        devices["known"]
        and all(c.attribute for c in constraints)
        and all(fields.only(c, _CONSTRAINT_FIELDS) for c in fields.sections(devices, "constraints"))
        and all(fields.only(r, {"name", "exactly", "firstAvailable"}) for r in fields.sections(devices, "requests"))
        and all(alternatives and all(map(_understood, alternatives.values())) for alternatives in requests)
    )
    parsed = tuple(tuple(_request(*item) for item in alternatives.items()) for alternatives in requests)
    return ClaimSpec(parsed, constraints, understood)


def _alternatives(raw: Json) -> dict[str, Json]:
    name = fields.required(raw, "name")
    if exactly := fields.section(raw, "exactly"):
        return {name: exactly}
    if "deviceClassName" in raw:
        raise fields.Malformed(f"request {name}: resource.k8s.io/v1 has deviceClassName under `exactly`")
    return {f"{name}/{fields.required(item, 'name')}": item for item in fields.sections(raw, "firstAvailable")}


def _understood(raw: Json) -> bool:
    return fields.text(raw, "allocationMode") in ("", "ExactCount", "All") and fields.only(raw, _REQUEST_FIELDS)


def _request(name: str, raw: Json) -> Request:
    count = fields.integer(raw, "count") or 1
    if count < 0:
        raise fields.unexpected("count", "a positive number", count)
    return Request(
        name,
        fields.required(raw, "deviceClassName"),
        None if raw.get("allocationMode") == "All" else count,
        classes.parse_selectors(raw),
        tuple(quantity.read_all_clamped(fields.section(raw, "capacity"), "requests").items()),
        matching.parse_tolerations(raw),
        fields.flag(raw, "adminAccess"),
    )


def _constraint(raw: Json) -> Constraint:
    distinct = fields.text(raw, "distinctAttribute")
    attribute = distinct or fields.text(raw, "matchAttribute")
    return Constraint(attribute, bool(distinct), fields.texts(raw, "requests"))
