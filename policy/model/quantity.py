"""Kubernetes quantities as exact integers of nano-units."""

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from sys import intern

from policy.model import fields
from policy.model.fields import Json

NANO = 10**9
MILLI = 10**6

Amounts = dict[str, int]
"""Nano-units by resource name."""

_BINARY = {suffix: 1024**power for power, suffix in enumerate(("Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), 1)}
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40}))"
    r"(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[numkMGTPE]?))"
)


@lru_cache(8192)
def parse(spelling: str, key: str = "quantity") -> int:
    """Rounds away from zero beyond nine decimal places, as the API server does."""
    match = _QUANTITY.fullmatch(spelling.strip())
    if not match:
        raise fields.unexpected(key, "a quantity such as 500m or 2Gi", spelling)
    number, exponent, suffix = match.groups()
    scale = _BINARY.get(suffix) or Fraction(10) ** (int(exponent) if exponent else _DECIMAL[suffix])
    exact = Fraction(number) * scale * NANO
    return math.ceil(exact) if exact > 0 else math.floor(exact)


def read(raw: Json, key: str) -> int:
    """A quantity that may not be negative."""
    value = raw.get(key)
    if type(value) not in (str, int, float):
        raise fields.unexpected(key, "a quantity", value)
    amount = parse(str(value), key)
    if amount < 0:
        raise fields.unexpected(key, "a quantity that is not negative", value)
    return amount


def read_optional(raw: Json, key: str) -> int | None:
    return None if raw.get(key) is None else read(raw, key)


def read_all(raw: Json, key: str) -> Amounts:
    amounts = fields.section(raw, key)
    return {intern(name): read(amounts, name) for name in amounts}


def format_amount(resource: str, amount: int) -> str:
    """The shortest exact spelling, with binary suffixes for bytes."""
    if amount and amount % NANO == 0 and is_bytes(resource):
        for suffix, size in reversed(_BINARY.items()):
            if amount % (size * NANO) == 0:
                return f"{amount // (size * NANO)}{suffix}"
    for suffix, size in (("", NANO), ("m", MILLI), ("u", 1000)):
        if amount % size == 0:
            return f"{amount // size}{suffix}"
    return f"{amount}n"


def format_amounts(amounts: Amounts) -> dict[str, str]:
    return {name: format_amount(name, amounts[name]) for name in sorted(amounts)}


def is_bytes(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")


def is_compute(resource: str) -> bool:
    """The resources that claims can map to, pod-level values can name, and priority preempts for."""
    return resource in ("cpu", "memory") or resource.startswith("hugepages-")


def round_up(amount: int, unit: int) -> int:
    return -(-amount // unit) * unit


def add(into: Amounts, amounts: Amounts, times: int = 1) -> None:
    for name, amount in amounts.items():
        into[name] = into.get(name, 0) + amount * times


def total(parts: Iterable[Amounts]) -> Amounts:
    result: Amounts = {}
    for part in parts:
        add(result, part)
    return result


def largest(parts: Iterable[Amounts]) -> Amounts:
    result: Amounts = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = max(amount, result.get(name, 0))
    return result
