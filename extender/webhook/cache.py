"""What the webhook knows of the cluster. What the watches have not shown yet, it asks the API server for."""

import asyncio
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from extender.cache.cluster import Cluster
from extender.cache.pod_autoscalers import PodAutoscalers
from extender.cache.store import Store, link
from extender.kube import api as calls
from extender.kube.api import Api
from extender.kube.listing import Sink
from policy.admission import mirroring
from policy.devices.pools import DeviceSet
from policy.model import fields, kinds
from policy.model.claims import Claim, ClaimKey
from policy.model.fields import Json
from policy.model.kinds import Kind
from policy.model.limits import Quota
from policy.model.slices import Slice

_LATE_SECONDS = 0.25
"""`kubectl apply` may send a Deployment just before its template, and the first pod can come between the two."""
_POLL_SECONDS = 0.01


def _parse_namespace(raw: Json) -> bool:
    return mirroring.opts_out(fields.section(fields.section(raw, "metadata"), "labels"))


NAMESPACE = Kind("Namespace", "", "namespaces", kinds.NODE.key, _parse_namespace)
"""All that is kept of one is whether it opts out."""
FETCHED = (NAMESPACE, kinds.CLASS, kinds.TEMPLATE, kinds.CLAIM)
"""The kinds that `get` asks the API server for."""


class _NamedClaims:
    """The claims' sink. It leaves out those made from a template for one pod, which are nearly all."""

    def __init__(self, store: Store[ClaimKey, Claim]) -> None:
        self.drop, self.advance, self._store = store.drop, store.advance, store

    def put(self, key: ClaimKey, new: Claim) -> None:
        self._store.drop(key) if new.owner else self._store.put(key, new)

    def known(self) -> Collection[ClaimKey]:
        return self._store.known()


class AdmissionCache:
    """Namespaces, classes, slices, templates, named claims, quotas and pod autoscalers."""

    def __init__(self, api: Api, cluster: Cluster) -> None:
        self.cluster = cluster
        self._api = api
        self._stores: dict[Kind, Store[Any, Any]] = {NAMESPACE: Store()}
        self._stores |= {
            kind: cluster.stores[kind.name] for kind in (kinds.CLASS, kinds.SLICE, kinds.TEMPLATE, kinds.CLAIM)
        }
        self.autoscalers = PodAutoscalers()
        self._quotas: Store[tuple[str, str], Quota] = Store(self._quota_changed)
        self._quota_names: dict[str, set[str]] = {}
        self._slice_changes = 0
        self._indexed = cluster.generation
        self._by_node: dict[str, tuple[DeviceSet, ...]] = {}
        self._publishing: set[str] = set()
        cluster.health.dirty_pools.paused = True  # No controller runs here.
        cluster.slices.changed.add(self._slice_changed)

    @property
    def sinks(self) -> dict[Kind, Sink]:
        claims = _NamedClaims(self.cluster.claims)
        return {**self._stores, kinds.CLAIM: claims, kinds.QUOTA: self._quotas, **self.autoscalers.stores}

    def quotas_of(self, namespace: str) -> list[Quota]:
        return [self._quotas.items[namespace, name] for name in sorted(self._quota_names.get(namespace, ()))]

    @property
    def generation(self) -> Hashable:
        """Changes when a node's devices, a class or the policy do."""
        self._index()
        return self.cluster.generation, self._slice_changes

    @property
    def device_sets(self) -> Mapping[str, tuple[DeviceSet, ...]]:
        """By node, and under the empty name those that reach several."""
        self._index()
        return self._by_node

    @property
    def publishes_mappings(self) -> bool:
        """True if a slice has a mapping of its own, which the API server keeps only with the KEP's gate on."""
        self._index()
        return bool(self._publishing)

    async def get(self, kind: Kind, name: str, namespace: str = "") -> Any:
        """The parsed object, or None if it does not exist."""
        items, key = self._stores[kind].items, (namespace, name) if namespace else name
        if key in items:
            return items[key]
        if raw := await self._api.find(calls.path(kind, namespace, name)):
            return kind.parse(raw)
        for _ in range(round(_LATE_SECONDS / _POLL_SECONDS)):
            if key in items:
                break
            await asyncio.sleep(_POLL_SECONDS)
        return items.get(key)

    def _quota_changed(self, old: Quota | None, new: Quota | None) -> None:
        if changed := new or old:
            link(self._quota_names, changed.namespace, changed.name, present=bool(new))

    def _slice_changed(self, old: Slice | None, new: Slice | None) -> None:
        """One slice of a newer generation hides the rest of its pool, on whatever nodes."""
        for changed in filter(None, (old, new)):
            for node in {changed.node, *self.cluster.inventory.nodes_of(changed.pool)}:
                self._index_node(node)

    def _index(self) -> None:
        if self._indexed != self.cluster.generation:
            self._indexed = self.cluster.generation
            for node in list(self._by_node):
                self._index_node(node)

    def _index_node(self, node: str) -> None:
        device_sets = self.cluster.inventory.device_sets_of(node)
        if device_sets != self._by_node.get(node, ()):
            self._slice_changes += 1
            self._by_node[node] = device_sets
            if not device_sets:
                del self._by_node[node]
            publishes = any(device_set.publishes_mappings for device_set in device_sets)
            self._publishing.add(node) if publishes else self._publishing.discard(node)
