"""`find` and `findAll`, in the RE2 syntax that Go uses."""

from typing import Any

import re2
from cel_expr_python import cel

from policy.devices.values import Invalid, declare

_QUIET = re2.Options()
_QUIET.log_errors = False


def _find_all(text: str, pattern: str, most: int = -1) -> list[str]:
    try:
        matches = re2.compile(pattern, _QUIET).finditer(text)
    except re2.error:
        raise Invalid(f"{pattern!r} is not a regular expression") from None
    found: list[str] = []
    end = -1
    for match in matches:
        if match.end() != end:  # Go passes over an empty match that follows another.
            found.append(match.group())
        end = match.end()
    return found if most < 0 else found[:most]


def functions() -> list[Any]:
    types, two = cel.Type, [cel.Type.STRING, cel.Type.STRING]
    return [
        declare("find", types.STRING, lambda text, pattern: "".join(_find_all(text, pattern, 1)), two),
        declare("findAll", types.List(types.STRING), _find_all, two, [*two, types.INT]),
    ]
