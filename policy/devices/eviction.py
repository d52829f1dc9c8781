"""Who must leave a broken device, and why the others stay."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from policy.devices import health, quarantine
from policy.devices.history import WINDOW_SECONDS
from policy.devices.pools import DeviceInfo
from policy.model import matching
from policy.model.claims import Claim, ClaimKey, DeviceResult
from policy.model.histories import History
from policy.model.jobs import Job
from policy.model.pods import Pod, seconds
from policy.model.quarantines import Record
from policy.model.slices import DeviceId

OPT_OUT = "dra-extender/evict"
"""The label that, set to "false" on a pod or its namespace, keeps the pod where it is."""
MAX_PER_CONTROLLER = 2
_FINISH_SECONDS = 600
"""For so long after a claim's first holder was evicted, the rest follow it whatever the limits say."""


class EvictionRules(NamedTuple):
    """The policy's `health.eviction`."""

    enabled: bool = False
    after: float = 60
    max_nodes: str = "20%"

    def most_of(self, nodes: int) -> int:
        """A percentage is rounded up."""
        figure = int(self.max_nodes.removesuffix("%"))
        return -(-figure * nodes // 100) if self.max_nodes.endswith("%") else figure


class Stay(StrEnum):
    """Why a pod stays on a broken device. It is the label of the gauge that counts such pods."""

    TAINT_RULE = "TaintRule"
    TOLERATED = "Tolerated"
    ADMIN_ACCESS = "AdminAccess"
    POD_GROUP = "PodGroup"
    DAEMON = "DaemonSetOrStatic"
    NO_CONTROLLER = "NoController"
    OPTED_OUT = "OptedOut"
    FAILS_JOB = "WouldFailJob"
    UNKNOWN_JOB = "UnknownJob"
    UNKNOWN_NAMESPACE = "UnknownNamespace"
    SHARED = "SharedClaim"
    CONTROLLER_LIMIT = "ControllerLimit"
    BREAKER = "Breaker"
    BUDGET = "Budget"

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Stay.TAINT_RULE: "only somebody's DeviceTaintRule says so, and its author chose the effect",
    Stay.TOLERATED: "its claim tolerates the taint",
    Stay.ADMIN_ACCESS: "it has admin access",
    Stay.POD_GROUP: "its PodGroup keeps the claim, and so the device",
    Stay.DAEMON: "it is a DaemonSet's or a static pod, which would come back to the same node",
    Stay.NO_CONTROLLER: "it has no controller to make it again",
    Stay.OPTED_OUT: f'it or its namespace has the label {OPT_OUT}: "false"',
    Stay.FAILS_JOB: (
        "its eviction would fail its Job. A Job survives evictions if it is made with restartPolicy: Never and, as "
        "its first rule, podFailurePolicy: {rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]}"
    ),
    Stay.UNKNOWN_JOB: (
        "dra-extender cannot see its Job, which an eviction might fail. It must list and watch Jobs from its start"
    ),
    Stay.UNKNOWN_NAMESPACE: (
        "dra-extender cannot see its namespace, which may opt out. It must list and watch Namespaces from its start"
    ),
    Stay.SHARED: "another holder of its claim has to stay, so the claim would keep the device",
    Stay.CONTROLLER_LIMIT: "its controller's pods were evicted twice in an hour, so the fault may be their own",
    Stay.BREAKER: "too many of this driver's nodes report faults, so its health monitor may be what is broken",
    Stay.BUDGET: "a PodDisruptionBudget does not yet allow all the holders of its claim to go",
}


class Suspect(NamedTuple):
    """A device that may be broken or out of service under a claim, with all that we know of it."""

    result: DeviceResult
    device: DeviceId
    """The one that the result names, or one that overlaps it on its card."""
    device_info: DeviceInfo
    record: Record | None
    """Its active quarantine."""
    history: History | None


class Limits(NamedTuple):
    """What has happened in the last hour."""

    nodes: Mapping[str, Collection[str]]
    """By driver, those that count towards its breaker."""
    evictions: Mapping[str, int]
    """By controller."""
    most: Mapping[str, int]
    """By driver, how many nodes may count."""

    @classmethod
    def of(cls, histories: Iterable[History], sizes: Mapping[str, int], rules: EvictionRules, now: float) -> "Limits":
        """`sizes` gives each driver's number of nodes."""
        nodes: dict[str, set[str]] = {}
        evictions: Counter[str] = Counter()
        for history in histories:
            recent = [eviction for eviction in history.evictions if now - eviction.at < WINDOW_SECONDS]
            counted = nodes.setdefault(history.device.pool.driver, set())
            counted.update(eviction.node for eviction in recent)
            counted.update([history.node] if history.first_held and now - history.first_held < WINDOW_SECONDS else [])
            evictions.update(controller for eviction in recent for controller in eviction.controllers)
        return cls(nodes, evictions, {driver: rules.most_of(sizes.get(driver) or 1) for driver in nodes})

    def is_open(self, driver: str, *nodes: str) -> bool:
        """True if more nodes would count than may, with these added."""
        return len({*self.nodes.get(driver, ()), *nodes}) > self.most.get(driver, 0)


