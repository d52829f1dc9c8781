"""Devices that their driver takes out of its slice while a pod holds them, as network drivers do with an interface."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from extender.cache.inventory import Inventory
from extender.cache.ledger import Ledger
from extender.cache.store import Store
from policy.devices import pools
from policy.devices.pools import DeviceInfo, DeviceSet, Expired, Match, Selection, SliceInfo
from policy.devices.rules import Rule, config_of
from policy.model.claims import Claim, ClaimKey, DeviceResult
from policy.model.classes import DeviceClass
from policy.model.slices import Device, DeviceId, Slice


@dataclass(slots=True, eq=False)
class _SameRequest(DeviceSet):
    """A device of which we know only that it met these selectors. So it meets the same ones, and no others."""

    selectors: tuple[str, ...] = ()

    def select_with_errors(
        self, expressions: tuple[str, ...], expired: Expired, match: Match
    ) -> tuple[Selection, dict[str, str]]:
        return Selection(self.items if expressions == self.selectors else (), ()), {}


class UnlistedDevices:
    """Says which devices a node would list again if their holders went, so that a plan can count on them."""

    def __init__(
        self,
        inventory: Inventory,
        ledger: Ledger,
        claims: Store[ClaimKey, Claim],
        slices: Store[str, Slice],
        classes: Mapping[str, DeviceClass],
        rules: Callable[[], tuple[Rule, ...]],
    ) -> None:
        self._inventory, self._ledger, self._claims, self._classes, self._rules = (
            inventory,
            ledger,
            claims,
            classes,
            rules,
        )
        self._seen: dict[DeviceId, Device] = {}
        """Held devices, as they were last listed."""
        self._unlisted: dict[ClaimKey, dict[DeviceId, SliceInfo | None]] = {}
        """The claims that have had an unlisted device, and the slice that stands for each, once asked for."""
        claims.changed.add(self._claim_changed)
        slices.changed.add(self._slice_changed)

    def on(self, node: str) -> tuple[SliceInfo, ...]:
        if not (self._unlisted and (node_info := self._ledger.node_infos.get(node))):
            return ()
        keys = {key for pod_info in node_info.pods.values() for key in pod_info.pod.claim_keys()}
        found = {s.source.name: s for key in sorted(keys & self._unlisted.keys()) for s in self._slices(key, node)}
        return tuple(found.values())

    def _slices(self, key: ClaimKey, node: str) -> Iterator[SliceInfo]:
        claim, known = self._claims.items[key], self._unlisted[key]
        unlisted = [r for r in claim.results or () if not (r.admin or self._inventory.find(r.device).listed)]
        if not unlisted:  # As for every claim that was read before its slice.
            self._forget(claim)
        for result in unlisted:
            known[result.device] = slice_info = known.get(result.device) or self._slice(claim, result, node)
            yield from filter(None, [slice_info])

    def _forget(self, claim: Claim) -> None:
        if self._unlisted.pop(claim.key, None) is not None:
            for result in claim.results or ():
                self._seen.pop(result.device, None)

    def _slice(self, claim: Claim, result: DeviceResult, node: str) -> SliceInfo | None:
        pool, request = self._inventory.pools.get(result.device.pool), claim.spec.request(result.request)
        device_set: DeviceSet
        if (device := self._seen.get(result.device)) and not device.counters:
            device_set = DeviceSet((DeviceInfo(device, config_of(device, self._rules())),))
        elif request and result.exclusive and (device_class := self._classes.get(request.device_class)):
            unknown = pools.unlisted(result.device, self._rules())
            device, device_set = (
                unknown.device,
                _SameRequest((unknown,), selectors=device_class.selectors + request.selectors),
            )
        else:
            return None
        source = Slice(str(result.device), result.device.pool, 0, 0, node, None, (device,), {})
        return SliceInfo(pool, source, device_set, {}) if pool else None

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        if old and old.results and not (new and new.results == old.results):
            self._forget(old)
        given = new.results if new and not new.quarantine and not (old and old.results == new.results) else None
        if new and given and not all(self._inventory.find(result.device).listed for result in given):
            self._unlisted.setdefault(new.key, {})

    def _slice_changed(self, old: Slice | None, new: Slice | None) -> None:
        names = {device.name for device in new.devices} if old and new else set()
        for device in old.devices if old else ():
            held = old and device.name not in names and DeviceId(old.pool, device.name)
            for use in self._inventory.uses(held) if held else ():
                if held and not use.placeholder:
                    self._seen[held] = device
                    self._unlisted.setdefault(use.claim, {})
