"""Follows the scheduler's Lease, which we never write, and renews the extender's own."""

import asyncio
import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import NamedTuple

from extender.kube import api as calls
from extender.kube.api import Api
from extender.kube.errors import ApiError
from policy.admission import liveness
from policy.model import fields
from policy.model.fields import Json
from policy.model.kinds import Kind


class Lease(NamedTuple):
    """The parts of a Lease that say who leads."""

    holder: str
    transitions: int
    seconds: int
    renewed: str


def _parse(raw: Json) -> Lease:
    spec = fields.section(raw, "spec")
    return Lease(
        fields.text(spec, "holderIdentity"),
        fields.integer(spec, "leaseTransitions"),
        fields.integer(spec, "leaseDurationSeconds"),
        fields.text(spec, "renewTime"),
    )


LEASE = Kind("Lease", "coordination.k8s.io", "leases", lambda metadata: fields.text(metadata, "name"), _parse)


async def renew(api: Api, namespace: str, name: str, identity: str) -> None:
    """Makes the Lease if it does not exist. It elects nobody, so whoever held it before does not matter."""
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    spec = {"holderIdentity": identity, "leaseDurationSeconds": liveness.LAPSE_SECONDS, "renewTime": now}
    try:
        await api.patch(calls.path(LEASE, namespace, name), {"spec": spec})
    except ApiError as error:
        if error.status != 404:
            raise
        await api.post(calls.path(LEASE, namespace), {"metadata": {"name": name}, "spec": spec})


async def renewed_at(api: Api, namespace: str, name: str) -> float | None:
    """By its holder's clock. None if the Lease does not exist, and 0 if it has never been renewed."""
    if not (raw := await api.find(calls.path(LEASE, namespace, name))):
        return None
    return datetime.fromisoformat(renewed).timestamp() if (renewed := _parse(raw).renewed) else 0


class LeaseFollower:
    """Says whether our scheduler holds its Lease. It is the sink of an informer on that Lease."""

    def __init__(self, name: str, identity: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.changed = asyncio.Event()
        self._name, self._identity, self._clock = name, identity, clock
        self._lease: Lease | None = None
        self._seen = 0.0
        self._terms = 0

    @property
    def term(self) -> int | None:
        """Which unbroken term of leadership this is, or None.

        A Lease that we have not seen renewed in time may have passed on without our hearing of it.
        """
        lease = self._lease
        if not lease or not self._is_ours(lease) or 0 < lease.seconds < self._clock() - self._seen:
            return None
        return self._terms

    @property
    def held_by_another(self) -> bool:
        return bool(self._lease and self._lease.holder and not self._is_ours(self._lease))

    def _is_ours(self, lease: Lease) -> bool:
        return lease.holder.rpartition("_")[0] == self._identity

    def put(self, key: str, new: Lease) -> None:
        old = self._lease
        if new != old:
            if self.term is None or not old or (old.holder, old.transitions) != (new.holder, new.transitions):
                self._terms += 1
            self._lease, self._seen = new, self._clock()
            self.changed.set()

    def drop(self, key: str) -> None:
        self._lease = None
        self.changed.set()

    def known(self) -> Collection[str]:
        return [self._name] if self._lease else []

    def advance(self, version: int) -> None:
        """Only the Lease's content matters."""
