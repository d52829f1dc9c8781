"""Reads YAML and JSON as people write it.

Scalars stay as they are spelled, for the field that reads them to interpret. So `0.1` never passes through a float,
version `1.10` keeps its zero, and `no` can be a name.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from sys import intern
from typing import Any

import yaml

from policy.model import fields
from policy.model.fields import Json, Malformed

MAX_BYTES = 256 * 2**20
MAX_YAML_BYTES = 64 * 2**20
MAX_YAML_VALUES = 10_000_000
"""kubectl's YAML has half as many in `MAX_YAML_BYTES`."""
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_FLAGS = {"true": True, "false": False}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_SPACE = re.compile(r"[ \t\r\n]*")
_TOO_LARGE = "is more than we read as YAML: save it as JSON, as with `kubectl get -o json`"


def load(content: bytes) -> list[Any]:
    """Every document that is not empty, from a configuration file. A repeated key is an error."""
    decoder = json.JSONDecoder(parse_float=str, parse_constant=str, parse_int=str, object_pairs_hook=_json_object)
    return _load(content, decoder, _Builder(str, strict=True))


def load_manifests(content: bytes) -> list[Any]:
    """Every document that is not empty. As in kubectl, the last of a repeated key wins.

    Whole numbers, `true` and `false` get their types, which loses nothing, so that an API server can read the result.
    """
    typed = lru_cache(4096)(_typed)
    return _load(
        content, json.JSONDecoder(parse_float=str, parse_constant=str, parse_int=typed), _Builder(typed, False)
    )


def _typed(text: str) -> object:
    return int(text) if _INTEGER.fullmatch(text) else _FLAGS.get(text, text)


def _load(content: bytes, decoder: json.JSONDecoder, builder: "_Builder") -> list[Any]:
    """YAML's parser is slow on JSON, and refuses some, so it comes second."""
    try:
        return [document for document in _json_documents(content, decoder) if document is not None]
    except json.JSONDecodeError as error:
        if error.pos and (len(content) > MAX_YAML_BYTES or error.doc.count("}\n{", 0, error.pos + 1)):
            raise Malformed(f"line {error.lineno}: not valid JSON: {error.msg}") from None
    except (UnicodeDecodeError, RecursionError):
        pass
    if len(content) > MAX_YAML_BYTES:
        raise Malformed(f"over {MAX_YAML_BYTES // 2**20} MiB {_TOO_LARGE}")
    try:
        return [document for document in builder.build(content) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Malformed(f"line {line}: not valid YAML or JSON: {error.problem}") from None
    except yaml.YAMLError as error:
        raise Malformed(f"not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}") from None


def _json_documents(content: bytes, decoder: json.JSONDecoder) -> Iterator[Any]:
    """They may follow one another, as from `cat` or `jq`."""
    text, end = content.decode(json.detect_encoding(content), "surrogatepass"), 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        document, end = decoder.raw_decode(text, space.end())
        yield document


def _json_object(pairs: list[tuple[str, Any]]) -> Json:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise Malformed(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.60} is repeated")
    return found


class _Builder:
    """Makes values straight from libyaml's events.

    PyYAML's own loader first makes a tree of nodes, which takes forty times the file's size. It also recurses without
    a limit, and lets a few aliases stand for billions of values.
    """

    def __init__(self, read_plain: Callable[[str], object], strict: bool) -> None:
        self._read_plain, self._strict = read_plain, strict
        self._anchors: dict[str, tuple[Any, int]] = {}
        """The value of each, and the number of values in it."""
        self._values = self._aliased = 0

    def build(self, content: bytes) -> Iterator[Any]:
        events = yaml.parse(content, yaml.CSafeLoader)
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._value(next(events), events, 0)

    def _value(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        kind, before = type(event), self._values
        self._values += 1
        if kind is yaml.AliasEvent:
            return self._alias(event)
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise _at(event, f"{event.tag:.60} is read as a YAML tag: put the value in quotes")
        if before > MAX_YAML_VALUES:
            raise Malformed(f"over {MAX_YAML_VALUES:,} values {_TOO_LARGE}")
        value: Any
        if kind is yaml.ScalarEvent:
            text = event.value
            value = intern(text) if not event.implicit[0] else None if text in _NULLS else self._read_plain(text)
        elif depth == MAX_DEPTH:
            raise Malformed(f"nested more than {MAX_DEPTH} levels deep")
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(events, depth + 1)
        else:
            value = []
            while type(item := next(events)) is not yaml.SequenceEndEvent:
                value.append(self._value(item, events, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - before)
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _at(event, f"the alias *{event.anchor:.60} has no complete anchor before it")
        value, size = self._anchors[event.anchor]
        self._values, self._aliased = self._values + size, self._aliased + size
        if self._aliased > MAX_ALIASED_VALUES:
            raise Malformed(f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return value

    def _mapping(self, events: Iterator[Any], depth: int) -> Json:
        """Where `kind` and `metadata` both come twice, two objects have run together, and one would be lost."""
        own: Json = {}
        merged: Json = {}
        repeated: set[str] = set()
        while type(event := next(events)) is not yaml.MappingEndEvent:
            key = self._value(event, events, depth)
            if key is None or isinstance(key, dict | list):
                raise _at(event, "a key must be a string")
            key, value = intern(key) if type(key) is str else str(key).lower(), self._value(next(events), events, depth)
            if key in own:
                repeated.add(key)
                if self._strict or {"kind", "metadata"} <= repeated:
                    raise _at(event, f"the key {key!r:.60} is repeated (is a `---` missing?)")
            if key == "<<":
                for part in reversed(fields.sections({key: value if isinstance(value, list) else [value]}, key)):
                    merged |= part
            else:
                own[key] = value
        return merged | own if merged else own


def _at(event: Any, problem: str) -> Malformed:
    return Malformed(f"line {event.start_mark.line + 1}: {problem}")
