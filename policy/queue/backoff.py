"""Pauses: ours after a failure, and those that the scheduler must be given so that waiting pods rest."""

FEATURE_GATES = "SchedulerPopFromBackoffQ=false"
"""By default an idle scheduler skips backoff. Its own status write then makes it retry a pod without pause."""
MAX_SECONDS = 5
"""Its `podMaxBackoffSeconds`. A pod is then retried at most every 6 s, and freed room waits no longer than that."""


def seconds(failures: int, first: float, longest: float) -> float:
    """The pause after so many failures in a row. Each one after the first doubles it."""
    return min(first * 2.0 ** min(failures - 1, 30), longest)
