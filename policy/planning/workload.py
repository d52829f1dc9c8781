"""Pods that start together."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from policy.model.claims import Claim
from policy.model.gangs import Gang
from policy.model.pod_resources import PodResources
from policy.model.pods import EXTENDED, Pod
from policy.model.quantity import Amounts
from policy.state.cluster_state import ClusterState
from policy.state.node_info import PodInfo, dominant_size
from policy.state.scenario import Scenario


class Member(NamedTuple):
    """A pod to place, and its claims."""

    pod: Pod
    claims: Sequence[Claim] = ()

    @property
    def signature(self) -> Hashable:
        """Equal for pods that need the same room and may use the same nodes. Labels and volumes are no part of it."""
        pod, own = self.pod, self.pod.attributes
        claims = [claim.spec if claim.results is None else claim.key for claim in self.claims]
        scopes = (own.priority_class, own.has_deadline, own.crosses_namespaces)
        size = _without_names(pod.resources, tuple([ref.alias for ref in pod.claims]))
        return pod.namespace, size, pod.constraints, own.daemon, scopes, *claims


@lru_cache(1024)
def _without_names(resources: PodResources, aliases: tuple[str, ...]) -> Hashable:
    """Pods that are written one by one often name their containers and claims after themselves."""
    places = {alias: place for place, alias in enumerate(aliases)}
    containers = tuple(
        (c.role, frozenset(c.requests.items()), frozenset(c.limits.items()), frozenset(map(places.get, c.claims)))
        for c in resources.containers
    )
    whole = (resources.pod_requests, resources.pod_limits, resources.overhead)
    return containers, resources.mirrored, *[frozenset(amounts.items()) for amounts in whole]


class Workload(NamedTuple):
    """Unbound pods, of which `size` must start together. A lone pod is a workload of one."""

    key: Hashable
    """The owner of its holds: a lone pod's UID, or a gang's key."""
    members: Sequence[Member]
    size: int = 1
    gang: Gang | None = None
    """Also set for a member that starts alone, as it keeps to its gang's topology."""

    @classmethod
    def of(cls, pod: Pod, claims: Sequence[Claim] = (), gang: Gang | None = None) -> "Workload":
        return cls(pod.uid, [Member(pod, claims)], 1, gang)

    @property
    def pod(self) -> Pod:
        """The member that stands for all of them."""
        return self.members[0].pod

    @property
    def priority(self) -> int:
        """A gang preempts at its lowest member's."""
        return min(priority_of(member.pod, self.gang) for member in self.members)

    @property
    def preempts(self) -> bool:
        return all(member.pod.attributes.preempts for member in self.members)

    def __str__(self) -> str:
        return f"gang {self.pod.namespace}/{self.gang.name}" if self.gang and self.size > 1 else f"pod {self.pod}"

    def by_signature(self) -> list[list[Member]]:
        alike: dict[Hashable, list[Member]] = {}
        for member in self.members:
            alike.setdefault(member.signature, []).append(member)
        return list(alike.values())


def size_of(claims: Iterable[Claim], total: Amounts) -> tuple[int, float]:
    """A pod's devices, and then its amounts. Larger pods are placed first."""
    requests = [options[0] for claim in claims for options in claim.spec.requests if options]
    return sum(request.amount or 1 for request in requests), dominant_size(total.items())


def priority_of(pod: Pod, gang: Gang | None) -> int:
    """A PodGroup's own priority replaces those of its members."""
    return pod.attributes.priority if not gang or gang.priority is None else gang.priority


def made_again(scenario: Scenario, pod_infos: Collection[PodInfo]) -> list[Member]:
    """Removes running pods, frees the claims that only they hold, and returns them as they would be made again."""
    for pod_info in pod_infos:
        scenario.remove(pod_info)
    freed = {key for pod_info in pod_infos for key in pod_info.pod.claim_keys() if scenario.holders_of(key) == []}
    for key in freed:
        scenario.deallocate(key)
    return [Member(pod := _as_new(pod_info.pod), list(_claims(scenario.state, pod, freed))) for pod_info in pod_infos]


def _as_new(pod: Pod) -> Pod:
    """The scheduler makes a new claim for extended resources, and an ephemeral volume goes with its pod."""
    claims = tuple([ref for ref in pod.claims if ref.alias != EXTENDED])
    volumes = tuple([ref._replace(name=f"{ref.name}#new") if ref.template else ref for ref in pod.volumes])
    unbound = replace(pod, node="", phase="Pending", claims=claims, volumes=volumes, status_resources=None)
    return replace(unbound, recorded=(), annotation=None, reports=())


def _claims(state: ClusterState, pod: Pod, freed: Collection[tuple[str, str]]) -> Iterable[Claim]:
    for claim in filter(None, map(state.claims.get, pod.claim_keys())):
        if claim.key in freed:
            yield replace(claim, results=None, reach=None, statuses=(), consumers=())
        else:
            yield replace(claim, consumers=tuple([c for c in claim.consumers if c.is_group or not pod.is_consumer(c)]))
