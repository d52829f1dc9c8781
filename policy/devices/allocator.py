"""The allocator's search on one node: depth first, first fit, with backtracking and no scoring."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from policy.devices import capacity
from policy.devices.pools import (
    CounterSet,
    DeviceInfo,
    DeviceUse,
    Expired,
    Match,
    OutOfTime,
    Pool,
    SliceInfo,
    match_in_process,
)
from policy.model import matching, quantity
from policy.model.claims import ClaimKey, DeviceResult
from policy.model.classes import DeviceClass
from policy.model.quantity import Amounts
from policy.model.requests import ClaimSpec, Constraint, Request
from policy.model.slices import Device, DeviceId

MAX_DEVICES_PER_CLAIM = 32
MAX_DEPTH = 200
MAX_STEPS = 5000


class SearchLimitExceeded(Exception):
    """The search took more steps than we allow, so the pick is unknown."""


class SelectorFailed(Exception):
    """A selector fails on a device that the search reached, or a request is faulty. The allocator gives up the pod."""


class Variant(NamedTuple):
    """One way in which an allocator may behave, by its version and its feature gates."""

    fractional_steps: bool = False
    compatibility_groups: bool = True
    all_includes_used_up: bool = False
    faulty_withheld: bool = False
    """Every faulty device has been withheld, as it is a moment after its fault is known."""


class AllocatedDevice(NamedTuple):
    """An allocation result, with the device that it names."""

    result: DeviceResult
    device_info: DeviceInfo


Solution = tuple[tuple[AllocatedDevice, ...], ...]
"""The devices of each claim."""


class NodeDevices(NamedTuple):
    """A node's devices, as they are or as they would be."""

    slice_infos: tuple[SliceInfo, ...]
    released: frozenset[ClaimKey] = frozenset()
    """Claims to treat as deallocated."""
    promised: tuple[DeviceResult, ...] = ()
    """Picks to treat as allocated."""
    lenient: bool = False
    """Ignore taints and quarantines, to learn whether they are what stands in the way."""


class _Candidate(NamedTuple):
    slice_info: SliceInfo
    device_info: DeviceInfo
    consumed: Amounts
    doubtful: bool
    error: str = ""


class _Choice(NamedTuple):
    claim: int
    request: Request
    candidate: _Candidate


