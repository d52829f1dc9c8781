"""Reads and frees ResourceClaims."""

from extender.kube import api as calls
from extender.kube import listing
from extender.kube.api import Api
from extender.kube.errors import ApiError
from policy.model import claims, fields, kinds, slices
from policy.model.claims import Claim, ClaimKey
from policy.model.pods import Pod
from policy.model.slices import DeviceId

_ATTEMPTS = 3


async def read(api: Api, key: ClaimKey) -> Claim | None:
    raw = await api.find(calls.path(kinds.CLAIM, *key))
    with calls.parsing(f"ResourceClaim {'/'.join(key)}"):
        return claims.parse_claim(raw) if raw else None


async def free(api: Api, pod: Pod, claim: Claim) -> bool:
    """Deallocates the claim unless another consumer reserves it, and says whether it did."""
    current: Claim | None = claim
    for _ in range(_ATTEMPTS):
        if not current or (current.uid, current.results) != (claim.uid, claim.results) or current.results is None:
            return False
        if not all(map(pod.is_consumer, current.consumers)):
            return False
        patch = {
            "metadata": {"resourceVersion": str(current.version)},
            "status": {"allocation": None, "reservedFor": None, "devices": None},
        }
        try:
            await api.patch(calls.path(kinds.CLAIM, *claim.key, "status"), patch)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            current = await read(api, claim.key)
        else:
            return True
    return False


async def is_published(api: Api, device: DeviceId, node: str) -> bool:
    """Asks the server, for when the cache may be behind the scheduler's."""
    found = []
    for reach in (node, ""):
        query: calls.Query = {"fieldSelector": f"spec.driver={device.pool.driver},spec.nodeName={reach}"}
        async for page in listing.pages(api, calls.path(kinds.SLICE), query):
            with calls.parsing(f"a ResourceSlice of {device.pool.driver}"):
                found += [s for s in map(slices.parse_slice, fields.sections(page, "items")) if s.pool == device.pool]
    generation = max((s.generation for s in found), default=0)
    return any(d.name == device.name for s in found if s.generation == generation for d in s.devices)
