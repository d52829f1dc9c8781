"""Keeps the freeing of a pod's claims from racing with a bind that needs them."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from extender.cache.cluster import Cluster
from policy.model.claims import Claim, ClaimKey
from policy.model.pods import Pod


class ClaimGuard:
    """Knows which pods are being bound, and whose claims are being freed."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.busy: set[str] = set()
        """UIDs of pods that are being bound, or whose claims are being freed. Never both at once."""
        self.freeing: set[ClaimKey] = set()
        """Claims of PodGroups that are being freed. No member's bind may start meanwhile."""

    @contextmanager
    def occupied(self, uid: str) -> Iterator[None]:
        """Keeps bind from starting on the pod."""
        self.busy.add(uid)
        try:
            yield
        finally:
            self.busy.discard(uid)

    async def free(self, pod: Pod, claim: Claim, deallocate: Callable[[Pod, Claim], Awaitable[bool]]) -> bool:
        """A PodGroup's reservation does not say which members use the claim, so only we can protect them."""
        if not pod.attributes.group:
            return await deallocate(pod, claim)
        binding = self.busy.intersection(self._cluster.users.get(claim.key, ())) - {pod.uid}
        if binding or claim.key in self.freeing or self._cluster.placed_users(claim.key, pod):
            return False
        self.freeing.add(claim.key)
        try:
            return await deallocate(pod, claim)
        finally:
            self.freeing.remove(claim.key)
