"""Label selectors as kubectl's `-l` takes them."""

import re

from policy.model import fields
from policy.model.matching import Requirement, Selector

_KEY, _VALUE = r"[A-Za-z0-9][-A-Za-z0-9_./]*", r"[-A-Za-z0-9_.]*"
_REQUIREMENT = re.compile(
    rf"""\s*(?: !\s*(?P<absent>{_KEY})
    | (?P<key>{_KEY}) (?: \s*(?P<sign>==|=|!=|<|>)\s*(?P<value>{_VALUE})
                        | \s+(?P<word>in|notin)\s*\((?P<values>[-A-Za-z0-9_.,\s]*)\) )? )\s*""",
    re.VERBOSE,
)
_OPERATORS = {"=": "In", "==": "In", "!=": "NotIn", "<": "Lt", ">": "Gt", "in": "In", "notin": "NotIn"}


def parse(text: str) -> Selector:
    """An empty one selects everything."""
    return tuple(map(_requirement, re.split(r",(?![^(]*\))", text))) if text.strip() else ()


def _requirement(text: str) -> Requirement:
    if not (match := _REQUIREMENT.fullmatch(text)):
        raise fields.unexpected("label selector", "KEY, !KEY, KEY=VALUE, KEY!=VALUE or KEY in (A,B)", text)
    if not (operator := match["sign"] or match["word"]):
        return Requirement(match["key"] or match["absent"], "Exists" if match["key"] else "DoesNotExist", ())
    values = (match["value"] or match["values"] or "").split(",")
    return Requirement(match["key"], _OPERATORS[operator], tuple(value.strip() for value in values))
