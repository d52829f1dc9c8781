"""Confirms one node against the API server, so that binds can go on while a relist has the cache behind."""

from collections.abc import Collection

from extender.kube import api as calls
from extender.kube import claims as kube_claims
from extender.kube import listing
from extender.kube.batches import call_each
from extender.verbs.context import Context, Unavailable
from policy.model import fields, kinds, nodes, pods
from policy.model.claims import Claim, ClaimKey
from policy.model.fields import Json
from policy.model.kinds import Kind
from policy.model.pods import Pod

_READS_AT_ONCE = 3
"""After an API server restart each needs a new connection, and filter waits for every TLS handshake."""


async def confirm(context: Context, node: str) -> None:
    """Afterwards, and until the next `await`, the ledger counts all that was on the node when this was called."""
    if not (behind := context.readiness.relisting()):
        return
    with calls.parsing(f"an object on node {node}"):
        if kinds.NODE in behind:
            await _require_same_size(context, node)
        if kinds.SLICE in behind:
            await _require_same_slices(context, node)
        if kinds.POD in behind or kinds.CLAIM in behind:
            await _count_pods(context, node, behind)


async def _require_same_size(context: Context, node: str) -> None:
    listed = fields.sections(await _list(context, kinds.NODE, f"metadata.name={node}"), "items")
    cached = context.cluster.nodes.items.get(node)
    if [nodes.parse_node(raw).allocatable for raw in listed] != [cached and cached.allocatable]:
        raise Unavailable(f"node {node} has changed, and dra-extender is still reading the nodes")


async def _require_same_slices(context: Context, node: str) -> None:
    listed = fields.sections(await _list(context, kinds.SLICE, f"spec.nodeName={node}"), "items")
    if any(listing.version_of(raw) > context.cluster.slices.version for raw in listed):
        raise Unavailable(f"the devices of node {node} have changed, and dra-extender is still reading the slices")


async def _count_pods(context: Context, node: str, behind: Collection[Kind]) -> None:
    """The stores are left to their informers, whose pages may be older than this read. What they lack is assumed."""
    cluster = context.cluster
    listed = await _list(context, kinds.POD, f"spec.nodeName={node}")
    running = [pod for pod in map(pods.parse_pod, fields.sections(listed, "items")) if not pod.finished]
    unsure = [pod for pod in running if kinds.CLAIM in behind or not _is_cached_as_bound(context, pod)]
    claims = await _read_claims(context, {key for pod in unsure for key in pod.claim_keys()})
    for pod in running:
        cluster.assume_bound(pod, claims, context.pending.clock())
    if kinds.POD in behind:
        cluster.drop_all_but(node, {pod.uid for pod in running}, listing.version_of(listed))


def _is_cached_as_bound(context: Context, pod: Pod) -> bool:
    cached = context.cluster.pods.items.get(pod.uid)
    return bool(cached and cached.node)


async def _read_claims(context: Context, keys: Collection[ClaimKey]) -> dict[ClaimKey, Claim]:
    found: dict[ClaimKey, Claim] = {}

    async def read(key: ClaimKey) -> None:
        if claim := await kube_claims.read(context.api, key):
            found[key] = claim

    await call_each(read, keys, _READS_AT_ONCE)
    return found


async def _list(context: Context, kind: Kind, selector: str) -> Json:
    """In one page, which the API server can answer from its index by node."""
    return await context.api.get(calls.path(kind), {"fieldSelector": selector})
