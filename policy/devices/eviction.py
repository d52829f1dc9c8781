"""Who must leave a broken device, and why the others stay."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from policy.devices import health, quarantine
from policy.devices.history import WINDOW_SECONDS
from policy.devices.pools import DeviceInfo
from policy.model import matching
from policy.model.claims import Claim, DeviceResult
from policy.model.histories import History
from policy.model.pods import Pod
from policy.model.quarantines import Record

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
    Stay.SHARED: "another holder of its claim has to stay, so the claim would keep the device",
    Stay.CONTROLLER_LIMIT: "its controller's pods were evicted twice in an hour, so the fault may be their own",
    Stay.BREAKER: "too many of this driver's nodes report faults, so its health monitor may be what is broken",
    Stay.BUDGET: "a PodDisruptionBudget does not yet allow all the holders of its claim to go",
}


class Suspect(NamedTuple):
    """One device of a claim that is broken or out of service, with all that we know of it."""

    result: DeviceResult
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


def decide(
    claim: Claim,
    suspects: Sequence[Suspect],
    holders: Sequence[Pod],
    namespaces: Mapping[str, Mapping[str, str]],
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
    counts = not (begun or (suspect.record and suspect.record.evict))
    causes = [_own_cause(pod, namespaces.get(pod.namespace, {}), limits if counts else None) for pod in running]
    if any(causes):
        return Decision(suspect, stay=tuple((pod, c or Stay.SHARED) for pod, c in zip(running, causes, strict=True)))
    if counts and limits.is_open(suspect.result.device.pool.driver, running[0].node):
        return _all_stay(suspect, running, Stay.BREAKER)
    return Decision(suspect, tuple(running), counts=counts)


def _is_due(suspect: Suspect, rules: EvictionRules, now: float) -> bool:
    """Something has to keep the allocator off the device first, or the replacement would get it too."""
    result, device_info, record, history = suspect
    if record and record.evict:
        return True
    withheld = record or matching.untolerated(device_info.taints, result.tolerations)
    faulty = withheld and ((record and record.source == health.FAULT) or quarantine.standing_report(device_info))
    broken = faulty or matching.untolerated(device_info.device.taints, result.tolerations)
    return bool(broken and history and history.reported and now - history.reported >= rules.after)


def _taint_that_evicts_nobody(suspect: Suspect) -> Stay | None:
    result, device_info, record, _ = suspect
    if record or not any(taint.blocks for taint in device_info.taints):
        return None
    if not matching.untolerated(device_info.taints, result.tolerations):
        return Stay.TOLERATED
    will_be_due = matching.untolerated(device_info.device.taints, result.tolerations)
    return None if will_be_due or quarantine.standing_report(device_info) else Stay.TAINT_RULE


def _own_cause(pod: Pod, namespace_labels: Mapping[str, str], limits: Limits | None) -> Stay | None:
    own = pod.attributes
    if own.daemon or own.mirror:
        return Stay.DAEMON
    if not own.controller:
        return Stay.NO_CONTROLLER
    if any(labels.get(OPT_OUT, "").lower() == "false" for labels in (own.labels, namespace_labels)):
        return Stay.OPTED_OUT
    return Stay.CONTROLLER_LIMIT if limits and limits.evictions.get(own.controller, 0) >= MAX_PER_CONTROLLER else None


def _all_stay(suspect: Suspect, pods: Iterable[Pod], cause: Stay) -> Decision:
    return Decision(suspect, stay=tuple((pod, cause) for pod in pods))
