"""Removes and places pods in a snapshot, to learn what the verdicts would then be."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Self

from extender.analysis import refusals, shortage
from extender.analysis.claim_quotas import ClaimQuotas
from extender.analysis.shortage import Shortage
from extender.cache.cluster import Cluster
from extender.cache.store import Store
from extender.queue.pending import PendingPods
from policy.accounting import footprint
from policy.model import matching
from policy.model.claims import Claim, ClaimKey, Consumer, DeviceResult
from policy.model.fields import Malformed
from policy.model.matching import NodeSelector
from policy.model.pods import EXTENDED, ClaimRef, Pod
from policy.model.requests import ClaimSpec
from policy.placement import demand, other_filters
from policy.placement.evaluator import never
from policy.placement.node_info import NodeInfo
from policy.placement.other_filters import OtherFilters
from policy.placement.verdict import PodCost, Verdict

NOT_MODELLED = ("pod affinity", "topology spread", "volumes", "host ports")
"""The scheduler's filters that `is_eligible` leaves to `OtherFilters`."""
RULED_OUT = "ruled out by the pod's selector, affinity or tolerations"


class ClaimUnavailable(Malformed):
    """A pod's claim or template is missing, or the claim is another pod's."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


class WhatIf:
    """Leaving the `with` block undoes every change."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        pending = PendingPods(cluster)
        pending.resume()
        self.evaluators = pending.evaluators
        self.claim_quotas = ClaimQuotas(cluster)
        self._unmade: set[ClaimKey] = set()
        """Claims that are taken from a template, and that the API server has yet to admit."""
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
        """Ours, unless Kubernetes would refuse the pod on every node."""
        pod, claims = self.with_claims(pod)
        verdicts = self.evaluators.for_pod(pod, claims, exact=True).verdicts(node_infos)
        lines = self.claim_quotas.lines(pod.namespace)
        everywhere = refusals.of_claims(self.cluster, pod, claims)
        failure = None if everywhere else self._failure(pod, zip(node_infos, verdicts, strict=True))
        for index, verdict in enumerate(verdicts if everywhere or failure or lines else ()):
            over = refusals.of_quota(lines, self.claim_quotas.cost(self._to_make(pod, claims, verdict.cost)))
            if refusal := over or everywhere or (None if verdict.reason else failure):
                verdicts[index] = refusal.verdict(verdict.cost)
        return verdicts

    def allowed_nodes(self, pod: Pod, names: list[str], filters: OtherFilters) -> tuple[list[NodeInfo], Counter[str]]:
        """Those that the scheduler's other filters let through, and the number of the others for each cause."""
        found = self.node_infos(pod, names)
        causes = [(e := filters.excluded_by(n)) and exclusion(e) if is_eligible(pod, n) else RULED_OUT for n in found]
        return [n for n, cause in zip(found, causes, strict=True) if not cause], Counter(filter(None, causes))

    def shortages(self, pod: Pod, node_infos: Sequence[NodeInfo], verdicts: list[Verdict]) -> list[Shortage | None]:
        """For each node on which the search has found no devices."""
        estimator = self.evaluators.for_pod(*self.with_claims(pod), exact=True).estimator
        return [
            shortage.find(self.cluster, node_info, estimator.supplies(node_info, never))
            if verdict.found_no_devices
            else None
            for node_info, verdict in zip(node_infos, verdicts, strict=True)
        ]

    def _failure(self, pod: Pod, judged: Iterable[tuple[NodeInfo, Verdict]]) -> refusals.Refusal | None:
        """The allocator runs only on a node that has passed every other filter, by the pod's requests alone."""
        failing = [(node_info, verdict) for node_info, verdict in judged if verdict.ends_attempt]
        filters = self.evaluators.other_filters(pod) if failing else None
        for node_info, verdict in failing:
            node, asked = node_info.node, footprint.requested(pod.resources)
            fits = all(
                asked.get(name, amount) <= node.allocatable.get(name, 0) - node_info.requested.get(name, 0)
                for name, amount in verdict.cost.needs
            )
            if filters and fits and is_eligible(pod, node_info) and not filters.excluded_by(node_info):
                return refusals.of_failure(node.name, verdict.detail)
        return None

    def _to_make(self, pod: Pod, claims: Sequence[Claim], cost: PodCost) -> list[ClaimSpec]:
        """The claims that would be made for the pod. The scheduler makes one for extended resources."""
        specs = [claim.spec for claim in claims if claim.key in self._unmade]
        if len(cost.claim_sizes) > len(claims):
            specs.append(ClaimSpec(tuple((r,) for r in demand.demand_of(pod, (), self.cluster.extended).backed)))
        return specs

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
            if self._is_made_anew(pod, claim):
                self.claim_quotas.charge(pod.namespace, [claim.spec], -1)
                self._set(self.cluster.claims, claim.key, None)
                continue
            left = tuple(c for c in claim.consumers if c.is_group or not pod.is_consumer(c))
            stays = left or self.cluster.placed_users(claim.key, pod)
            freed = replace(claim, results=None, reach=None, statuses=())
            self._set(self.cluster.claims, claim.key, replace(claim if stays else freed, consumers=left))
        return replace(pod, node="", phase="Pending", status_resources=None, recorded=(), annotation=None, reports=())

    def _is_made_anew(self, pod: Pod, claim: Claim) -> bool:
        """Files often leave the template out, and then the old claim stands for it."""
        ref, templates = next(ref for ref in pod.claims if ref.name == claim.key[1]), self.cluster.templates
        known = templates.version > 0 or (pod.namespace, ref.template) in templates.items
        own = ref.alias == EXTENDED or bool(ref.template and known and not claim.group)
        return own and pod.may_use(ref, claim)

    def place(self, pod: Pod, node: str, cost: PodCost) -> None:
        """Gives the pod the devices that the verdict foresaw, and binds it."""
        pod, claims = self.with_claims(pod)
        self.claim_quotas.charge(pod.namespace, self._to_make(pod, claims, cost))
        self._unmade -= {claim.key for claim in claims}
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
        self._unmade.add(key)
        return ref._replace(name=key[1])

    def _claim(self, pod: Pod, ref: ClaimRef) -> Claim:
        if claim := self.cluster.claims.items.get((pod.namespace, ref.name)):
            if not pod.may_use(ref, claim):
                message = f"ResourceClaim {pod.namespace}/{ref.name} was made for another pod"
                raise ClaimUnavailable(message, "a claim was made for another pod")
            return claim
        if template := self.cluster.templates.items.get((pod.namespace, ref.template)):
            key = (pod.namespace, ref.name or f"{pod.name.rpartition('/')[2]}-{ref.alias}")
            self._unmade.add(key)
            return Claim(key, template.spec)
        kind, name = ("ResourceClaimTemplate", ref.template) if ref.template else ("ResourceClaim", ref.name)
        subject = f"the {kind} {pod.namespace}/{name}"
        raise ClaimUnavailable(f"pod {pod} needs {subject}, which is missing", f"{subject} is missing")

    def _reach(self, results: Collection[DeviceResult], node: str) -> NodeSelector | None:
        local = any(self.cluster.inventory.nodes_of(result.device.pool) == {node} for result in results)
        return matching.only_node(node) if local else None

    def _set(self, store: Store[Any, Any], key: Any, new: Any) -> None:
        self._undo.append((store, key, store.items.get(key)))
        store.put(key, new) if new else store.drop(key)


def is_eligible(pod: Pod, node_info: NodeInfo) -> bool:
    """By the pod's selector, required node affinity and tolerations."""
    return pod.constraints.admit(node_info.node)


def exclusion(name: str) -> str:
    """One of the scheduler's other filters, in words."""
    return f"{name}: {other_filters.MEANINGS[name]}"


def cause_of(verdict: Verdict) -> str:
    """Without amounts, so that like verdicts can be counted together."""
    return verdict.summary.removesuffix(", counting claims")
