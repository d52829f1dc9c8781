"""Says whether the cache may be acted on."""

import asyncio
import time
from dataclasses import dataclass, field

from extender.kube.informer import Informer
from extender.kube.lease import LeaseFollower
from policy.model.kinds import Kind

STALE_SECONDS = 60
_POLL_SECONDS = 0.05


@dataclass
class Readiness:
    """Says whether we may answer verbs and write, and if not, why.

    Its messages hold no figures: the scheduler requeues a pod whenever the text changes.
    """

    informers: list[Informer] = field(default_factory=list)
    lease_follower: LeaseFollower | None = None
    caught_up: int | None = None
    """The term for which we have caught up with every earlier bind."""
    reloading: bool = False

    @property
    def term(self) -> int | None:
        """Without a Lease to follow, we always lead."""
        return self.lease_follower.term if self.lease_follower else 0

    @property
    def leading(self) -> bool:
        return self.term is not None and self.term == self.caught_up

    def cache_problem(self) -> str:
        now = time.monotonic()
        for informer in self.informers:
            if informer.contact is None:
                return "dra-extender is still reading the cluster"
            if now - informer.contact > STALE_SECONDS:
                return f"dra-extender has lost touch with the API server, and its {informer.kind.plural} are stale"
        return "" if self.informers else "dra-extender is starting"

    def relisting(self) -> list[Kind]:
        """The kinds of which the cache may lack recent changes, although we go on answering."""
        return [informer.kind for informer in self.informers if informer.relisting]

    def problem(self) -> str:
        """Empty when we may answer verbs and write."""
        if problem := self.cache_problem():
            return problem
        if self.term is None:
            return "this dra-extender is a standby: its scheduler does not hold the Lease"
        if not self.leading:
            return "dra-extender is catching up with earlier binds"
        return "dra-extender is applying a new policy" if self.reloading else ""

    def unreadiness(self) -> str:
        """A standby with a warm cache is ready."""
        return self.cache_problem() if self.term is None or self.reloading else self.problem()

    async def wait_until_ready(self) -> None:
        while self.problem():
            await asyncio.sleep(_POLL_SECONDS)
