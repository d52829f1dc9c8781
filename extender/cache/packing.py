"""Keeps the Packer up to date: which pods have lately got devices, and which are in flight no more."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from extender.cache.ledger import Ledger
from extender.cache.store import Store
from policy.config.settings import Policy
from policy.model.claims import Claim, ClaimKey
from policy.model.pods import EXTENDED, Pod
from policy.placement import scoring
from policy.placement.packing import WINDOW, Packer
from policy.placement.verdict import Verdict
from policy.state.node_info import NodeInfo

IN_FLIGHT_SECONDS = 60
"""An attempt can fail without any event, so a pod that is not bound by then no longer counts where we sent it."""
MAX_IN_FLIGHT = 1000
_MAX_SEEDS = 8 * WINDOW


class Packing:
    """Events only note a pod's UID. It is looked at with the next score, by when its claims have been seen too."""

    def __init__(
        self, policy: Callable[[], Policy], ledger: Ledger, pods: Store[str, Pod], claims: Store[ClaimKey, Claim]
    ) -> None:
        self.clock = time.monotonic
        self._policy, self._ledger, self._claims = policy, ledger, claims.items
        self._packer: Packer | None = None
        self._newly_bound: deque[str] = deque(maxlen=WINDOW)
        self._scored_at: dict[str, float] = {}
        """The pods in flight, oldest first."""
        pods.changed.add(self._pod_changed)

    def packer(self) -> Packer | None:
        """None unless the policy packs. A new one learns from a sample of the bound pods, as UIDs are random."""
        if not (drivers := self._policy().packed_drivers):
            self._packer = None
        elif not self._packer or self._packer.drivers != drivers:
            self._packer = Packer(drivers, lambda name: self._ledger.node_infos.get(name))
            bound = sorted([uid for uid, pod_info in self._ledger.pod_infos.items() if pod_info.pod.claims])
            self._learn(self._packer, bound[:_MAX_SEEDS])
        elif self._newly_bound:
            self._learn(self._packer, self._newly_bound)
        self._newly_bound.clear()
        return self._packer

    def prioritize(self, pod: Pod, node_infos: Sequence[NodeInfo], verdicts: Sequence[Verdict]) -> list[int]:
        """The scores by which the scheduler will place this pod."""
        usual = partial(scoring.scores, scoring=self._policy().scoring)
        if not (packer := self.packer()):
            return usual(node_infos, verdicts)
        now = self.clock()
        self._scored_at.pop(pod.uid, None)
        self._scored_at[pod.uid] = now
        while len(self._scored_at) > MAX_IN_FLIGHT or now - next(iter(self._scored_at.values())) > IN_FLIGHT_SECONDS:
            self._forget(next(iter(self._scored_at)))
        return packer.scores(pod, self._selectors(pod), node_infos, verdicts, usual)

    def _learn(self, packer: Packer, uids: Iterable[str]) -> None:
        pod_infos, node_infos, learned = self._ledger.pod_infos, self._ledger.node_infos, 0
        for pod_info in filter(None, map(pod_infos.get, uids)):
            if learned < WINDOW and (node_info := node_infos.get(pod_info.node)):
                claims = filter(None, map(self._claims.get, pod_info.pod.claim_keys()))
                results = pod_info.results or [result for claim in claims for result in claim.results or ()]
                learned += packer.learn(node_info, pod_info.total, results, self._selectors(pod_info.pod))

    def _selectors(self, pod: Pod) -> int:
        """The claim for extended resources is left out, as a pod has it only once it is placed."""
        claims = (self._claims.get((pod.namespace, ref.name)) for ref in pod.claims if ref.alias != EXTENDED)
        requests = (request for claim in claims if claim for options in claim.spec.requests for request in options)
        selectors = frozenset([(request.device_class, request.selectors) for request in requests])
        return hash((selectors, pod.constraints.labels, pod.constraints.affinity, pod.constraints.tolerations))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if not self._packer:
            return
        if new and new.node and new.claims and not (old and old.node):
            self._newly_bound.append(new.uid)
        if new and (new.node or (old and _failure(old) != _failure(new))):
            self._forget(new.uid)
        elif old and not new:
            self._forget(old.uid)

    def _forget(self, uid: str) -> None:
        if self._scored_at.pop(uid, None) is not None and self._packer:
            self._packer.forget(uid)


def _failure(pod: Pod) -> str | None:
    return pod.pending.failure if pod.pending else None
