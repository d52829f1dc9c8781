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
from policy.devices.libraries import addresses, formats, lists, regex, urls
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
    | (?P<optional>\.\s*(?:{"|".join(formats.OPTIONAL)})\s*\() | (?P<open>\() | (?P<close>\))
    | \b(?P<renamed>{"|".join(lists.RENAMED)})(?=\s*\()
    | (?P<whole>\bdevice\b)
    | (?P<growth>\+|\b(?:replace|join|format|range)(?=\s*\())""",
    re.VERBOSE | re.DOTALL,
)


_SHARED_ERRORS = re.compile(
    rf"Key not found in map : (?P<key>.*)|{values.INVALID}(?P<argument>.*)"
    r"|(?P<plain>(?:divide|modulus) by zero|integer overflow|index out of (?:range|bounds))"
)
"""Errors that Kubernetes' CEL has too. Any other may come from a gap in ours."""

Answer = bool | str | None
"""Whether a selector selects a device. A string is an error that would stop the allocator too."""
Reads = tuple[tuple[str, str], ...] | None
"""The attributes and capacities that decide a selector's answer. None unless its text shows them all."""


@dataclass(slots=True)
class Program:
    """A compiled selector, and its answers so far."""

    compiled: Any
    """None if `problem` says why not."""
    problem: str = ""
    reads: Reads = None
    answers: MutableMapping[Hashable, Answer] = field(default_factory=lambda: FIFOCache(_MAX_ANSWERS))
    names_domains: bool = False
    """Each domain is spelled out, so an unknown one is an empty map, as in Kubernetes."""

    def matches(self, device: Device) -> bool | None:
        answer = self.answer(device)
        return None if isinstance(answer, str) else answer

    def answer(self, device: Device) -> Answer:
        key = answer_key(device, self.reads)
        if key not in self.answers:
            self.answers[key] = self.evaluate(device)
        return self.answers[key]

    def evaluate(self, device: Device) -> Answer:
        if self.compiled is None:
            return None
        try:
            result = self.compiled.eval(data={"device": _variable(device)})
        except RuntimeError:  # The iteration budget.
            return None
        if result.type() == cel.Type.BOOL:
            return bool(result.value())
        if result.type() != cel.Type.ERROR:
            return "it does not give true or false"
        error = _SHARED_ERRORS.search(str(result.value()))
        if error and error["key"]:
            return f"no such key: {error['key']:.80}" if self.names_domains else None
        return error and (error["argument"] or error["plain"])[:200]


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
    """For the policy's selectors, where an error is no more than "cannot tell"."""
    answers = [compile_selector(expression).matches(device) for expression in expressions]
    return False if False in answers else None if None in answers else True


def then(earlier: Answer, answer: Answer) -> Answer:
    """The answer of two selectors, in order. The second runs only if the first may have selected the device."""
    if earlier is None:
        return False if answer is False else None
    return answer if earlier is True else earlier


def blame(expression: str, answer: Answer) -> Answer:
    return f"the selector `{' '.join(expression.split()):.200}` fails: {answer}" if isinstance(answer, str) else answer


@lru_cache(512)
def compile_selector(expression: str) -> Program:
    if len(expression) > MAX_LENGTH:
        return Program(None, f"longer than {MAX_LENGTH} characters")
    tokens = list(_TOKEN.finditer(expression))
    if sum(_GROWTH[token["growth"]] for token in tokens if token["growth"]) > MAX_GROWTH:
        return Program(None, "it could build values too large to evaluate quickly")
    try:
        compiled = environment().compile(_adapted(expression))
    except RuntimeError as error:
        return Program(None, str(_error_in(expression) or error).splitlines()[0].rpartition("<input>:")[2])
    if compiled.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
        return Program(None, "it does not give true or false")
    return Program(compiled, reads=_reads(tokens), names_domains=not any(token["whole"] for token in tokens))


def _error_in(expression: str) -> RuntimeError | None:
    """Unlike the adapted expression's, its position is in the author's text."""
    try:
        environment().compile(expression)
    except RuntimeError as error:
        return error
    return None


def _adapted(expression: str) -> str:
    """Makes an unknown domain an empty map, as in Kubernetes, and the formats' lists optionals."""
    closers: list[str] = []

    def adapt(token: re.Match[str]) -> str:
        if token["map"]:
            return f"device.{token['map']}[?{token['domain']}].orValue(dyn({{}}))"
        if token["open"] or token["optional"]:
            closers.append(")[?0]" if token["optional"] else ")")
        if token["renamed"]:
            return f"k8s_{token[0]}"
        return closers.pop() if token["close"] and closers else token[0]

    return _TOKEN.sub(adapt, expression)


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
        functions=[f for library in (values, addresses, formats, lists, regex, urls) for f in library.functions()],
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
