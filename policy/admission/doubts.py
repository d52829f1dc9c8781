"""Why a pod's resources are left as they came."""

from enum import StrEnum


class Cause(StrEnum):
    """The label of the metric that counts such pods."""

    MISSING = "Missing"
    """A claim, template or class does not exist."""
    UNCERTAIN = "Uncertain"
    INEXACT = "Inexact"
    GUARANTEED = "Guaranteed"
    POD_LEVEL = "PodLevel"
    AUTOSCALED = "Autoscaled"
    """An HPA or a VPA would misread our figure."""
    QUOTA = "Quota"
    """Our figure would get the pod past a ResourceQuota that refuses it."""
    UNSUPPORTED = "Unsupported"
    STALE = "Stale"
    TIMEOUT = "Timeout"
    FAULT = "Fault"


class Doubt(Exception):
    """The pod's claims cannot safely be mirrored. The message becomes an admission warning."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
