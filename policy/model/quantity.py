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
    r"([+-]?)(?=\.?[0-9])([0-9]*+)(?:\.([0-9]*+))?(?:[eE]([+-]?)0*([0-9]{1,19})|([KMGTPE]i|[numkMGTPE]?))"
)
_MAX_DIGITS = 120
MAX_AMOUNT = 10**_MAX_DIGITS * NANO
"""Kubernetes sets no bound. A larger amount counts as this one, which no node has, and whose square is a float."""
_KEPT_DIGITS = 200
_MAX_CACHED_LENGTH = 40


def parse(spelling: str, key: str = "quantity") -> int:
    """The exact amount. Beyond nine decimal places it rounds away from zero, as the API server does."""
    amount = _parse_capped(spelling, key)
    if abs(amount) == MAX_AMOUNT:
        raise fields.unexpected(key, f"a quantity below 1e{_MAX_DIGITS}", spelling)
    return amount


def _parse_capped(spelling: str, key: str) -> int:
    amount = (_parse_short if len(spelling) <= _MAX_CACHED_LENGTH else _parse)(spelling)
    if amount is None:
        raise fields.unexpected(key, "a quantity such as 500m or 2Gi", spelling)
    return amount


def _parse(spelling: str) -> int | None:
    """Follows ParseQuantity in k8s.io/apimachinery, in time that does not grow with the exponent."""
    match = _QUANTITY.fullmatch(spelling.strip())
    if not match:
        return None
    sign, whole, fraction, exponent_sign, exponent, suffix = match.groups("")
    power = (
        (int(exponent_sign + exponent) + 2**31) % 2**32 - 2**31 if exponent else _DECIMAL.get(suffix, 0)
    )  # An int32.
    digits = (whole + fraction).lstrip("0")
    magnitude = len(digits) + power - len(fraction)
    if not digits:
        return 0
    if len(digits) > _KEPT_DIGITS:  # The rest can only decide whether to round up.
        digits = digits[:_KEPT_DIGITS] + ("1" if digits[_KEPT_DIGITS:].strip("0") else "0")
    scale = Fraction(10) ** (min(max(magnitude, -_MAX_DIGITS), _MAX_DIGITS + 1) - len(digits))
    amount = math.ceil(int(digits) * scale * _BINARY.get(suffix, 1) * NANO)
    amount = min(amount, (2**63 - 1) * NANO if suffix in _BINARY else MAX_AMOUNT)
    return -amount if sign == "-" else amount


_parse_short = lru_cache(8192)(_parse)


def read(raw: Json, key: str) -> int:
    """A quantity that may not be negative, capped at MAX_AMOUNT."""
    amount = _read_signed(raw, key)
    if amount < 0:
        raise fields.unexpected(key, "a quantity that is not negative", raw[key])
    return amount


def read_clamped(raw: Json, key: str) -> int:
    """For the fields in which the API server admits a negative quantity. It counts as zero, so never as a credit."""
    return max(_read_signed(raw, key), 0)


def _read_signed(raw: Json, key: str) -> int:
    value = raw.get(key)
    if type(value) not in (str, int, float):
        raise fields.unexpected(key, "a quantity", value)
    return _parse_capped(str(value), key)


def read_optional(raw: Json, key: str) -> int | None:
    return None if raw.get(key) is None else read(raw, key)


def read_all(raw: Json, key: str) -> Amounts:
    amounts = fields.section(raw, key)
    return {intern(name): read(amounts, name) for name in amounts}


def read_all_clamped(raw: Json, key: str) -> Amounts:
    amounts = fields.section(raw, key)
    return {intern(name): read_clamped(amounts, name) for name in amounts}


def format_amount(resource: str, amount: int) -> str:
    """The shortest exact spelling, with binary suffixes for bytes."""
    if abs(amount) >= 2**63 * NANO and amount % NANO == 0:
        digits = str(amount // NANO).rstrip("0")
        zeros = len(str(amount // NANO)) - len(digits)
        return f"{digits}e{zeros}" if zeros else digits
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
