"""Finds a new pod's claims and the devices that they could get, without holding up other admissions."""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cachetools import LRUCache

from extender.cache import selector_worker
from extender.pacing import Deadline, Pacer
from extender.webhook.cache import AdmissionCache
from policy.admission import unlisted
from policy.admission.candidates import Candidates, Survey
from policy.admission.doubts import Cause, Doubt
from policy.admission.least_cost import ClaimChoices, ClaimsCost, least_cost
from policy.devices.allocator import MAX_DEVICES_PER_CLAIM, AllocatedDevice
from policy.devices.pools import OutOfTime
from policy.model import kinds
from policy.model.claims import Claim
from policy.model.classes import DeviceClass
from policy.model.pods import EXTENDED, ClaimRef, Pod
from policy.model.requests import MAX_ALTERNATIVES, ClaimSpec, Request, Template
from policy.placement import demand

MAX_CLAIMS = 128
_MAX_SURVEYS = 2 * MAX_ALTERNATIVES
_STEP_SECONDS = 0.01
_PRICING_SECONDS = 0.05
_REST_SECONDS = 0.001
_NOTHING_PROVED = Candidates(((),), listed=False, complete=False)


@dataclass(slots=True)
class _Known:
    """One request's survey, and its last result."""

    survey: Survey
    generation: Hashable = None
    candidates: Candidates = _NOTHING_PROVED


class ClaimPricer:
    """Gives the least cost of a pod's claims. Requests that it has seen since the slices last changed cost nothing.

    Surveys of the slices go in short steps, and namespaces take turns, so a tenant's selectors delay its own pods.
    """

    def __init__(self, cache: AdmissionCache) -> None:
        self._cache = cache
        self._known: LRUCache[Hashable, _Known] = LRUCache(_MAX_SURVEYS)
        self._step, self._pacer = asyncio.Lock(), Pacer()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def backed(self, pod: Pod) -> tuple[Request, ...]:
        """The pod's extended resources that a DeviceClass serves."""
        return demand.demand_of(pod, (), self._cache.cluster.extended).backed

    async def cost(self, pod: Pod) -> ClaimsCost:
        if len(pod.claims) > MAX_CLAIMS:
            raise Doubt(Cause.UNSUPPORTED, f"the pod has more than {MAX_CLAIMS} claims")
        refs: dict[str, list[ClaimRef]] = {}
        for ref in pod.claims:
            refs.setdefault(ref.name or f"{pod.name}-{ref.alias}", []).append(ref)
        found = {name: await self._find(pod, name, same[0]) for name, same in refs.items()}
        backed = self.backed(pod)
        if sum(source.spec.size for source in found.values()) + len(backed) > MAX_ALTERNATIVES:
            raise Doubt(Cause.UNSUPPORTED, f"they have more than {MAX_ALTERNATIVES} requests and alternatives")
        claims = [await self._choices(pod, name, same, found[name]) for name, same in refs.items()]
        if backed:
            spec = ClaimSpec(tuple((request,) for request in backed))
            claims.append(await self._unallocated(pod, "for extended resources", (EXTENDED,), spec))
        return least_cost(pod.resources, claims, Deadline(time.process_time, _PRICING_SECONDS))

    async def _find(self, pod: Pod, name: str, ref: ClaimRef) -> Claim | Template:
        kind, wanted = (kinds.TEMPLATE, ref.template) if ref.template else (kinds.CLAIM, name)
        found: Claim | Template | None = await self._cache.get(kind, wanted, pod.namespace)
        if not found:
            raise Doubt(Cause.MISSING, f"the {kind.name} {wanted} does not exist")
        return found

    async def _choices(self, pod: Pod, name: str, refs: list[ClaimRef], found: Claim | Template) -> ClaimChoices:
        aliases = tuple(ref.alias for ref in refs)
        if isinstance(found, Template) or found.results is None:
            return await self._unallocated(pod, name, aliases, found.spec)
        allocation = tuple(
            AllocatedDevice(result, self._cache.cluster.inventory.find(result.device)) for result in found.results
        )
        real = Candidates((allocation,), listed=all(device.device_info.listed for device in allocation))
        return ClaimChoices(name, aliases, (real,), shared=bool(found.consumers))

    async def _unallocated(self, pod: Pod, name: str, aliases: tuple[str, ...], spec: ClaimSpec) -> ClaimChoices:
        if not spec.understood:
            raise Doubt(Cause.UNCERTAIN, f"claim {name} uses a feature that is newer than dra-extender")
        requests = []
        for options in spec.requests:
            possible = [request for request in options if (request.amount or 0) <= MAX_DEVICES_PER_CLAIM]
            found = [await self._candidates(pod.namespace, request) for request in possible]
            # An alternative that nothing lists and no rule names counts only if all are so.
            found = [candidates for candidates in found if candidates is not _NOTHING_PROVED] or [_NOTHING_PROVED]
            allocations = tuple(allocation for candidates in found for allocation in candidates.allocations)
            requests.append(Candidates(allocations, all(c.listed for c in found), all(c.complete for c in found)))
        return ClaimChoices(name, aliases, tuple(requests))

    async def _candidates(self, namespace: str, request: Request) -> Candidates:
        device_class: DeviceClass | None = await self._cache.get(kinds.CLASS, request.device_class)
        if not device_class:
            raise Doubt(Cause.MISSING, f"the DeviceClass {request.device_class} does not exist")
        selectors = device_class.selectors + request.selectors
        if not (known := self._known.get((request, selectors))):
            match = selector_worker.shared().matcher(namespace)
            known = self._known[request, selectors] = _Known(Survey(request, selectors, match))
        if known.generation != self._cache.generation:
            async with self._turns.setdefault(namespace, asyncio.Lock()):
                while not await self._survey(known, request, selectors):
                    pass
        return known.candidates

    async def _survey(self, known: _Known, request: Request, selectors: tuple[str, ...]) -> bool:
        """False if the step ran out of time."""
        async with self._step:
            if known.generation == self._cache.generation:
                return True
            await self._pacer.yield_if_due()  # A free lock does not yield, and a pod may have many requests.
            try:
                listed = known.survey.candidates(self._cache.device_sets, Deadline(time.monotonic, _STEP_SECONDS))
            except OutOfTime:
                await asyncio.sleep(_REST_SECONDS)
                return False
            rules = self._cache.cluster.policy.rules
            known.candidates = (
                listed if listed.allocations else unlisted.candidates(request, selectors, rules) or _NOTHING_PROVED
            )
            known.generation = self._cache.generation
            return True
