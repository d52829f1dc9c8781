"""One command's questions to a snapshot: a scenario, the holds that the extender would keep, and the verdicts."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from extender.analysis import refusals, shortage
from extender.analysis.claim_quotas import ClaimQuotas
from extender.analysis.shortage import Shortage
from extender.cache.cluster import Cluster
from extender.queue.intake import Intake
from extender.queue.pending import PendingWorkloads
from policy.accounting import footprint
from policy.model.claims import Claim, ClaimKey
from policy.model.fields import Malformed
from policy.model.pods import EXTENDED, ClaimRef, Pod, seconds
from policy.model.requests import ClaimSpec
from policy.placement import demand, in_tree_filters
from policy.placement.evaluator import Evaluator, never
from policy.placement.verdict import PodCost, Verdict
from policy.planning import domains, steps, workload
from policy.planning.fit import Fit
from policy.planning.plan import Placement, Plan
from policy.planning.solver import Limits, Solver
from policy.planning.workload import Member, Workload
from policy.state.node_info import NodeInfo
from policy.state.scenario import Scenario

RULED_OUT = "ruled out by the pod's selector, affinity or tolerations"


class ClaimUnavailable(Malformed):
    """A pod's claim or template is missing, or the claim is another pod's."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


class Inquiry:
    """It never changes the snapshot. Its verdicts are filter's, and also those by which Kubernetes refuses a pod."""

    def __init__(self, cluster: Cluster, live: bool = True, cordoned: Collection[str] = ()) -> None:
        """Files are judged as of their newest pod, so that an old dump does not make every terminating pod stuck."""
        self.cluster = cluster
        now = time.time() if live else seconds(max((pod.created for pod in cluster.pods.items.values()), default=""))
        self.pending = PendingWorkloads(cluster, lambda: 0, lambda: now)
        Intake(self.pending).resume(never)
        self.planner, self.scenario = self.pending.evaluators.planner(), Scenario(cluster.state)
        self._may_use: Member | None = None
        self._solver = Solver(self.planner, self.scenario, Limits(may_use=self._takes), cordoned)
        self._claim_quotas = ClaimQuotas(cluster)
        self._unmade: set[ClaimKey] = set()
        """Claims that are taken from a template, and that the API server has yet to admit."""

    def member(self, pod: Pod) -> Member:
        """An unbound pod with its claims. One that does not exist yet is taken from its template."""
        refs = [ref for ref in pod.claims if ref.alias != EXTENDED]
        return self._with_claims(pod, refs, [self._claim(pod, ref) for ref in refs])

    def made_again(self, pods: Sequence[Pod]) -> list[Member | ClaimUnavailable]:
        """Removes the bound ones, and returns each as it would be made again."""
        placed = self.cluster.ledger.pod_infos
        again = workload.made_again(self.scenario, [placed[pod.uid] for pod in pods if pod.uid in placed])
        by_uid, members = {member.pod.uid: member for member in again}, list[Member | ClaimUnavailable]()
        for pod in pods:
            try:
                members.append(self._anew(by_uid[pod.uid]) if pod.uid in by_uid else self.member(replace(pod, node="")))
            except ClaimUnavailable as error:
                members.append(error)
        return members

    def replica(self, member: Member, serial: int) -> Member:
        """It gets its own claims from the templates, and its own ephemeral volumes. All else is shared."""
        pod, by_name = member.pod, {claim.key[1]: claim for claim in member.claims}
        claims = [by_name[ref.name] for ref in pod.claims]
        for index, (ref, claim) in enumerate(zip(pod.claims, claims, strict=True)):
            if ref.template and not claim.group:
                claims[index] = self._unmade_claim((pod.namespace, f"{ref.name}#{serial}"), claim.spec)
        volumes = tuple(ref._replace(name=f"{ref.name}#{serial}") if ref.template else ref for ref in pod.volumes)
        copy = replace(pod, uid=f"{pod.uid}#{serial}", name=f"{pod.name}#{serial}", volumes=volumes)
        return self._with_claims(copy, pod.claims, claims)

    def fit(self, member: Member) -> Fit:
        return self._solver.fits.of(member)

    def node_infos(self, pod: Pod, names: Iterable[str]) -> list[NodeInfo]:
        return self.pending.evaluators.as_seen_by(pod, list(filter(None, map(self.scenario.room, names))))

    def evaluator(self, member: Member) -> Evaluator:
        claims, placed = list(map(self.scenario.claim, member.claims)), self.scenario.placed.values()
        return self.pending.evaluators.for_pod(member.pod, claims, exact=True, placed=placed)

    def verdicts(self, member: Member, node_infos: Sequence[NodeInfo]) -> list[Verdict]:
        """Ours, unless Kubernetes would refuse the pod on every node."""
        pod, verdicts = member.pod, self.evaluator(member).verdicts(node_infos)
        lines = self._claim_quotas.lines(pod.namespace)
        everywhere = refusals.of_claims(self.cluster, pod, list(map(self.scenario.claim, member.claims)))
        failure = None if everywhere else self._failure(member, zip(node_infos, verdicts, strict=True))
        allows = domains.required_of(Workload.of(pod, (), self.cluster.gangs.of(pod)), self.cluster.state)
        for index, verdict in enumerate(verdicts if everywhere or failure or lines or allows else ()):
            over = refusals.of_quota(lines, self._claim_quotas.cost(self._to_make(member, verdict.cost)))
            outside = allows and not allows(node_infos[index].node) and refusals.OUTSIDE_DOMAIN
            if refusal := over or everywhere or (None if verdict.reason else failure or outside):
                verdicts[index] = refusal.verdict(verdict.cost)
        return verdicts

    def allowed_nodes(self, member: Member, names: list[str]) -> tuple[list[NodeInfo], Counter[str]]:
        """Those that the scheduler's own filters let through, and the number of the others for each cause."""
        found, fit = self.node_infos(member.pod, names), self.fit(member)
        admit = member.pod.constraints.admit
        causes = [(e := fit.excluded_by(n)) and exclusion(e) if admit(n.node) else RULED_OUT for n in found]
        return [n for n, cause in zip(found, causes, strict=True) if not cause], Counter(filter(None, causes))

    def shortages(
        self, member: Member, node_infos: Sequence[NodeInfo], verdicts: list[Verdict]
    ) -> list[Shortage | None]:
        """For each node on which the search has found no devices."""
        estimator = self.evaluator(member).estimator
        return [
            shortage.find(self.cluster, node_info, estimator.supplies(node_info, never))
            if verdict.found_no_devices
            else None
            for node_info, verdict in zip(node_infos, verdicts, strict=True)
        ]

    def place_on_best(self, member: Member, names: Sequence[str]) -> str | None:
        """Places the pod on the node with the best score among those that take it now, and names that."""
        self._may_use = member
        if not isinstance(plan := steps.finish(self._solver.solve(Workload.of(*member), names)), Plan):
            return None
        (node_info,) = self.node_infos(member.pod, plan.nodes)
        self.place(member, node_info, self.verdicts(member, [node_info])[0])
        return node_info.node.name

    def place(self, member: Member, node_info: NodeInfo, verdict: Verdict) -> Placement:
        """Gives the pod the devices that the verdict foresaw."""
        self.charge(member, verdict.cost)
        placement = self.fit(member).placement(node_info, verdict)
        self.scenario.place(placement.pod_info, placement.claims)
        return placement

    def charge(self, member: Member, cost: PodCost) -> refusals.Refusal | None:
        """Counts the claims that would be made for the pod against Kubernetes' own quota, and says if they pass it."""
        specs, namespace = self._to_make(member, cost), member.pod.namespace
        over = refusals.of_quota(self._claim_quotas.lines(namespace), self._claim_quotas.cost(specs))
        self._claim_quotas.charge(namespace, specs)
        self._unmade.difference_update(claim.key for claim in member.claims)
        return over

    def with_holds(self, asking: Workload, nodes: Sequence[str]) -> tuple[Scenario, list[str]]:
        """A scenario to plan in: with the holds against the workload, and without the pods removed so far."""
        scenario, open_nodes = self.planner.scenario(asking, nodes)
        workload.made_again(scenario, list(self.scenario.removed.values()))
        return scenario, open_nodes

    def _takes(self, node_info: NodeInfo) -> bool:
        member = self._may_use
        return bool(member and not self.verdicts(member, self.node_infos(member.pod, [node_info.node.name]))[0].reason)

    def _failure(self, member: Member, judged: Iterable[tuple[NodeInfo, Verdict]]) -> refusals.Refusal | None:
        """The allocator runs only on a node that has passed every other filter, by the pod's requests alone."""
        asked = footprint.requested(member.pod.resources)
        for node_info, verdict in (pair for pair in judged if pair[1].ends_attempt):
            node = node_info.node
            fits = all(
                asked.get(name, amount) <= node.allocatable.get(name, 0) - node_info.requested.get(name, 0)
                for name, amount in verdict.cost.needs
            )
            if fits and member.pod.constraints.admit(node) and not self.fit(member).excluded_by(node_info):
                return refusals.of_failure(node.name, verdict.detail)
        return None

    def _to_make(self, member: Member, cost: PodCost) -> list[ClaimSpec]:
        """The claims that would be made for the pod. The scheduler makes one for extended resources."""
        specs = [claim.spec for claim in member.claims if claim.key in self._unmade]
        if len(cost.claim_sizes) > len(member.claims):
            specs.append(ClaimSpec(tuple((r,) for r in demand.demand_of(member.pod, (), self.cluster.extended).backed)))
        return specs

    def _anew(self, member: Member) -> Member:
        """A claim from a template is made again from it. If files leave that out, the old claim stands in."""
        pod, templates, freed = member.pod, self.cluster.templates, {claim.key[1]: claim for claim in member.claims}
        claims = []
        for ref in pod.claims:
            old, known = freed.get(ref.name), templates.version > 0 or (pod.namespace, ref.template) in templates.items
            if old and ref.template and known and not old.group and pod.may_use(ref, old):
                self._claim_quotas.charge(pod.namespace, [old.spec], -1)
                claims.append(self._from_template(pod, ref))
            else:
                claims.append(old if old and pod.may_use(ref, old) else self._claim(pod, ref))
        return self._with_claims(pod, pod.claims, claims)

    def _with_claims(self, pod: Pod, refs: Iterable[ClaimRef], claims: Sequence[Claim]) -> Member:
        named = tuple(ref._replace(name=claim.key[1]) for ref, claim in zip(refs, claims, strict=True))
        return Member(replace(pod, claims=named), list({claim.key: claim for claim in claims}.values()))

    def _claim(self, pod: Pod, ref: ClaimRef) -> Claim:
        if not (claim := self.cluster.claims.items.get((pod.namespace, ref.name))):
            return self._from_template(pod, ref)
        if not pod.may_use(ref, claim):
            message = f"ResourceClaim {pod.namespace}/{ref.name} was made for another pod"
            raise ClaimUnavailable(message, "a claim was made for another pod")
        return claim

    def _from_template(self, pod: Pod, ref: ClaimRef) -> Claim:
        if template := self.cluster.templates.items.get((pod.namespace, ref.template)):
            name = ref.name or f"{pod.name.rpartition('/')[2]}-{ref.alias}"
            return self._unmade_claim((pod.namespace, name), template.spec)
        kind, name = ("ResourceClaimTemplate", ref.template) if ref.template else ("ResourceClaim", ref.name)
        subject = f"the {kind} {pod.namespace}/{name}"
        raise ClaimUnavailable(f"pod {pod} needs {subject}, which is missing", f"{subject} is missing")

    def _unmade_claim(self, key: ClaimKey, spec: ClaimSpec) -> Claim:
        self._unmade.add(key)
        return Claim(key, spec)


def exclusion(name: str) -> str:
    """One of the scheduler's own filters, in words."""
    return f"{name}: {in_tree_filters.MEANINGS[name]}"


def cause_of(verdict: Verdict) -> str:
    """Without amounts, so that like verdicts can be counted together."""
    return verdict.summary.removesuffix(", counting claims")


def only(members: Sequence[Member | ClaimUnavailable]) -> list[Member]:
    """Raises the first error."""
    for member in members:
        if isinstance(member, ClaimUnavailable):
            raise member
    return [member for member in members if isinstance(member, Member)]
