"""From the devices that a pod's claims hold to the pod's status entries."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from policy.accounting import footprint
from policy.devices.allocator import AllocatedDevice
from policy.devices.pools import DeviceInfo
from policy.model import claim_statuses, quantity, slices
from policy.model.claim_statuses import ClaimStatus
from policy.model.claims import Claim, ClaimKey
from policy.model.pod_resources import Container, PodResources
from policy.model.pods import Pod
from policy.model.quantity import NANO, Amounts
from policy.model.resource_mappings import ResourceMapping
from policy.model.slices import DeviceId

Find = Callable[[DeviceId], DeviceInfo]


class Charge(NamedTuple):
    """What one claim costs a pod, before mirrored requests offset it."""

    entry: ClaimStatus
    users: tuple[Container, ...]
    mirrored: Amounts
    """The part of the entry's mapping that its containers' requests may already cover."""
    mapped: bool
    """It takes resources for itself, so it cannot serve two pods."""
    mapping_error: str


def aliases_by_claim(pod: Pod) -> dict[str, tuple[str, ...]]:
    """The pod's own names for each of its claims, in one pass, as it may have thousands."""
    aliases: dict[str, list[str]] = {}
    for ref in pod.claims:
        aliases.setdefault(ref.name, []).append(ref.alias)
    return {name: tuple(found) for name, found in aliases.items()}


def charge(resources: PodResources, name: str, aliases: tuple[str, ...], devices: Iterable[AllocatedDevice]) -> Charge:
    exact: Amounts = {}  # Products of two nano amounts, so that the claim is rounded only once.
    mirrored: Amounts = {}
    per_pod: Amounts = {}
    per_container: Amounts = {}
    mapping_error = ""
    mapped = priced = False
    missing = None
    for result, device_info in devices:
        if result.admin:
            continue
        missing = missing if device_info.listed else result.device
        priced = priced or bool(device_info.listed and device_info.config.mappings)
        if device_info.config.mapping_error:
            mapping_error = f"device {result.device}: {device_info.config.mapping_error}"
        for mapping in device_info.config.mappings or ():
            if mapping.capacity_key and result.consumed is None and device_info.listed:
                mapping_error = (
                    f"device {result.device} is mapped by {mapping.capacity_key} but records no consumed capacity"
                )
            amount = _units(mapping, result.consumed, device_info) * mapping.multiplier
            mapped = mapped or bool(mapping.multiplier)
            _add(exact, mapping.resource, amount)
            _add(mirrored, mapping.resource, amount if device_info.config.mirrored else 0)
            _add(per_pod, mapping.resource, mapping.per_pod)
            _add(per_container, mapping.resource, mapping.per_container)
    if missing and priced:
        mapping_error = f"device {missing} is in no ResourceSlice"
    users = tuple([c for c in resources.containers if c.claims and not set(aliases).isdisjoint(c.claims)])
    entry = ClaimStatus(name, tuple([c.name for c in users]), _to_nano(exact), per_pod, per_container)
    return Charge(entry, users, _to_nano(mirrored), mapped, mapping_error)


def _units(mapping: ResourceMapping, consumed: Amounts | None, device_info: DeviceInfo) -> int:
    if not mapping.capacity_key:
        return NANO
    if consumed is None:  # A new pod is refused for this. One bound regardless holds the whole device.
        consumed = {name: capacity.value for name, capacity in device_info.device.capacity.items()}
    qualified = slices.qualify(device_info.device.driver, mapping.capacity_key)
    return consumed.get(qualified, consumed.get(qualified.removeprefix(f"{device_info.device.driver}/"), 0))


def _add(amounts: Amounts, resource: str, amount: int) -> None:
    if amount:
        amounts[resource] = amounts.get(resource, 0) + amount


def _to_nano(products: Amounts) -> Amounts:
    return {name: -(-product // NANO) for name, product in products.items()}


def apply_offsets(charges: Iterable[Charge]) -> tuple[ClaimStatus, ...]:
    """Offsets mirrored claims, each request once and in claim-name order, and drops empty entries."""
    offset: dict[tuple[str, str], int] = {}
    settled = []
    for entry, users, mirrored, _, _ in sorted(charges, key=lambda c: c.entry.claim):
        mapping = dict(entry.mapping)
        for resource, owed in mirrored.items():
            for container in users:
                used = offset.get((container.name, resource), 0)
                covered = 0 if container.role == "init" else min(owed, container.requests.get(resource, 0) - used)
                offset[container.name, resource] = used + covered
                mapping[resource] -= covered
                owed -= covered
        mapping = {resource: amount for resource, amount in mapping.items() if amount}
        if mapping or entry.per_pod or entry.per_container:
            settled.append(entry._replace(mapping=mapping))
    return tuple(settled)


def of_bound_pod(pod: Pod, claims: Mapping[ClaimKey, Claim], find: Find) -> tuple[ClaimStatus, ...]:
    """Each claim from the status field, else its allocation, else (a device has gone) the annotation."""
    charges, incomplete, aliases = [], [], aliases_by_claim(pod)
    resources = footprint.as_counted(pod.resources, pod.status_resources)
    for key in pod.claim_keys():
        claim = claims.get(key)
        if claim and claim.results:
            devices = [AllocatedDevice(result, find(result.device)) for result in claim.results if not result.admin]
            charges.append(charge(resources, key[1], aliases[key[1]], devices))
            if not all(allocated.device_info.listed for allocated in devices):
                incomplete.append(key[1])
    found = {entry.claim: entry for entry in apply_offsets(charges)}
    for noted in claim_statuses.parse_annotation(pod.annotation) if incomplete and pod.annotation else ():
        if noted.claim in incomplete:
            found[noted.claim] = _at_least(noted, found.get(noted.claim, noted))
    # A mirrored claim's entry says what its containers' requests left over, and a resize may since have lowered them.
    grown = {c.entry.claim for c in charges if c.mirrored and pod.status_resources}.intersection(found)
    found |= {e.claim: _with_mapping(e, found[e.claim]) if e.claim in grown else e for e in pod.recorded}
    return tuple([found[name] for name in sorted(found)])


def _with_mapping(recorded: ClaimStatus, known: ClaimStatus) -> ClaimStatus:
    return recorded._replace(mapping=quantity.largest((recorded.mapping, known.mapping)))


def _at_least(noted: ClaimStatus, known: ClaimStatus) -> ClaimStatus:
    """The annotation may add to what the remaining devices prove, but never take from it."""
    return known._replace(
        mapping=quantity.largest((noted.mapping, known.mapping)),
        per_pod=quantity.largest((noted.per_pod, known.per_pod)),
        per_container=quantity.largest((noted.per_container, known.per_container)),
    )
