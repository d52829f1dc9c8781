"""Jobs, as far as they say what an eviction costs."""

import math
from typing import NamedTuple

from policy.model import fields
from policy.model.fields import Json

_DEFAULT_BACKOFF_LIMIT = 6


class Job(NamedTuple):
    """A Job. It follows kubernetes/pkg/controller/job, which counts an evicted pod as a failure."""

    retries: float
    """How many more of its pods can be evicted before it fails. Infinite if it ignores disruptions."""


def parse_job(raw: Json) -> Job:
    spec, status = fields.section(raw, "spec"), fields.section(raw, "status")
    for rule in fields.sections(fields.section(spec, "podFailurePolicy"), "rules"):
        if any(pattern.get("type") == "DisruptionTarget" for pattern in fields.sections(rule, "onPodConditions")):
            if rule.get("action") != "Count":
                return Job(math.inf if rule.get("action") == "Ignore" else 0)
            break
    if spec.get("backoffLimitPerIndex") is not None:
        return Job(fields.integer(spec, "backoffLimitPerIndex"))
    return Job(max(fields.integer(spec, "backoffLimit", _DEFAULT_BACKOFF_LIMIT) - fields.integer(status, "failed"), 0))