@dataclass(slots=True)
class Allocator:
    """The scheduler's device search (k8s.io/dynamic-resource-allocation/structured), for one pod on one node."""

    claims: Sequence[ClaimSpec]
    classes: Mapping[str, DeviceClass]
    node_devices: NodeDevices
    expired: Expired
    match: Match = match_in_process
    variant: Variant = field(default=Variant())
    _chosen: list[_Choice] = field(default_factory=list)
    _candidates: dict[Request, list[_Candidate]] = field(default_factory=dict)
    _spent: dict[Pool, dict[CounterSet, Amounts]] = field(default_factory=dict)
    _steps: int = 0

    def solutions(self) -> Iterator[tuple[Solution, bool]]:
        """Each solution in the allocator's order, and whether it rests on a selector we cannot evaluate."""
        requests = [(index, options) for index, claim in enumerate(self.claims) for options in claim.requests]
        self._check_claims()
        for _ in () if self._is_short([options for _, options in requests]) else self._satisfy(requests):
            allocated: list[list[AllocatedDevice]] = [[] for _ in self.claims]
            for claim, request, (slice_info, device_info, consumed, *_doubts) in self._chosen:
                allocated[claim].append(allocate(request, slice_info.pool, device_info, consumed))
            yield tuple(map(tuple, allocated)), any(choice.candidate.doubtful for choice in self._chosen)

    def _check_claims(self) -> None:
        """What the allocator checks before it searches, for every alternative."""
        for claim in self.claims:
            for request in (r for options in claim.requests for r in options if r.amount is None):
                if pool := next((s.pool for s in self.node_devices.slice_infos if not s.usable), None):
                    raise SelectorFailed(f"it asks for all devices, but pool {'/'.join(pool.id)} is incomplete")
                _fail_on(self._candidates_for(request))
            least = sum(min(map(self._count, options), default=0) for options in claim.requests)
            if least > MAX_DEVICES_PER_CLAIM:
                raise SelectorFailed(f"a claim asks for {least} devices, and can have {MAX_DEVICES_PER_CLAIM}")

    def _count(self, request: Request) -> int:
        return len(self._candidates_for(request)) if request.amount is None else request.amount

    def _is_short(self, requests: list[tuple[Request, ...]]) -> bool:
        """True if a request cannot be met alone, or some that draw on the same exclusive devices need more than are.

        A search could not show that within its bound. Where it might meet a failing selector first, it is left to.
        """
        if len(requests) == 1 and all(request.amount == 1 for request in requests[0]):
            return False
        every = {request: self._candidates_for(request) for options in requests for request in options}
        if any(candidate.error for candidates in every.values() for candidate in candidates):
            return False
        needs, short = Counter[frozenset[tuple[Pool, str]]](), False
        for options in requests:
            free = [[c for c in every[request] if self._available(0, request, c)] for request in options]
            short |= all(len(own) < (self._count(r) or 1) for r, own in zip(options, free, strict=True))
            if len(options) == 1 and not (options[0].admin or any(c.device_info.device.shareable for c in free[0])):
                devices = frozenset((c.slice_info.pool, c.device_info.device.name) for c in free[0])
                needs[devices] += self._count(options[0])
        return short or any(sum(n for own, n in needs.items() if own <= some) > len(some) for some in needs)

    def _satisfy(self, requests: list[tuple[int, tuple[Request, ...]]]) -> Iterator[None]:
        if not requests:
            yield
            return
        claim, options = requests[0]
        capacity_left = MAX_DEVICES_PER_CLAIM - sum(choice.claim == claim for choice in self._chosen)
        for request in options:
            candidates, count = self._candidates_for(request), self._count(request)
            if 0 < count <= capacity_left:
                for _ in self._take(claim, request, candidates, count):
                    yield from self._satisfy(requests[1:])

    def _take(self, claim: int, request: Request, candidates: list[_Candidate], count: int) -> Iterator[None]:
        """Every way to choose `count` of the candidates, keeping their order."""
        if not count:
            yield
            return
        # The allocator evaluates a device before it tests any constraint, and so never gets past these.
        failing = [candidate for candidate in candidates if candidate.error]
        if failing:
            candidates = candidates[: candidates.index(failing[0])]
        for constraint in self.claims[claim].constraints:
            if constraint.covers(request.name):
                obeying = self._obeying(constraint, claim, candidates)
                if (
                    request.amount is None
                    and len(obeying) < len(candidates)
                    and self._reaches(claim, request, candidates, obeying)
                ):
                    raise SelectorFailed(
                        f"it asks for all devices, but they do not all meet the constraint on {constraint.attribute}"
                    )
                candidates = obeying
        for index in range(len(candidates) - count + 1):
            self._step()
            candidate = candidates[index]
            if self._available(claim, request, candidate):
                self._chosen.append(_Choice(claim, request, candidate))
                yield from self._take(claim, request, candidates[index + 1 :], count - 1)
                self._chosen.pop()
        _fail_on(failing)

    def _reaches(self, claim: int, request: Request, candidates: list[_Candidate], obeying: list[_Candidate]) -> bool:
        """Whether the allocator gets as far as the first candidate that breaks a constraint."""
        first = next(index for index, candidate in enumerate(candidates) if candidate not in obeying)
        return all(self._available(claim, request, candidate) for candidate in candidates[: first + 1])

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS or len(self._chosen) > MAX_DEPTH:
            raise SearchLimitExceeded
        if self._steps % 64 == 0 and self.expired():
            raise OutOfTime

    def _candidates_for(self, request: Request) -> list[_Candidate]:
        """For a count, the matching devices that nobody has taken. For `All`, each that it has to take."""
        if request not in self._candidates:
            if self.expired():
                raise OutOfTime
            self._candidates[request] = list(self._find(request))
        return self._candidates[request]

    def _find(self, request: Request) -> Iterator[_Candidate]:
        device_class = self.classes.get(request.device_class)
        everything = request.amount is None
        if not device_class:
            return
        expressions = device_class.selectors + request.selectors
        for slice_info in self.node_devices.slice_infos:
            pool = slice_info.pool
            (items, doubtful), errors = slice_info.device_set.select_with_errors(expressions, self.expired, self.match)
            if everything and len(doubtful) > len(errors):
                raise SearchLimitExceeded
            for device_info in items if slice_info.usable else ():
                device = device_info.device
                if not everything and device.name in pool.uses and self._taken(request, pool, device):
                    continue
                if error := errors.get(device.name):
                    yield _Candidate(slice_info, device_info, {}, True, f"on device {device.name}, {error}")
                elif (consumed := self._consumption(request, pool, device)) is not None:
                    yield _Candidate(
                        slice_info, pool.overlay.get(device.name, device_info), consumed, device.name in doubtful
                    )

    def _consumption(self, request: Request, pool: Pool, device: Device) -> Amounts | None:
        if not (device.shareable or request.capacity):
            return {}
        consumed = capacity.consumption(request, device, self.variant.fractional_steps)
        if consumed is None or request.amount is not None or self.variant.all_includes_used_up:
            return consumed
        return consumed if _holds(device, consumed, self._shares(pool, device)) else None

    def _shares(self, pool: Pool, device: Device) -> list[Amounts]:
        return [use.consumed or {} for use in self._uses(pool, device.name)]

    def _uses(self, pool: Pool, name: str) -> list[DeviceUse]:
        _, released, promised, lenient = self.node_devices
        uses = [u for u in pool.uses.get(name, ()) if u.claim not in released and not (lenient and u.placeholder)]
        for result in promised:
            if result.device == (pool.id, name) and not result.admin:
                uses.append(DeviceUse(("", ""), None if result.exclusive else result.consumed or {}))
        return uses

    def _taken(self, request: Request, pool: Pool, device: Device) -> bool:
        return not request.admin and any(use.consumed is None for use in self._uses(pool, device.name))

    def _available(self, claim: int, request: Request, candidate: _Candidate) -> bool:
        slice_info, device_info, consumed, *_ = candidate
        device, pool = device_info.device, slice_info.pool
        taints = device_info.taints + device_info.withheld
        if taints and not self.node_devices.lenient and matching.untolerated(taints, request.tolerations):
            return False
        minds_faults = self.variant.faulty_withheld and not (self.node_devices.lenient or request.admin)
        if (minds_faults and device_info.findings and device_info.fault) or self._taken(request, pool, device):
            return False
        mine = [
            c for c in self._chosen if c.candidate.device_info.device is device and c.candidate.slice_info.pool is pool
        ]
        if not device.shareable:
            free = not any(choice.claim == claim or not request.admin for choice in mine)
            return free and self._counters_allow(candidate)
        shares = self._shares(pool, device) + [choice.candidate.consumed for choice in mine]
        if not _holds(device, consumed, shares):
            return False
        return bool(shares) or self._counters_allow(candidate)  # A shared device pays its counters once.

    def _counters_allow(self, candidate: _Candidate) -> bool:
        if not candidate.device_info.device.counters:
            return True
        pool = candidate.slice_info.pool
        spent = {counters: dict(amounts) for counters, amounts in self._spent_in(pool).items()}
        chosen = [choice.candidate for choice in self._chosen if choice.candidate.slice_info.pool is pool]
        if self.variant.compatibility_groups and not self._is_compatible(candidate, chosen):
            return False
        paid: set[Device] = set()
        for slice_info, device_info, *_ in (*chosen, candidate):
            device = device_info.device
            # An unshared device pays for each pick, so once more when admin access picks it again.
            if not (device.shareable and (device in paid or self._uses(pool, device.name))):
                _spend(spent, slice_info, device)
            paid.add(device)
        return all(
            amount <= counters.limits[name] for counters, amounts in spent.items() for name, amount in amounts.items()
        )

    def _is_compatible(self, candidate: _Candidate, chosen: list[_Candidate]) -> bool:
        """The devices that draw on one counter set must all share a group, or all have none."""
        pool = candidate.slice_info.pool
        if not any(slice_info.device_set.has_groups for slice_info in pool.slice_infos):
            return True
        devices = [c.device_info.device for c in (*chosen, candidate)]
        devices += [d for info in pool.slice_infos for d in info.source.devices if self._uses(pool, d.name)]
        for name, _ in candidate.device_info.device.counters:
            groups = [set(dict(d.groups).get(name, ())) for d in devices if name in dict(d.counters)]
            if any(groups) and not set.intersection(*groups):
                return False
        return True

    def _spent_in(self, pool: Pool) -> dict[CounterSet, Amounts]:
        if pool not in self._spent:
            spent = self._spent[pool] = {}
            for slice_info in pool.slice_infos:
                for device in slice_info.source.devices:
                    if device.counters and self._uses(pool, device.name):
                        _spend(spent, slice_info, device)
        return self._spent[pool]

    def _obeying(self, constraint: Constraint, claim: int, candidates: list[_Candidate]) -> list[_Candidate]:
        """Dropping the disobedient before each pick keeps the search from trying hopeless combinations."""
        name = constraint.attribute
        earlier = [
            _values(choice.candidate.device_info.device, name)
            for choice in self._chosen
            if choice.claim == claim and constraint.covers(choice.request.name)
        ]
        if not earlier:
            return [c for c in candidates if name in c.device_info.device.attributes]
        self._steps += len(candidates) // 8
        if constraint.distinct:
            seen = set().union(*earlier)
            return [c for c in candidates if (own := _values(c.device_info.device, name)) and seen.isdisjoint(own)]
        common = set.intersection(*earlier)
        return [c for c in candidates if not common.isdisjoint(_values(c.device_info.device, name))]


def allocate(request: Request, pool: Pool, device_info: DeviceInfo, consumed: Amounts) -> AllocatedDevice:
    device = DeviceId(pool.id, device_info.device.name)
    exclusive = not device_info.device.shareable
    return AllocatedDevice(
        DeviceResult(request.name, device, consumed or None, exclusive, request.admin, request.tolerations), device_info
    )


def _fail_on(candidates: list[_Candidate]) -> None:
    for candidate in candidates:
        if candidate.error:
            raise SelectorFailed(candidate.error)


def _holds(device: Device, consumed: Amounts, shares: list[Amounts]) -> bool:
    needed = quantity.total((consumed, *shares))
    return all(needed[name] <= device.capacity[name].value for name in consumed)


def _spend(spent: dict[CounterSet, Amounts], slice_info: SliceInfo, device: Device) -> None:
    for name, amounts in device.counters:
        quantity.add(spent.setdefault(slice_info.counters[name], {}), amounts)


def _values(device: Device, attribute: str) -> set[Hashable]:
    """With their types, as 1 is not true and "1.0.0" is not a version."""
    value = device.attributes.get(attribute, ())
    return {(type(v), v) for v in value} if isinstance(value, tuple) else {(type(value), value)}
