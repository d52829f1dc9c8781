"""Reads the policy file and manifests."""

import glob
import http.client
import os
import re
import urllib.request
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click

from policy.config import settings
from policy.config.settings import Policy
from policy.model import documents, fields, gang_owners, kinds, versions, workloads
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

_KIND = re.compile(r"[A-Za-z][A-Za-z0-9-]*")
_SUFFIXES = (".json", ".yaml", ".yml")
_URL_SCHEMES = ("http://", "https://")
_URL_SECONDS = 30
_KUSTOMIZATION_KEYS = frozenset(
    ("resources", "bases", "components", "patches", "patchesStrategicMerge", "patchesJson6902", "images", "helmCharts")
) | {"configMapGenerator", "secretGenerator", "generators", "transformers", "namespace", "namePrefix", "commonLabels"}
"""A kustomization need not have a kind, so we know it by these."""


class Parsed(NamedTuple):
    """One object from a file, with the key that its store files it under."""

    kind: Kind
    key: Any
    value: Any


def read_policy(path: str | None) -> Policy:
    if path is None:
        return settings.parse_policy()
    with blaming(f"policy file {path}"):
        return settings.parse_policy(_read(path, settings.MAX_BYTES))


def expand(arguments: Iterable[str], recursive: bool) -> Iterator[str]:
    """The files and URLs that the values of `-f` stand for. As in kubectl, each may be a list, directory or pattern."""
    for argument in arguments:
        for name in [argument] if os.path.exists(argument) else filter(None, argument.split(",")):  # noqa: PTH110
            literal = name == "-" or name.startswith(_URL_SCHEMES) or os.path.exists(name)  # noqa: PTH110
            for path in [name] if literal else sorted(glob.glob(name)) or [name]:  # noqa: PTH207
                yield from _in_directory(Path(path), recursive) if os.path.isdir(path) else [path]  # noqa: PTH112


def _in_directory(directory: Path, recursive: bool) -> list[str]:
    found = sorted(p for p in directory.glob("**/*" if recursive else "*") if p.suffix in _SUFFIXES and p.is_file())
    if not found:
        below = "" if recursive else " (-R looks in its subdirectories)"
        raise Malformed(f"{directory}: has no file that ends in {', '.join(_SUFFIXES)}{below}")
    return list(map(str, found))


def read_manifests(paths: Iterable[str]) -> list[tuple[str, Json]]:
    """Each object of a kind that we read, in the version that we parse, or with pod templates; and its file.

    They are in the order given, so that a later object replaces an earlier one.
    """
    found, implied, generated = [], [], Counter[tuple[str, str]]()
    for path in paths:
        with blaming(path):
            for raw in _flatten(documents.load_manifests(_read(path, documents.MAX_BYTES))):
                with blaming(f"{raw['kind']} {_name(raw)}"):
                    if converted := versions.convert(raw):
                        found.append((path, _with_name(converted, generated)))
                    elif template := workloads.claim_template_of(raw):
                        implied.append((path, template))
                    elif custom := workloads.as_custom(raw) or (gang_owners.kind_of(raw) and raw):
                        found.append((path, _with_name(custom, generated)))
    return implied + found


def _with_name(raw: Json, generated: Counter[tuple[str, str]]) -> Json:
    """`generateName` serves as the name. A second object with the same one gets a 2 after it."""
    metadata = fields.section(raw, "metadata")
    if metadata.get("name") or not (prefix := fields.text(metadata, "generateName")):
        return raw
    generated[raw["kind"], prefix] += 1
    serial = generated[raw["kind"], prefix]
    return raw | {"metadata": metadata | {"name": f"{prefix}{serial if serial > 1 else ''}"}}


def parse_objects(manifests: list[tuple[str, Json]], classes: list[Json], namespace: str | None = None) -> list[Parsed]:
    """`namespace` is for the objects that name none."""
    indexed, parsed = workloads.index_classes(classes), []
    for path, raw in manifests:
        if kind := kinds.BY_NAME.get(raw["kind"]) or gang_owners.kind_of(raw):
            with blaming(f"{path}: {kind.name} {_name(raw)}"):
                if namespace:
                    raw = raw | {"metadata": {"namespace": namespace} | fields.section(raw, "metadata")}
                value = kind.parse(workloads.admit(raw, indexed) if kind is kinds.POD else raw)
                parsed.append(Parsed(kind, kind.key(fields.section(raw, "metadata")), value))
    return parsed


def _open(path: str) -> Any:
    remote = path.startswith(_URL_SCHEMES)
    return urllib.request.urlopen(path, timeout=_URL_SECONDS) if remote else click.open_file(path, "rb")


def _read(path: str, limit: int) -> bytes:
    try:
        with _open(path) as file:
            content: bytes = file.read(limit + 1)
            if isinstance(file, http.client.HTTPResponse) and file.length and len(content) <= limit:
                raise http.client.IncompleteRead(content, file.length)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Malformed(getattr(error, "strerror", None) or str(error)) from None
    if len(content) > limit:
        raise Malformed(f"larger than the limit of {limit // 2**20} MiB")
    return content


def _flatten(items: list[Any], kind: str = "", version: str = "", depth: int = 0) -> Iterator[Json]:
    """The API server's own lists leave the kind and the version off their items."""
    if depth > documents.MAX_DEPTH:
        raise Malformed(f"nested more than {documents.MAX_DEPTH} levels deep")
    for item in items:
        if isinstance(item, list):
            yield from _flatten(item, depth=depth + 1)
        elif not isinstance(item, dict):
            raise fields.unexpected("document", "a Kubernetes object", item)
        elif not (kind or "kind" in item or "metadata" in item or _KUSTOMIZATION_KEYS.isdisjoint(item)):
            continue
        elif (own := fields.text(item, "kind") or kind or fields.required(item, "kind")).endswith("List"):
            inherited = "" if own == "List" else fields.text(item, "apiVersion")
            yield from _flatten(fields.sequence(item, "items"), own.removesuffix("List"), inherited, depth + 1)
        elif _misspelled(own):
            shown = own if own == own.strip() else repr(own)
            raise Malformed(f"kind: {shown} is not spelled as Kubernetes spells it, in CamelCase")
        else:
            yield {"apiVersion": version} | item | {"kind": own}


def _misspelled(kind: str) -> bool:
    """Kinds that we do not read are skipped, so a slip of the hand must not pass for one."""
    miscased = kind not in versions.KNOWN and kind.lower() in map(str.lower, versions.KNOWN)
    return miscased or not _KIND.fullmatch(kind)


def _name(raw: Json) -> str:
    metadata = raw.get("metadata")
    return str(metadata.get("name") or metadata.get("generateName") or "") if isinstance(metadata, dict) else ""


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise Malformed(f"{subject.strip()}: {error}") from None
    except MemoryError:
        raise Malformed(f"{subject.strip()}: there is not enough memory to read it") from None
