"""What happened: counters and latencies."""

from collections.abc import Callable, Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from policy.admission.doubts import Cause
from policy.devices import forecast
from policy.placement.verdict import Reason

PREFIX = "dra_extender"
VERBS = ("filter", "prioritize", "bind", "preempt")
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class ProcessMetrics:
    """What each of our processes exposes.

    Series with a known set of labels start at zero, so that their first increase shows in a rate.
    """

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        self.policy_valid = self._gauge("policy_valid", "0 while the policy file is bad and the last good one applies.")

    def _gauge(self, name: str, meaning: str) -> Gauge:
        """It starts at 1."""
        gauge = Gauge(name, meaning, (), PREFIX, registry=self.registry)
        gauge.set(1)
        return gauge

    def _counter(self, name: str, meaning: str, **label: Sequence[str]) -> Counter:
        counter = Counter(name, meaning, list(label), PREFIX, registry=self.registry)
        for values in label.values():
            for value in values:
                counter.labels(value)
        return counter


class Metrics(ProcessMetrics):
    """The counters and histograms of `serve`."""

    def __init__(self) -> None:
        super().__init__()
        self.duration = Histogram(
            "verb_duration_seconds",
            "Time to answer a verb.",
            ["verb"],
            PREFIX,
            registry=self.registry,
            buckets=_SECONDS,
        )
        for verb in VERBS:
            self.duration.labels(verb)
        self.errors = self._counter("verb_errors", "Verbs that got no verdict.", verb=VERBS)
        self.rejections = self._counter("rejections", "Nodes that filter rejected.", reason=list(Reason))
        self.binds = self._counter("binds", "Binds by result.", result=("bound", "refused", "failed"))
        self.refusals = self._counter("bind_refusals", "Binds refused.", reason=list(Reason))
        self.would_refuse = self._counter(
            "would_refuse",
            "Binds that --observe let through, and enforcement would refuse.",
            reason=list(Reason),
        )
        self.misses = self._counter("forecast_misses", "Binds whose devices cost other than filter foresaw.")
        self.uncertain = self._counter(
            "forecast_uncertain",
            "Nodes on which filter could not tell the allocator's pick.",
            cause=(forecast.SELECTOR, forecast.ORDER, forecast.SEARCH_LIMIT, forecast.GATE, forecast.UNKNOWN_FIELD),
        )
        self.wakeups = self._counter("wakeups", "Nominations made to wake a waiting pod.")
        self.failed_wakeups = self._counter("wakeup_failures", "Nominations that did not place their pod.")
        self.evictions = self._counter("evictions", "Pods that we evicted.")
        self.device_evictions = self._counter("device_evictions", "Pods that we evicted from a device.")
        self.wasted_evictions = self._counter(
            "wasted_evictions", "Victims whose room their preemptor did not get.", reason=("RoomLost", "FoundOtherRoom")
        )
        self.moves = self._counter("moves", "Pods that consolidation evicted.")
        self.failed_barriers = self._counter("gang_barriers_failed", "Times that a gang's binds were all refused.")
        self.planning = Histogram(
            "planning_seconds", "Time of a search for room or victims.", namespace=PREFIX, registry=self.registry
        )
        self.gang_wait = Histogram(
            "gang_wait_seconds",
            "Time from a gang being queued until it is bound.",
            (),
            PREFIX,
            registry=self.registry,
            buckets=(1, 5, 15, 60, 300, 900, 3600, 14400, 86400),
        )
        self.pauses = self._counter("preemption_pauses", "Times that a pod stopped preempting, having lost its room.")
        self.pods_bound = self._counter(
            "pods_bound", "Pods seen to become bound, by their schedulerName.", scheduler=()
        )
        self.foreign = self._counter("foreign_binds", "Binds by another scheduler that could not see all claims.")
        self.skipped = self._counter("skipped_objects", "Objects that could not be read.", kind=())


class WebhookMetrics(ProcessMetrics):
    """The counters of `webhook`."""

    def __init__(self, is_ready: Callable[[], bool]) -> None:
        super().__init__()
        self.duration = Histogram(
            "webhook_duration_seconds",
            "Time to answer an admission.",
            (),
            PREFIX,
            registry=self.registry,
            buckets=_SECONDS,
        )
        results = ("mirrored", "observed", "unchanged", "left")
        self.admissions = self._counter("webhook_admissions", "Pods by what became of their resources.", result=results)
        self.left = self._counter("webhook_unmirrored", "Pods whose claims were left unmirrored.", cause=list(Cause))
        self.routed = self._counter("webhook_routed", "Pods sent to our scheduler.")
        self.diverted = self._counter("webhook_diverted", "Pods left to the default scheduler, as ours was down.")
        self._gauge("webhook_ready", "1 while the cache is complete and fresh.").set_function(is_ready)
        self.scheduler_live = self._gauge("webhook_scheduler_live", "0 while --scheduler-lease has lapsed.")
        self.certificate_kept = self._gauge(
            "webhook_certificate_kept", "0 while the webhook cannot keep its own certificate current."
        )
