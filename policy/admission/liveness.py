"""Whether our scheduler lives, as far as the renewals of a Lease show."""

import math
from typing import NamedTuple

LAPSE_SECONDS = 30
"""Longer than a failover, in which the scheduler's own Lease takes 15 s to pass on."""


class Renewal(NamedTuple):
    """The last renewal that we know of."""

    written: float | None = None
    """The Lease's renewTime, by its holder's clock. None if there is no Lease."""
    at: float = -math.inf
    """The same moment by our own monotonic clock."""

    def is_live(self, now: float) -> bool:
        return now - self.at < LAPSE_SECONDS


def after_read(last: Renewal, written: float | None, now: float, wall_time: float) -> Renewal:
    """A renewal that we see happen counts from now, so the two clocks need agree only for the first read."""
    if written is None:
        return Renewal()
    if written == last.written:
        return last
    seen_to_happen = last.written is not None and written > last.written
    return Renewal(written, now if seen_to_happen else now - max(wall_time - written, 0))
