"""The list and set functions."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from cel_expr_python import cel

from policy.devices.values import VALUE, Invalid, Value, declare

RENAMED = ("indexOf", "lastIndexOf")
"""The library has these for strings, and lets nobody add to a function. `selectors` puts `k8s_` before them."""
_ELEMENTS = (cel.Type.STRING, cel.Type.INT, cel.Type.DOUBLE, cel.Type.BOOL, VALUE)


def _equal(left: Any, right: Any) -> bool:
    """In Python, true is 1."""
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def _positions(items: list[Any], wanted: Any) -> list[int]:
    return [index for index, item in enumerate(items) if _equal(item, wanted)] or [-1]


def _search(last: bool, within: Any, wanted: Any, offset: int | None = None) -> int:
    if not isinstance(within, str):
        return _positions(within, wanted)[-1 if last else 0]
    if offset is not None and not 0 <= offset < len(within):
        raise ValueError("versions differ on an offset outside the string")
    return (
        within.rfind(wanted, 0, None if offset is None else offset + len(wanted))
        if last
        else within.find(wanted, offset)
    )


def _contains(items: list[Any], wanted: list[Any]) -> bool:
    return all(_positions(items, item)[0] >= 0 for item in wanted)


def _intersects(left: list[Any], right: list[Any]) -> bool:
    return any(_positions(left, item)[0] >= 0 for item in right)


def _extreme(choose: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    def extreme(items: list[Any]) -> Any:
        if not items:
            raise Invalid(f"{choose.__name__} called on an empty list")
        if isinstance(items[0], Value):
            raise TypeError("these have no order")
        return choose(items)

    return extreme


def functions() -> list[Any]:
    types, two = cel.Type, [cel.Type.LIST, cel.Type.LIST]
    searches = [[types.LIST, element] for element in _ELEMENTS]
    searches += [[types.STRING, types.STRING], [types.STRING, types.STRING, types.INT]]
    return [
        declare("isSorted", types.BOOL, lambda items: all(a <= b for a, b in pairwise(items)), [types.LIST]),
        declare("sum", types.DYN, lambda items: sum(items[1:], items[0]) if items else 0, [types.LIST]),
        declare("min", types.DYN, _extreme(min), [types.LIST]),
        declare("max", types.DYN, _extreme(max), [types.LIST]),
        declare("k8s_indexOf", types.INT, partial(_search, False), *searches),
        declare("k8s_lastIndexOf", types.INT, partial(_search, True), *searches),
        declare("sets.contains", types.BOOL, _contains, two, member=False),
        declare("sets.intersects", types.BOOL, _intersects, two, member=False),
        declare("sets.equivalent", types.BOOL, lambda a, b: _contains(a, b) and _contains(b, a), two, member=False),
    ]
