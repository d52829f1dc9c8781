"""Jobs, as far as they say what an eviction costs, and how many pods a gang can expect.

This follows kubernetes/pkg/controller/job.
"""

import math
import re
from typing import NamedTuple

from policy.model import fields
from policy.model.fields import Json

_DEFAULT_BACKOFF_LIMIT = 6
_INDEX_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")
_EXIT_CODES = {137, 143}
"""Those of a container that SIGKILL or SIGTERM has ended."""
_CONDITIONS = {
    ("DisruptionTarget", "True"),
    ("PodScheduled", "True"),
    ("Initialized", "True"),
    ("Ready", "False"),
    ("ContainersReady", "False"),
}
"""Those of a running pod that has been evicted."""


class Job(NamedTuple):
    """A Job. Its controller counts an evicted pod as a failure, unless the `podFailurePolicy` says otherwise."""

    retries: float
    """How many more of its pods can be evicted before it fails. Infinite if it ignores disruptions."""
    key: tuple[str, str] = ("", "")
    uid: str = ""
    parallelism: int = 1
    """How many pods it runs at once."""
    done: int = 0
    """How many of its pods have succeeded, or have failed and will not be made again."""
    retries_per_index: float = math.inf
    """How often each index may fail in all. A Job with a failed index ends as failed, once the others have run."""

    def survives(self, index_failures: int, others: int = 0) -> bool:
        """True if a pod whose index has failed so often can be evicted, beside so many others of the Job's pods."""
        return others < self.retries and index_failures < self.retries_per_index


def parse_job(raw: Json) -> Job:
    metadata, spec, status = (fields.section(raw, key) for key in ("metadata", "spec", "status"))
    parallelism = fields.integer(spec, "parallelism", 1)
    failed = _INDEX_RANGE.findall(fields.text(status, "failedIndexes"))
    retries, retries_per_index = _retries(spec, status)
    return Job(
        retries,
        (fields.namespace(metadata), fields.text(metadata, "name")),
        fields.text(metadata, "uid"),
        min(parallelism, fields.integer(spec, "completions", parallelism)),
        fields.integer(status, "succeeded") + sum(int(last or first) - int(first) + 1 for first, last in failed),
        retries_per_index,
    )


def _retries(spec: Json, status: Json) -> tuple[float, float]:
    """A Job's `retries` and `retries_per_index`."""
    action = _action_on_eviction(spec)
    if action != "Count":
        return math.inf if action == "Ignore" else 0, math.inf
    per_index = _limit(spec, "backoffLimitPerIndex", math.inf)
    limit = _limit(spec, "backoffLimit", _DEFAULT_BACKOFF_LIMIT if per_index == math.inf else math.inf)
    return max(limit - _failures(spec, status), 0) if per_index else 0, per_index


def _limit(spec: Json, key: str, default: float) -> float:
    return default if spec.get(key) is None else fields.integer(spec, key)


def _action_on_eviction(spec: Json) -> str:
    """The first rule that matches decides. We cannot know the exit code, so a rule on that can only make it worse."""
    counted = False
    for rule in fields.sections(fields.section(spec, "podFailurePolicy"), "rules"):
        action, patterns = fields.text(rule, "action"), fields.sections(rule, "onPodConditions")
        wanted = {(fields.text(p, "type"), fields.text(p, "status").capitalize() or "True") for p in patterns}
        if wanted & _CONDITIONS:
            return "Count" if counted and action == "Ignore" else action
        if action != "Ignore" and _may_match(fields.section(rule, "onExitCodes")):
            if action != "Count":
                return action
            counted = True
    return "Count"


def _may_match(on_exit_codes: Json) -> bool:
    values = {fields.integer({"values": value}, "values") for value in fields.sequence(on_exit_codes, "values")}
    return bool(_EXIT_CODES - values if on_exit_codes.get("operator") == "NotIn" else _EXIT_CODES & values)


def _failures(spec: Json, status: Json) -> int:
    """A Job that replaces only failed pods counts a terminating one when it has ended. Any other has counted it."""
    uncounted = fields.sequence(fields.section(status, "uncountedTerminatedPods"), "failed")
    waits = spec.get("podFailurePolicy") is not None or spec.get("podReplacementPolicy") == "Failed"
    return fields.integer(status, "failed") + len(uncounted) + (fields.integer(status, "terminating") if waits else 0)
