"""The allocator's search on one node: depth first, first fit, with backtracking and no scoring."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from policy.devices import capacity
from policy.devices.pools import CounterSet, DeviceInfo, DeviceUse, Expired, OutOfTime, Pool, SliceInfo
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
    """The search passed its bound."""


class AllocatedDevice(NamedTuple):
    pick: DeviceResult
    item: DeviceInfo


Solution = tuple[tuple[AllocatedDevice, ...], ...]
"""The devices of each claim."""


class NodeDevices(NamedTuple):
    """A node's devices, as they are or as they would be."""

    shelves: tuple[SliceInfo, ...]
    released: frozenset[ClaimKey] = frozenset()
    """Claims to treat as deallocated."""
    promised: tuple[DeviceResult, ...] = ()
    """Picks to treat as allocated."""
    lenient: bool = False
    """Ignore taints and quarantines, to learn whether they are what stands in the way."""


class _Candidate(NamedTuple):
    shelf: SliceInfo
    item: DeviceInfo
    consumed: Amounts
    doubtful: bool


class _Choice(NamedTuple):
    claim: int
    request: Request
    candidate: _Candidate


@dataclass(slots=True)
class Allocator:
    claims: Sequence[ClaimSpec]
    classes: Mapping[str, DeviceClass]
    scene: NodeDevices
    expired: Expired
    _chosen: list[_Choice] = field(default_factory=list)
    _candidates: dict[Request, list[_Candidate]] = field(default_factory=dict)
    _spent: dict[Pool, dict[CounterSet, Amounts]] = field(default_factory=dict)
    _steps: int = 0

    def solutions(self) -> Iterator[tuple[Solution, bool]]:
        """Each solution in the allocator's order, and whether it rests on a selector we cannot evaluate."""
        requests = [(index, options) for index, claim in enumerate(self.claims) for options in claim.requests]
        for _ in self._satisfy(requests):
            given: list[list[AllocatedDevice]] = [[] for _ in self.claims]
            for claim, request, (shelf, item, consumed, _doubt) in self._chosen:
                given[claim].append(give(request, shelf.pool, item, consumed))
            yield tuple(map(tuple, given)), any(choice.candidate.doubtful for choice in self._chosen)

    def _satisfy(self, requests: list[tuple[int, tuple[Request, ...]]]) -> Iterator[None]:
        if not requests:
            yield
            return
        claim, options = requests[0]
        room = MAX_DEVICES_PER_CLAIM - sum(choice.claim == claim for choice in self._chosen)
        for request in options:
            candidates = self._candidates_for(request)
            count = len(candidates) if request.amount is None else request.amount
            if 0 < count <= room:
                for _ in self._take(claim, request, candidates, count):
                    yield from self._satisfy(requests[1:])

    def _take(self, claim: int, request: Request, candidates: list[_Candidate], count: int) -> Iterator[None]:
        """Every way to choose `count` of the candidates, keeping their order."""
        if not count:
            yield
            return
        for constraint in self.claims[claim].constraints:
            if constraint.covers(request.name):
                candidates = self._obeying(constraint, claim, candidates)
        for index in range(len(candidates) - count + 1):
            self._step()
            candidate = candidates[index]
            if self._available(claim, request, candidate):
                self._chosen.append(_Choice(claim, request, candidate))
                yield from self._take(claim, request, candidates[index + 1 :], count - 1)
                self._chosen.pop()

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS or len(self._chosen) > MAX_DEPTH:
            raise SearchLimitExceeded
        if self._steps % 64 == 0 and self.expired():
            raise OutOfTime

    def _candidates_for(self, request: Request) -> list[_Candidate]:
        """For a count, the matching devices that nobody has taken. For `All`, each that has the capacity left."""
        if request not in self._candidates:
            self._candidates[request] = list(self._find(request))
        return self._candidates[request]

    def _find(self, request: Request) -> Iterator[_Candidate]:
        device_class = self.classes.get(request.device_class)
        everything = request.amount is None
        if not device_class or (everything and not all(shelf.pool.sound for shelf in self.scene.shelves)):
            return
        expressions = device_class.selectors + request.selectors
        for shelf in self.scene.shelves:
            pool = shelf.pool
            items, doubtful = shelf.catalog.select(expressions, self.expired)
            if everything and doubtful:
                raise SearchLimitExceeded
            for item in items if pool.sound else ():
                device = item.device
                if not everything and device.name in pool.uses and self._taken(request, pool, device):
                    continue
                consumed = capacity.consumption(request, device) if device.shareable or request.capacity else {}
                if consumed is None or (everything and not _holds(device, consumed, self._shares(pool, device))):
                    continue
                yield _Candidate(shelf, pool.overlay.get(device.name, item), consumed, device.name in doubtful)

    def _shares(self, pool: Pool, device: Device) -> list[Amounts]:
        return [use.consumed or {} for use in self._uses(pool, device.name)]

    def _uses(self, pool: Pool, name: str) -> list[DeviceUse]:
        _, released, promised, lenient = self.scene
        uses = [u for u in pool.uses.get(name, ()) if u.claim not in released and not (lenient and u.placeholder)]
        for pick in promised:
            if pick.device == (pool.id, name) and not pick.admin:
                uses.append(DeviceUse(("", ""), None if pick.exclusive else pick.consumed or {}))
        return uses

    def _taken(self, request: Request, pool: Pool, device: Device) -> bool:
        return not request.admin and any(use.consumed is None for use in self._uses(pool, device.name))

    def _available(self, claim: int, request: Request, candidate: _Candidate) -> bool:
        shelf, item, consumed, _ = candidate
        device, pool = item.device, shelf.pool
        taints = item.taints + item.withheld
        if taints and not self.scene.lenient and matching.untolerated(taints, request.tolerations):
            return False
        if self._taken(request, pool, device):
            return False
        mine = [c for c in self._chosen if c.candidate.item.device is device and c.candidate.shelf.pool is pool]
        if not device.shareable:
            free = not any(choice.claim == claim or not request.admin for choice in mine)
            return free and self._counters_allow(candidate)
        shares = self._shares(pool, device) + [choice.candidate.consumed for choice in mine]
        if not _holds(device, consumed, shares):
            return False
        return bool(shares) or self._counters_allow(candidate)  # A shared device pays its counters once.

    def _counters_allow(self, candidate: _Candidate) -> bool:
        if not candidate.item.device.counters:
            return True
        pool = candidate.shelf.pool
        spent = {counters: dict(amounts) for counters, amounts in self._spent_in(pool).items()}
        chosen = [choice.candidate for choice in self._chosen if choice.candidate.shelf.pool is pool]
        paid: set[Device] = set()
        for shelf, item, *_ in (*chosen, candidate):
            device = item.device
            # An unshared device pays for each pick, so once more when admin access picks it again.
            if not (device.shareable and (device in paid or self._uses(pool, device.name))):
                _spend(spent, shelf, device)
            paid.add(device)
        return all(
            amount <= counters.limits[name] for counters, amounts in spent.items() for name, amount in amounts.items()
        )

    def _spent_in(self, pool: Pool) -> dict[CounterSet, Amounts]:
        if pool not in self._spent:
            spent = self._spent[pool] = {}
            for shelf in pool.shelves:
                for device in shelf.source.devices:
                    if device.counters and self._uses(pool, device.name):
                        _spend(spent, shelf, device)
        return self._spent[pool]

    def _obeying(self, constraint: Constraint, claim: int, candidates: list[_Candidate]) -> list[_Candidate]:
        """Dropping the disobedient before each pick keeps the search from trying hopeless combinations."""
        name = constraint.attribute
        earlier = [
            _values(choice.candidate.item.device, name)
            for choice in self._chosen
            if choice.claim == claim and constraint.covers(choice.request.name)
        ]
        if not earlier:
            return [c for c in candidates if name in c.item.device.attributes]
        self._steps += len(candidates) // 8
        if constraint.distinct:
            seen = set().union(*earlier)
            return [c for c in candidates if (own := _values(c.item.device, name)) and seen.isdisjoint(own)]
        common = set.intersection(*earlier)
        return [c for c in candidates if not common.isdisjoint(_values(c.item.device, name))]


def give(request: Request, pool: Pool, item: DeviceInfo, consumed: Amounts) -> AllocatedDevice:
    device = DeviceId(pool.id, item.device.name)
    exclusive = not item.device.shareable
    return AllocatedDevice(
        DeviceResult(request.name, device, consumed or None, exclusive, request.admin, request.tolerations), item
    )


def _holds(device: Device, consumed: Amounts, shares: list[Amounts]) -> bool:
    needed = quantity.total((consumed, *shares))
    return all(needed[name] <= device.capacity[name].value for name in consumed)


def _spend(spent: dict[CounterSet, Amounts], shelf: SliceInfo, device: Device) -> None:
    for name, amounts in device.counters:
        quantity.add(spent.setdefault(shelf.counters[name], {}), amounts)


def _values(device: Device, attribute: str) -> set[Hashable]:
    """With their types, as 1 is not true and "1.0.0" is not a version."""
    value = device.attributes.get(attribute, ())
    return {(type(v), v) for v in value} if isinstance(value, tuple) else {(type(value), value)}
