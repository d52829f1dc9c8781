"""Kubernetes' quantity and semver types for CEL, and what its other libraries share.

The library has no opaque types, so all are one protobuf message of two strings. The spelling is
canonical, which makes `==` right, and is text, because the library cuts bytes at the first NUL.
"""

import re
from collections.abc import Callable
from typing import Any

from cel_expr_python import cel
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from policy.model import quantity
from policy.model.quantity import NANO

_QUANTITY = re.compile(r"[+-]?[0-9.]*([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?")
_NUMBER = r"(0|[1-9][0-9]*)"
_SEMVER = re.compile(rf"({_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-([0-9A-Za-z.-]+))?)(?:\+[0-9A-Za-z.-]+)?")


def _message_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="k8s_value.proto", package="k8s", syntax="proto3")
    message = file.message_type.add(name="Value")
    for number, name in enumerate(("kind", "spelling"), 1):
        message.field.add(name=name, number=number, type=descriptor_pb2.FieldDescriptorProto.TYPE_STRING)
    POOL.Add(file)
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName("k8s.Value"))


POOL = descriptor_pool.Default()
Value = _message_class()
VALUE = cel.Type("k8s.Value")
INVALID = "invalid argument: "


class Invalid(ValueError):
    """An argument on which Kubernetes' own function fails too. The library passes on only the text."""

    def __str__(self) -> str:
        return INVALID + super().__str__()


def spelling_of(given: Any, kind: str) -> str:
    """Of a string, or of a value of this kind."""
    if isinstance(given, str):
        return given
    if given.kind != kind:
        raise TypeError(f"not a {kind}")
    return str(given.spelling)


def declare(name: str, result: Any, impl: Callable[..., Any], *forms: list[Any], member: bool = True) -> Any:
    """A function with one overload for each list of parameter types."""
    overloads = [
        cel.Overload(f"k8s_{name}_{index}", result, form, is_member=member, impl=impl)
        for index, form in enumerate(forms)
    ]
    return cel.FunctionDecl(name, overloads)


def of_quantity(nanos: int) -> Any:
    return Value(kind="quantity", spelling=str(nanos))


def of_version(spelling: str) -> Any:
    """Build metadata plays no part in comparisons."""
    return Value(kind="semver", spelling=spelling.partition("+")[0])


def _parse_quantity(spelling: str) -> Any:
    if not _QUANTITY.fullmatch(spelling):
        raise Invalid(f"{spelling!r} is not a quantity")
    return of_quantity(quantity.parse(spelling))


def _parse_version(spelling: str, normalize: bool = False) -> Any:
    """`normalize` allows a leading v, leading zeros, and a missing minor or patch number."""
    if normalize:
        parts = [re.sub(r"^0+(?=[0-9])", "", part) for part in spelling.removeprefix("v").split(".", 2)]
        spelling = ".".join([*parts, "0", "0"][:3])
    _version_parts(spelling)
    return of_version(spelling)


def _nanos(value: Any) -> int:
    if isinstance(value, int):
        return value * NANO
    if value.kind != "quantity":
        raise ValueError("not a quantity")
    return int(value.spelling)


def _version_parts(spelling: str) -> tuple[Any, ...]:
    """Sorts in semver's order of precedence."""
    match = _SEMVER.fullmatch(spelling)
    if not match:
        raise Invalid(f"{spelling!r} is not a semantic version")
    prerelease = [(0, int(p)) if p.isdigit() else (1, p) for p in match[5].split(".")] if match[5] else []
    return int(match[2]), int(match[3]), int(match[4]), not prerelease, prerelease


def _compare(left: Any, right: Any) -> int:
    a: Any
    b: Any
    if left.kind == "quantity":
        a, b = _nanos(left), _nanos(right)
    else:
        a, b = _version_parts(left.spelling), _version_parts(right.spelling)
    return int(a > b) - int(a < b)


def _as_integer(value: Any) -> int:
    if not _is_integer(value):
        raise ValueError("not an integer")
    return _nanos(value) // NANO


def _is_integer(value: Any) -> bool:
    return _nanos(value) % NANO == 0 and abs(_nanos(value)) < 2**63 * NANO


def accepts(parse: Callable[..., Any]) -> Callable[..., bool]:
    def accepted(*arguments: Any) -> bool:
        try:
            parse(*arguments)
        except ValueError:
            return False
        return True

    return accepted


def _includes(attribute: Any, wanted: Any) -> bool:
    values = attribute if isinstance(attribute, list) else [attribute]
    return any(type(value) is type(wanted) and value == wanted for value in values)


def functions() -> list[Any]:
    """Their declarations, for a CEL environment."""
    types, value = cel.Type, VALUE
    scalars = (types.STRING, types.INT, types.BOOL, value)
    operands = ([value, value], [value, types.INT])
    versions = ([types.STRING], [types.STRING, types.BOOL])
    zero = of_quantity(0)
    signs = [
        cel.Overload(f"k8s_sign_{member}", types.INT, [value], is_member=member, impl=lambda a: _compare(a, zero))
        for member in (True, False)
    ]
    return [
        declare("quantity", value, _parse_quantity, [types.STRING], member=False),
        declare("semver", value, _parse_version, *versions, member=False),
        declare("isQuantity", types.BOOL, accepts(_parse_quantity), [types.STRING], member=False),
        declare("isSemver", types.BOOL, accepts(_parse_version), *versions, member=False),
        declare("compareTo", types.INT, _compare, [value, value]),
        declare("isGreaterThan", types.BOOL, lambda a, b: _compare(a, b) > 0, [value, value]),
        declare("isLessThan", types.BOOL, lambda a, b: _compare(a, b) < 0, [value, value]),
        declare("add", value, lambda a, b: of_quantity(_nanos(a) + _nanos(b)), *operands),
        declare("sub", value, lambda a, b: of_quantity(_nanos(a) - _nanos(b)), *operands),
        cel.FunctionDecl("sign", signs),
        declare("isInteger", types.BOOL, _is_integer, [value]),
        declare("asInteger", types.INT, _as_integer, [value]),
        declare("asApproximateFloat", types.DOUBLE, lambda a: _nanos(a) / NANO, [value]),
        declare("major", types.INT, lambda a: _version_parts(a.spelling)[0], [value]),
        declare("minor", types.INT, lambda a: _version_parts(a.spelling)[1], [value]),
        declare("patch", types.INT, lambda a: _version_parts(a.spelling)[2], [value]),
        declare(
            "includes",
            types.BOOL,
            _includes,
            *([scalar, scalar] for scalar in scalars),
            *([types.LIST, scalar] for scalar in scalars),
        ),
    ]
