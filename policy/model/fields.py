"""Typed access to raw JSON. Every failure is a `Malformed` that names the field.

Scalars convert where only one reading is possible, so `4` and `"4"` are the same.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from sys import intern
from typing import Any, TypeVar

import orjson
from cachetools import LRUCache

Json = dict[str, Any]
T = TypeVar("T")

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MIN_BYTES_PER_VALUE = 6
"""Real nodes and pods average more than twice as many."""
_FREE_VALUES = 100_000
_SMALL_BYTES = 2048
_LARGE_CACHE_BYTES = 8 * 2**20


class Malformed(ValueError):
    """Input that cannot mean anything."""


def unexpected(key: str, wanted: str, value: object) -> Malformed:
    found = "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else repr(value)
    return Malformed(f"{key:.80}: expected {wanted}, got {found:.60}")


def is_too_dense(encoded: bytes) -> bool:
    """True for JSON of so many tiny values that parsing it would take tens of times its size in memory."""
    return sum(map(encoded.count, (b",", b"{", b"["))) > _FREE_VALUES + len(encoded) // _MIN_BYTES_PER_VALUE


def only(raw: Json, known: set[str]) -> bool:
    """True if no other field is set."""
    return raw.keys() <= known or all(raw[key] is None for key in raw.keys() - known)


def section(raw: Json, key: str) -> Json:
    value = raw.get(key)
    if type(value) is dict:
        return value
    if value is None:
        return {}
    raise unexpected(key, "an object", value)


def sequence(raw: Json, key: str) -> list[Any]:
    value = raw.get(key)
    if value is None:
        return []
    if type(value) is list:
        return value
    raise unexpected(key, "a list", value)


def sections(raw: Json, key: str) -> list[Json]:
    values = sequence(raw, key)
    for value in values:
        if type(value) is not dict:
            raise unexpected(key, "a list of objects", value)
    return values


def text(raw: Json, key: str) -> str:
    value = raw.get(key)
    if type(value) is str:
        return value
    if value is None:
        return ""
    if type(value) in (int, bool):
        return str(value).lower()
    raise unexpected(key, "a string", value)


def required(raw: Json, key: str) -> str:
    value = text(raw, key)
    if not value:
        raise Malformed(f"{key}: is required")
    return value


def texts(raw: Json, key: str) -> tuple[str, ...]:
    return tuple(text({key: value}, key) for value in sequence(raw, key))


def labels(raw: Json) -> dict[str, str]:
    return {intern(key): intern(text(raw, key)) for key in raw}


def integer(raw: Json, key: str, default: int = 0) -> int:
    value = raw.get(key)
    if value is None or value == "":
        return default
    if (type(value) is int and value.bit_length() < 64) or (type(value) is str and _INTEGER.fullmatch(value)):
        return int(value)
    raise unexpected(key, "a whole number", value)


def flag(raw: Json, key: str) -> bool:
    value = raw.get(key)
    if value is None or type(value) is bool:
        return bool(value)
    if type(value) is str and value.lower() in _FLAGS:
        return _FLAGS[value.lower()]
    raise unexpected(key, "true or false", value)


def namespace(metadata: Json) -> str:
    return intern(text(metadata, "namespace") or "default")


def shared(size: int) -> Callable[[Callable[[Json], T]], Callable[[Json], T]]:
    """Makes a parser return the same object for the same JSON, so results must never be changed.

    Replicas of a workload, and nodes of one type, then share their descriptions: that saves the
    parsing and the memory, and lets later caches key on identity. Large inputs are bounded by their
    bytes as well as by `size`, since a tenant chooses how large a pod is.
    """

    share = _LARGE_CACHE_BYTES // size

    def decorate(parse: Callable[[Json], T]) -> Callable[[Json], T]:
        @lru_cache(size)
        def parse_small(encoded: bytes) -> T:
            return parse(orjson.loads(encoded))

        large: LRUCache[bytes, tuple[T, int]] = LRUCache(_LARGE_CACHE_BYTES, getsizeof=lambda kept: kept[1])

        def parse_large(encoded: bytes) -> T:
            if not (kept := large.get(encoded)):
                kept = large[encoded] = (
                    parse(orjson.loads(encoded)),
                    max(min(len(encoded), _LARGE_CACHE_BYTES), share),
                )
            return kept[0]

        def parse_shared(raw: Json) -> T:
            try:
                encoded = orjson.dumps(raw)
            except orjson.JSONEncodeError as error:
                raise Malformed(f"not a Kubernetes object: {error}") from None
            return (parse_small if len(encoded) <= _SMALL_BYTES else parse_large)(encoded)

        return parse_shared

    return decorate
