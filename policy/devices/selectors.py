"""Evaluates CEL device selectors. An answer of None means "cannot tell", never "no"."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

from policy.devices import values
from policy.model import slices
from policy.model.slices import Attribute, Device, Version

MAX_LENGTH = 10 * 1024
"""The API server's own limit."""
MAX_GROWTH = 10
_GROWTH = {"+": 1, "replace": 6, "join": 6, "format": 6, "range": MAX_GROWTH + 1}
"""The library bounds iterations but not the size of values, so we bound the operations that grow them."""
_MAX_ANSWERS = 2048

_STRING = r"""[rR](?:"[^"\n]*"|'[^'\n]*')|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_DOMAIN = r"""["'][\w./-]+["']"""
_TOKEN = re.compile(
    rf"""(?P<text>\"\"\".*?\"\"\"|'''.*?'''|{_STRING}|//[^\n]*)
    | (?<![\w.])device\s*\.\s*(?P<map>attributes|capacity)\s*\[\s*(?P<domain>{_DOMAIN}|device\.driver)\s*\]
      (?=(?:\s*\.\??(?P<name>\w++)(?!\s*\()|\[["'](?P<key>\w+)["']\])?)
    | (?<![\w.])device\.(?:driver|allowMultipleAllocations)\b
    | (?P<whole>\bdevice\b)
    | (?P<growth>\+|\b(?:replace|join|format|range)(?=\s*\())""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(slots=True)
class Program:
    compiled: Any
    """None if `problem` says why not."""
    problem: str = ""
    reads: tuple[tuple[str, str], ...] | None = None
    """The attributes and capacities that decide the answer, where the text shows them all."""
    answers: dict[Hashable, bool | None] = field(default_factory=dict)

    def matches(self, device: Device) -> bool | None:
        if self.compiled is None:
            return None
        key = self._key(device)
        if key not in self.answers:
            if len(self.answers) >= _MAX_ANSWERS:
                self.answers.clear()
            self.answers[key] = self._evaluate(device)
        return self.answers[key]

    def _key(self, device: Device) -> Hashable:
        """Devices that differ only in what the expression ignores, such as a UUID, share an answer."""
        if self.reads is None:
            return device
        key: list[object] = [device.driver, device.shareable]
        for where, name in self.reads:
            if where == "attributes":
                value = device.attributes.get(name)
                key += (value, tuple(map(type, value)) if isinstance(value, tuple) else type(value))
            else:
                key += (
                    device.capacity.get(name),
                    device.capacity.get(name.removeprefix(f"{device.driver}/")),
                )
        return tuple(key)

    def _evaluate(self, device: Device) -> bool | None:
        try:
            result = self.compiled.eval(data={"device": _variable(device)})
        except RuntimeError:  # The iteration budget.
            return None
        return bool(result.value()) if result.type() == cel.Type.BOOL else None


def match_all(expressions: Iterable[str], device: Device) -> bool | None:
    answer: bool | None = True
    for expression in expressions:
        matched = compile_selector(expression).matches(device)
        if matched is False:
            return False
        answer = answer and matched
    return answer


@lru_cache(512)
def compile_selector(expression: str) -> Program:
    if len(expression) > MAX_LENGTH:
        return Program(None, f"longer than {MAX_LENGTH} characters")
    tokens = list(_TOKEN.finditer(expression))
    if sum(_GROWTH[token["growth"]] for token in tokens if token["growth"]) > MAX_GROWTH:
        return Program(None, "it could build values too large to evaluate quickly")
    try:
        environment().compile(expression)  # So that an error's position is in the author's text.
        compiled = environment().compile(_TOKEN.sub(_default_to_empty, expression))
    except RuntimeError as error:
        return Program(None, str(error).splitlines()[0].rpartition("<input>:")[2])
    if compiled.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
        return Program(None, "it does not give true or false")
    return Program(compiled, reads=_reads(tokens))


def _default_to_empty(token: re.Match[str]) -> str:
    """In Kubernetes an unknown domain is an empty map."""
    return f"device.{token['map']}[?{token['domain']}].orValue(dyn({{}}))" if token["map"] else token[0]


def _reads(tokens: list[re.Match[str]]) -> tuple[tuple[str, str], ...] | None:
    reads = []
    for token in tokens:
        name = token["name"] or token["key"]
        if token["whole"] or (token["map"] and (not name or token["domain"] == "device.driver")):
            return None
        if token["map"]:
            reads.append((token["map"], f"{token['domain'][1:-1]}/{name}"))
    return tuple(dict.fromkeys(reads))


@cache
def environment() -> Any:
    return cel.NewEnv(
        descriptor_pool=values.POOL,
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
        functions=values.functions(),
    )


def _variable(device: Device) -> dict[str, Any]:
    capacity = {slices.qualify(device.driver, n): values.of_quantity(c.value) for n, c in device.capacity.items()}
    return {
        "driver": device.driver,
        "allowMultipleAllocations": device.shareable,
        "attributes": _by_domain({name: _attribute(value) for name, value in device.attributes.items()}),
        "capacity": _by_domain(capacity),
    }


def _attribute(value: Attribute) -> Any:
    if isinstance(value, tuple):
        return [_attribute(element) for element in value]
    return values.of_version(value) if isinstance(value, Version) else value


def _by_domain(qualified: dict[str, Any]) -> dict[str, dict[str, Any]]:
    domains: dict[str, dict[str, Any]] = {}
    for key, value in qualified.items():
        domain, _, name = key.partition("/")
        domains.setdefault(domain, {})[name] = value
    return domains
