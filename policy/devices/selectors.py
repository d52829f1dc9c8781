"""Evaluates CEL device selectors. An answer of None means "cannot tell", never "no".

Nothing here bounds the time that one evaluation takes, so the extender runs tenants' selectors in another process.
"""

import re
from collections.abc import Hashable, Iterable, MutableMapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from cachetools import FIFOCache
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


Reads = tuple[tuple[str, str], ...] | None
"""The attributes and capacities that decide a selector's answer. None unless its text shows them all."""


@dataclass(slots=True)
class Program:
    """A compiled selector, and its answers so far."""

    compiled: Any
    """None if `problem` says why not."""
    problem: str = ""
    reads: Reads = None
    answers: MutableMapping[Hashable, bool | None] = field(default_factory=lambda: FIFOCache(_MAX_ANSWERS))

    def matches(self, device: Device) -> bool | None:
        key = answer_key(device, self.reads)
        if key not in self.answers:
            self.answers[key] = self.evaluate(device)
        return self.answers[key]

    def evaluate(self, device: Device) -> bool | None:
        if self.compiled is None:
            return None
        try:
            result = self.compiled.eval(data={"device": _variable(device)})
        except RuntimeError:  # The iteration budget.
            return None
        return bool(result.value()) if result.type() == cel.Type.BOOL else None


def answer_key(device: Device, reads: Reads) -> Hashable:
    """Equal for devices that differ only in what the selector ignores, such as a UUID."""
    if reads is None:
        return device
    key: list[object] = [device.driver, device.shareable]
    for where, name in reads:
        if where == "attributes":
            value = device.attributes.get(name)
            key += (value, tuple(map(type, value)) if isinstance(value, tuple) else type(value))
        else:
            key += (device.capacity.get(name), device.capacity.get(name.removeprefix(f"{device.driver}/")))
    return tuple(key)


def reduced(device: Device, reads: Reads) -> Device:
    """The device with only what the selector can see, which is quicker to send and to evaluate."""
    attributes, capacity = device.attributes, device.capacity
    if reads is not None:
        attributes = {name: attributes[name] for where, name in reads if where == "attributes" and name in attributes}
        capacity = {n: c for n, c in capacity.items() if ("capacity", slices.qualify(device.driver, n)) in reads}
    return Device(device.driver, device.name, attributes, capacity, device.shareable)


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


def _reads(tokens: list[re.Match[str]]) -> Reads:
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
