"""Reads the policy file and manifests."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import click

from policy.config import settings
from policy.config.settings import Policy
from policy.model import documents, fields, kinds
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

_BUILT_IN_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_KIND = re.compile(r"[A-Za-z][A-Za-z0-9-]*")


class Parsed(NamedTuple):
    """One object from a file, with the key that its store files it under."""

    kind: Kind
    key: Any
    value: Any


def read_policy(path: str | None) -> Policy:
    if path is None:
        return settings.parse_policy()
    with _blaming(f"policy file {path}"):
        return settings.parse_policy(_read(path, settings.MAX_BYTES))


def read_objects(paths: Iterable[str]) -> list[Parsed]:
    """In the order given, so that a later object replaces an earlier one. Other kinds are passed over."""
    found: list[tuple[str, Json]] = []
    for path in paths:
        with _blaming(path):
            found += [(path, raw) for raw in _flatten(documents.load(_read(path, documents.MAX_BYTES)))]
    priorities = {name: {"value": value} for name, value in _BUILT_IN_PRIORITIES.items()}
    for _, raw in found:
        if raw["kind"] == "PriorityClass":
            priorities[_name(raw)] = raw
            priorities |= {"": raw} if fields.flag(raw, "globalDefault") else {}
    parsed = []
    for path, raw in found:
        if kind := kinds.BY_NAME.get(raw["kind"]):
            with _blaming(f"{path}: {kind.name} {_name(raw)}"):
                value = kind.parse(_admit(raw, priorities) if kind is kinds.POD else raw)
                parsed.append(Parsed(kind, kind.key(fields.section(raw, "metadata")), value))
    return parsed


def _read(path: str, limit: int) -> bytes:
    try:
        with click.open_file(path, "rb") as file:
            content: bytes = file.read(limit + 1)
    except OSError as error:
        raise Malformed(error.strerror or str(error)) from None
    if len(content) > limit:
        raise Malformed(f"larger than the limit of {limit // 2**20} MiB")
    return content


def _flatten(items: list[Any], kind: str = "") -> Iterator[Json]:
    """The API server's own lists leave the kind off their items."""
    for item in items:
        if isinstance(item, list):
            yield from _flatten(item)
        elif not isinstance(item, dict):
            raise fields.unexpected("document", "a Kubernetes object", item)
        elif (own := fields.text(item, "kind") or kind or fields.required(item, "kind")).endswith("List"):
            yield from _flatten(fields.sequence(item, "items"), own.removesuffix("List"))
        elif _misspelled(own):
            raise Malformed(f"kind: {own} is not spelled as Kubernetes spells it, in CamelCase")
        else:
            yield item | {"kind": own}


def _misspelled(kind: str) -> bool:
    """Kinds that we do not read are skipped, so a slip of the hand must not pass for one."""
    miscased = kind not in kinds.BY_NAME and kind.lower() in map(str.lower, kinds.BY_NAME)
    return miscased or not _KIND.fullmatch(kind)


def _admit(pod: Json, priorities: dict[str, Any]) -> Json:
    """What the Priority admission plugin would fill in."""
    spec = fields.section(pod, "spec")
    if not spec.get("containers"):
        raise Malformed("spec.containers: is required")
    found = priorities.get(fields.text(spec, "priorityClassName"), {})
    return pod | {"spec": {"priority": found.get("value"), "preemptionPolicy": found.get("preemptionPolicy")} | spec}


def _name(raw: Json) -> str:
    metadata = raw.get("metadata")
    return str(metadata.get("name") or "") if isinstance(metadata, dict) else ""


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise Malformed(f"{subject.strip()}: {error}") from None
