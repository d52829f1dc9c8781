"""Removes and places pods in a snapshot, to learn what the verdicts would then be."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Self

from extender.cache.cluster import Cluster
from extender.cache.store import Store
from extender.queue.pending import PendingPods
from policy.model import matching
from policy.model.claims import Claim, Consumer, DeviceResult
from policy.model.fields import Malformed
from policy.model.matching import NodeSelector
from policy.model.pods import EXTENDED, ClaimRef, Pod
from policy.model.requests import ClaimSpec
from policy.placement import other_filters
from policy.placement.node_info import NodeInfo
from policy.placement.verdict import PodCost, Verdict

NOT_MODELLED = ("pod affinity", "topology spread", "volumes", "host ports")
"""The scheduler's filters that `is_eligible` leaves to `OtherFilters`."""


class WhatIf:
    """Leaving the `with` block undoes every change."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        pending = PendingPods(cluster)
        pending.resume()
        self.evaluators = pending.evaluators
        self._undo: list[tuple[Store[Any, Any], Any, Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._undo:
            store, key, old = self._undo.pop()
            store.put(key, old) if old else store.drop(key)

    def node_infos(self, pod: Pod, names: Iterable[str]) -> list[NodeInfo]:
        listed = self.cluster.ledger.node_infos
        return self.evaluators.with_nominated_pods(pod, [listed[name] for name in names])

    def verdicts(self, pod: Pod, node_infos: Sequence[NodeInfo]) -> list[Verdict]:
        return self.evaluators.for_pod(*self.with_claims(pod), exact=True).verdicts(node_infos)

    def with_claims(self, pod: Pod) -> tuple[Pod, list[Claim]]:
        """A claim that does not exist yet is taken from its template."""
        refs, claims = [], {}
        for ref in pod.claims:
            if ref.alias != EXTENDED:
                claim = self._claim(pod, ref)
                refs.append(ref._replace(name=claim.key[1]))
                claims[claim.key] = claim
        return replace(pod, claims=tuple(refs)), list(claims.values())

    def remove(self, pod: Pod) -> Pod:
        """Deletes a bound pod, frees the claims that only it used, and returns it as it would be made again."""
        if not pod.node:
            return pod
        self._set(self.cluster.pods, pod.uid, None)
        for claim in filter(None, map(self.cluster.claims.items.get, pod.claim_keys())):
            left = tuple(c for c in claim.consumers if c.is_group or not pod.is_consumer(c))
            stays = left or self.cluster.placed_users(claim.key, pod)
            freed = replace(claim, results=None, reach=None, statuses=())
            self._set(self.cluster.claims, claim.key, replace(claim if stays else freed, consumers=left))
        return replace(pod, node="", phase="Pending", status_resources=None, recorded=(), annotation=None, reports=())

    def place(self, pod: Pod, node: str, cost: PodCost) -> None:
        """Gives the pod the devices that the verdict foresaw, and binds it."""
        pod, claims = self.with_claims(pod)
        claims.sort(key=lambda claim: claim.results is None)  # The order of `cost.allocated`.
        if len(cost.claim_sizes) > len(claims):
            claims.append(Claim((pod.namespace, f"{pod.name}-extended-resources"), ClaimSpec(())))
            pod.claims += (ClaimRef(EXTENDED, claims[-1].key[1], ""),)
        results = (allocated.result for allocated in cost.allocated)
        for claim, size in zip(claims, cost.claim_sizes, strict=False):
            given = tuple(islice(results, size))
            if claim.results is None:
                claim = replace(claim, results=given, reach=self._reach(given, node))
            consumers = (*claim.consumers, Consumer(pod.name, pod.uid))
            self._set(self.cluster.claims, claim.key, replace(claim, consumers=consumers))
        self._set(self.cluster.pods, pod.uid, replace(pod, node=node, phase="Running"))

    def new_claim(self, pod: Pod, ref: ClaimRef, spec: ClaimSpec, serial: int) -> ClaimRef:
        """For a replica of the pod."""
        key = (pod.namespace, f"{ref.name}#{serial}")
        self._set(self.cluster.claims, key, Claim(key, spec))
        return ref._replace(name=key[1])

    def _claim(self, pod: Pod, ref: ClaimRef) -> Claim:
        if claim := self.cluster.claims.items.get((pod.namespace, ref.name)):
            if not pod.may_use(ref, claim):
                raise Malformed(f"ResourceClaim {pod.namespace}/{ref.name} was made for another pod")
            return claim
        if template := self.cluster.templates.items.get((pod.namespace, ref.template)):
            return Claim((pod.namespace, ref.name or f"{pod.name.rpartition('/')[2]}-{ref.alias}"), template.spec)
        kind, name = ("ResourceClaimTemplate", ref.template) if ref.template else ("ResourceClaim", ref.name)
        raise Malformed(f"pod {pod} needs the {kind} {pod.namespace}/{name}, which is missing")

    def _reach(self, results: Collection[DeviceResult], node: str) -> NodeSelector | None:
        local = any(self.cluster.inventory.nodes_of(result.device.pool) == {node} for result in results)
        return matching.only_node(node) if local else None

    def _set(self, store: Store[Any, Any], key: Any, new: Any) -> None:
        self._undo.append((store, key, store.items.get(key)))
        store.put(key, new) if new else store.drop(key)


def is_eligible(pod: Pod, node_info: NodeInfo) -> bool:
    """By the pod's selector, required node affinity and tolerations."""
    return not pod.pending or pod.pending.constraints.admit(node_info.node)


def exclusion(name: str) -> str:
    """One of the scheduler's other filters, in words."""
    return f"{name}: {other_filters.MEANINGS[name]}"


def cause_of(verdict: Verdict) -> str:
    """Without amounts, so that like verdicts can be counted together."""
    return verdict.summary.removesuffix(", counting claims")
