"""Says whether our scheduler can take new pods."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import structlog

from extender.kube import lease
from extender.kube.api import Api
from extender.kube.errors import ApiError
from policy.admission import liveness
from policy.admission.liveness import Renewal

_POLL_SECONDS = 2

log = structlog.get_logger()


@dataclass
class SchedulerLease:
    """Reads a Lease again and again. A watch would not do: its silence could be the Lease's, or its own."""

    api: Api
    names: Sequence[tuple[str, str]]
    """The first of these Leases that exists decides."""
    is_live: bool = True
    """As of the last read that succeeded."""
    _renewal: Renewal = field(default_factory=Renewal)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.read()

    async def read(self) -> None:
        written = None
        try:
            for namespace, name in self.names:
                if (written := await lease.renewed_at(self.api, namespace, name)) is not None:
                    break
        except (ApiError, ValueError) as error:
            log.warning("could not read the scheduler's Lease, so routing stays as it is", cause=str(error))
            return
        self._renewal = liveness.after_read(self._renewal, written, now := time.monotonic(), time.time())
        was_live, self.is_live = self.is_live, self._renewal.is_live(now)
        if self.is_live and not was_live:
            log.info("the scheduler's Lease is renewed, so new pods are routed")
        elif was_live and not self.is_live:
            log.error("the scheduler's Lease is missing or has lapsed, so new pods stay with the default scheduler")
