"""What a request costs when no slice lists a device for it, as in a pool scaled to zero.

Only the policy's rules are left, and what the selectors' own text says of any device that they select.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from policy.admission.candidates import Candidates
from policy.devices import rules, selectors
from policy.devices.allocator import AllocatedDevice
from policy.devices.pools import DeviceInfo
from policy.devices.rules import Rule
from policy.model import slices
from policy.model.claims import DeviceResult
from policy.model.quantity import NANO
from policy.model.requests import Request
from policy.model.resource_mappings import ResourceMappings
from policy.model.slices import Attribute, Capacity, Device, DeviceId, PoolId

_TEXT = r"""(?:"[^"\\\n]*"|'[^'\\\n]*')"""
_PIECE = re.compile(rf"{_TEXT}(?!['\"])|&&|\|\||//|[^\s]")
_DRIVER = re.compile(rf"device\.driver==({_TEXT})")
_ATTRIBUTE = re.compile(rf"device\.attributes\[({_TEXT})\]\.(\w+)==({_TEXT}|true|false|-?[0-9]{{1,18}})")


def candidates(request: Request, expressions: Sequence[str], driver_rules: Sequence[Rule]) -> Candidates | None:
    """None unless the selectors name the driver. There is one allocation for each rule that could apply."""
    device = _implied_device(request, expressions)
    if not device:
        return None
    own = [rule for rule in driver_rules if rule.driver == device.driver]
    possible, certain = _possible_mappings(device, own)
    mirrored = any(rule.mirrored for rule in own if _applies(rule, device) is not False)
    # Where a driver lists either single units or groups of them, a group has at least one.
    singles = any(mapping.multiplier and not mapping.capacity_key for mappings in possible for mapping in mappings)
    allocations, keyed = [], False
    for mappings in possible:
        keys = [mapping.capacity_key for mapping in mappings if mapping.capacity_key]
        named = {slices.qualify(device.driver, name) for name, _ in request.capacity}
        consumed = {key: NANO for key in keys if singles and slices.qualify(device.driver, key) not in named}
        result = DeviceResult(
            request.name,
            DeviceId(PoolId(device.driver, ""), ""),
            consumed | dict(request.capacity),
            admin=request.admin,
        )
        allocated = AllocatedDevice(result, DeviceInfo(device, rules.DeviceConfig(mappings, mirrored)))
        allocations.append((allocated,) * (request.amount or 1))
        keyed = keyed or bool(keys)
    # A device's request policy may round a capacity up.
    free = not any(possible)
    return Candidates(tuple(allocations), False, certain and not keyed and (free or request.amount is not None))


def _possible_mappings(device: Device, own: Iterable[Rule]) -> tuple[list[ResourceMappings], bool]:
    """And whether some rule is certain to apply."""
    possible = []
    for rule in own:
        if rule.mappings is not None and (applies := _applies(rule, device)) is not False:
            possible.append(rule.mappings)
            if applies:
                return possible, True
    return [*possible, ()], False


def _applies(rule: Rule, device: Device) -> bool | None:
    """None if the rule's selector reads anything that we do not know of the device, or a capacity's amount."""
    if rule.selector is None:
        return True
    program = selectors.compile_selector(rule.selector)
    known = {("attributes", name) for name in device.attributes}
    if re.fullmatch(r"has\([^()]*\)", rule.selector.strip()):
        known |= {("capacity", slices.qualify(device.driver, name)) for name in device.capacity}
    knowable = program.reads is not None and "allowMultipleAllocations" not in rule.selector
    answer = program.evaluate(device) if knowable and known.issuperset(program.reads or ()) else None
    return answer if isinstance(answer, bool) else None


def _implied_device(request: Request, expressions: Sequence[str]) -> Device | None:
    driver = ""
    attributes: dict[str, Attribute] = {}
    for term in (term for expression in expressions for term in _terms(expression)):
        if found := _DRIVER.fullmatch(term):
            driver = found[1][1:-1]
        elif found := _ATTRIBUTE.fullmatch(term):
            attributes[f"{found[1][1:-1]}/{found[2]}"] = _literal(found[3])
    capacity = {name: Capacity(amount) for name, amount in request.capacity}
    return Device(driver, "", attributes, capacity) if driver else None


def _terms(expression: str) -> Iterator[str]:
    """The parts that `&&` joins at the top level, without spaces. None if anything else could decide the result."""
    terms, depth = [""], 0
    for piece in _PIECE.findall(expression):
        depth += (piece in "([{") - (piece in ")]}")
        if piece in ("'", '"', "//") or (not depth and piece in ("||", ":")):
            return
        if piece == "&&" and not depth:
            terms.append("")
        else:
            terms[-1] += piece
    yield from terms


def _literal(text: str) -> Attribute:
    return text == "true" if text in ("true", "false") else text[1:-1] if text[0] in "'\"" else int(text)