class Decision(NamedTuple):
    """What becomes of the holders of one claim. They go together or not at all."""

    suspect: Suspect
    evict: tuple[Pod, ...] = ()
    stay: tuple[tuple[Pod, Stay], ...] = ()
    counts: bool = False
    """The eviction counts towards the limits."""


def why_unmovable(
    pod: Pod, namespace_labels: Mapping[str, str] | None, jobs: Mapping[ClaimKey, Job], others: Iterable[Pod] = ()
) -> Stay | None:
    """Why this pod may not be evicted in order to run elsewhere, or None if it may. Budgets are left to the caller.

    `namespace_labels` is None if the namespace is not known. `others` are evicted with it, and may include it:
    each one of the same Job uses up a retry too.
    """
    own = pod.attributes
    if own.daemon or own.mirror:
        return Stay.DAEMON
    if not own.controller:
        return Stay.NO_CONTROLLER
    if any(labels.get(OPT_OUT, "").lower() == "false" for labels in (own.labels, namespace_labels or {})):
        return Stay.OPTED_OUT
    if own.job:
        if not (job := jobs.get((pod.namespace, own.job))):
            return Stay.UNKNOWN_JOB
        siblings = sum(other.uid != pod.uid and other.attributes.controller == own.controller for other in others)
        if not job.survives(own.index_failures, siblings):
            return Stay.FAILS_JOB
    return Stay.UNKNOWN_NAMESPACE if namespace_labels is None else None


def decide(
    claim: Claim,
    suspects: Sequence[Suspect],
    holders: Sequence[Pod],
    namespaces: Mapping[str, Mapping[str, str]],
    jobs: Mapping[ClaimKey, Job],
    limits: Limits,
    rules: EvictionRules,
    now: float,
) -> Decision | None:
    """None while nothing is to be done or said. Budgets are left to the caller, who has to read them afresh."""
    running = [pod for pod in holders if not pod.terminating]
    due = [suspect for suspect in suspects if _is_due(suspect, rules, now)]
    if not (rules.enabled and running):
        return None
    if not due:
        spared = [(suspect, cause) for suspect in suspects if (cause := _taint_that_evicts_nobody(suspect))]
        return _all_stay(spared[0][0], running, spared[0][1]) if spared else None
    suspect = min(due, key=lambda s: (s.result.admin, not (s.record and s.record.evict)))
    if suspect.result.admin:
        return _all_stay(suspect, running, Stay.ADMIN_ACCESS)
    if any(not consumer.is_pod for consumer in claim.consumers):
        return _all_stay(suspect, running, Stay.POD_GROUP)
    begun = len(running) < len(holders) and any(
        now - eviction.at < _FINISH_SECONDS for eviction in (suspect.history.evictions if suspect.history else ())
    )
    limited = not (begun or (suspect.record and suspect.record.evict))
    counted = [pod for pod in running if limited and not _is_counted_already(pod, suspect.history)]
    spent = {pod.uid for pod in counted if limits.evictions.get(pod.attributes.controller, 0) >= MAX_PER_CONTROLLER}
    causes = [
        why_unmovable(pod, namespaces.get(pod.namespace), jobs, running)
        or (Stay.CONTROLLER_LIMIT if pod.uid in spent else None)
        for pod in running
    ]
    if any(causes):
        return Decision(suspect, stay=tuple((pod, c or Stay.SHARED) for pod, c in zip(running, causes, strict=True)))
    if limited and limits.is_open(suspect.device.pool.driver, running[0].node):
        return _all_stay(suspect, running, Stay.BREAKER)
    return Decision(suspect, tuple(running), counts=bool(counted))


def _is_counted_already(pod: Pod, history: History | None) -> bool:
    """One fault counts once against a controller, however many of its pods were on the device or its partitions.

    A pod that was made after the fault began is a replacement that got the same device back, and counts again.
    """
    if not history or seconds(pod.created) >= history.since:
        return False
    return any(e.at >= history.since and pod.attributes.controller in e.controllers for e in history.evictions)


def _is_due(suspect: Suspect, rules: EvictionRules, now: float) -> bool:
    """Something has to keep the allocator off the device first, or the replacement would get it too."""
    result, _, device_info, record, history = suspect
    if record and record.evict:
        return True
    withheld = record or matching.untolerated(device_info.taints, result.tolerations)
    faulty = withheld and ((record and record.source == health.FAULT) or quarantine.standing_report(device_info))
    broken = faulty or matching.untolerated(device_info.device.taints, result.tolerations)
    return bool(broken and history and history.reported and now - history.reported >= rules.after)


def _taint_that_evicts_nobody(suspect: Suspect) -> Stay | None:
    result, device, device_info, record, _ = suspect
    if record or device != result.device or not any(taint.blocks for taint in device_info.taints):
        return None
    if not matching.untolerated(device_info.taints, result.tolerations):
        return Stay.TOLERATED
    will_be_due = matching.untolerated(device_info.device.taints, result.tolerations)
    return None if will_be_due or quarantine.standing_report(device_info) else Stay.TAINT_RULE


def _all_stay(suspect: Suspect, pods: Iterable[Pod], cause: Stay) -> Decision:
    return Decision(suspect, stay=tuple((pod, cause) for pod in pods))
