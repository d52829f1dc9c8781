"""A claim's charge to a pod, as recorded in the pod's status field and in our annotation."""

from collections.abc import Iterable
from typing import NamedTuple

import orjson

from policy.model import fields, quantity
from policy.model.fields import Json, Malformed
from policy.model.quantity import Amounts

FIELD = "nodeAllocatableResourceClaimStatuses"
ANNOTATION = "dra-extender/claim-statuses"


class ClaimStatus(NamedTuple):
    """One entry of `status.nodeAllocatableResourceClaimStatuses`: what one claim costs one pod."""

    claim: str
    containers: tuple[str, ...]
    mapping: Amounts
    per_pod: Amounts
    per_container: Amounts

    def total(self, containers: int | None = None) -> Amounts:
        amounts = quantity.total((self.mapping, self.per_pod))
        quantity.add(amounts, self.per_container, len(self.containers) if containers is None else containers)
        return amounts


def render(entries: Iterable[ClaimStatus]) -> list[Json]:
    """The 1.37 shape, which is also the annotation's."""
    return [_render(entry) for entry in entries]


def render_136(entries: Iterable[ClaimStatus]) -> list[Json]:
    """1.36 has one amount per resource, and refuses an entry without containers or resources."""
    return [
        {
            "resourceClaimName": e.claim,
            "containers": list(e.containers),
            "resources": quantity.format_amounts(total),
        }
        for e in entries
        if e.containers and (total := e.total())
    ]


def render_annotation(entries: Iterable[ClaimStatus]) -> str:
    return orjson.dumps(render(entries)).decode()


def _render(entry: ClaimStatus) -> Json:
    amounts = {"perPod": entry.per_pod, "perContainer": entry.per_container}
    parts = {
        "resourceClaimName": entry.claim,
        "containers": list(entry.containers),
        "mapping": [{"name": n, "quantity": q} for n, q in quantity.format_amounts(entry.mapping).items()],
        "overhead": [
            {"name": name} | {key: quantity.format_amount(name, of[name]) for key, of in amounts.items() if name in of}
            for name in sorted(entry.per_pod | entry.per_container)
        ],
    }
    return {key: value for key, value in parts.items() if value}


def parse_entries(raw: Json) -> tuple[ClaimStatus, ...]:
    """Reads the status field in either shape. An entry whose amounts a server has pruned says nothing."""
    return tuple([e for e in map(_entry, fields.sections(raw, FIELD)) if e.mapping or e.per_pod or e.per_container])


def parse_annotation(spelling: str) -> tuple[ClaimStatus, ...]:
    """A pod's owner can write anything here, so nonsense counts as nothing."""
    try:
        return parse_entries({FIELD: orjson.loads(spelling)})
    except (orjson.JSONDecodeError, Malformed):
        return ()


def _entry(raw: Json) -> ClaimStatus:
    overhead = fields.sections(raw, "overhead")
    return ClaimStatus(
        fields.required(raw, "resourceClaimName"),
        tuple(dict.fromkeys(fields.texts(raw, "containers"))),
        _amounts(fields.sections(raw, "mapping"), "quantity") or quantity.read_all(raw, "resources"),
        _amounts(overhead, "perPod"),
        _amounts(overhead, "perContainer"),
    )


def _amounts(items: list[Json], key: str) -> Amounts:
    return {fields.required(i, "name"): amount for i in items if (amount := quantity.read_optional(i, key))}
