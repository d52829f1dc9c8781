"""The named formats, such as `format.dns1123Label().validate(s)`.

A function cannot return an optional, so those in OPTIONAL return a list of one value or none, and `selectors`
puts `[?0]` after each call.
"""

import re
from collections.abc import Callable
from datetime import date
from functools import partial
from typing import Any

from cel_expr_python import cel

from policy.devices.libraries import urls
from policy.devices.values import VALUE, Value, accepts, declare, spelling_of

OPTIONAL = ("validate", "named")

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"(?=[^/]{{1,253}}(/|$)){_LABEL}(\.{_LABEL})*"
_NAME = r"[A-Za-z0-9]([-._A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](.[0-9]+)?([zZ]|[+-][0-9]{2}:[0-9]{2})"

Check = Callable[[str], object]


def _pattern(pattern: str) -> Check:
    return re.compile(pattern).fullmatch


def _prefix(check: Check) -> Check:
    """A suffix will follow, so it may end in a dash."""
    return lambda text: check(text[:-2] + "a" if len(text) > 1 and text.endswith("-") else text)


def _is_date(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text)) and accepts(date.fromisoformat)(text)


_NAMES = {
    "dns1123Label": _pattern(rf"(?=.{{1,63}}$){_LABEL}"),
    "dns1123Subdomain": _pattern(_SUBDOMAIN),
    "dns1035Label": _pattern(rf"(?=[a-z].{{0,62}}$){_LABEL}"),
}
_FORMATS: dict[str, Check] = {
    **_NAMES,
    **{f"{name}Prefix": _prefix(check) for name, check in _NAMES.items()},
    "qualifiedName": _pattern(rf"({_SUBDOMAIN}/)?{_NAME}"),
    "labelValue": _pattern(rf"({_NAME})?"),
    "uri": accepts(urls.parse),
    "uuid": _pattern(r"(?i)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"),
    "byte": _pattern(r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{4})"),
    "date": _is_date,
    "datetime": lambda text: _is_date(text[:10]) and re.fullmatch(f"[tT]{_TIME}", text[10:]),
}


def _format(name: str) -> Any:
    return Value(kind="format", spelling=name)


def _validate(chosen: Any, text: str) -> list[list[str]]:
    name = spelling_of(chosen, "format")
    return [] if _FORMATS[name](text) else [[f"not a valid {name}"]]


def functions() -> list[Any]:
    types = cel.Type
    return [
        *(declare(f"format.{name}", VALUE, partial(_format, name), [], member=False) for name in _FORMATS),
        declare("format.named", types.DYN, lambda n: [_format(n)] * (n in _FORMATS), [types.STRING], member=False),
        declare("validate", types.DYN, _validate, [VALUE, types.STRING]),
    ]
