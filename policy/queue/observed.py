"""What the scheduler shows us of a waiting pod: in its status, and in its filter calls."""

from collections.abc import Sequence
from sys import intern
from typing import NamedTuple

from policy.model.pending import PlanRecord

LEAST_SAMPLE = 100
"""The scheduler stops looking only once it has this many nodes, so a shorter list is complete."""
MAX_REMEMBERED = 500


class ObservedPod(NamedTuple):
    """The parts of a pod that the scheduler and we both write, as of one resourceVersion."""

    version: int = 0
    nominated: str = ""
    record: PlanRecord | None = None
    failure: str | None = None
    """The scheduler's message about its last failed attempt. Until there is one, it would overwrite a nomination."""
    needs: object = None
    """Changes when the pod's constraints, size or claims do. None until the watch has shown the pod."""
    reserved: bool = False
    """One of its claims is reserved for it, as it is from PreBind until the attempt ends."""

    def shows_failure_since(self, before: "ObservedPod") -> bool:
        """A failed attempt writes its message, clears the nomination and takes the reservation back."""
        withdrawn = (before.nominated and not self.nominated) or (before.reserved and not self.reserved)
        return bool(withdrawn) or self.failure not in (None, before.failure)


class FeasibleNodes(NamedTuple):
    """The nodes that passed the scheduler's own filters when it last called filter for the pod."""

    nodes: frozenset[str] = frozenset()
    complete: bool = False
    """True if that is all of them, and not a sample (percentageOfNodesToScore)."""
    alone: str = ""
    """Set if the last call listed only the nominated node. The scheduler tries that first, and then its sample."""

    def after(self, nodes: Sequence[str], nominated: str) -> "FeasibleNodes":
        if list(nodes[:2]) == [nominated]:
            return FeasibleNodes(self.nodes | {nominated}, self.complete, nominated)
        tried_first = [nominated] if nominated and nominated == self.alone else []
        return FeasibleNodes(frozenset(map(intern, (*tried_first, *nodes[:MAX_REMEMBERED]))), len(nodes) < LEAST_SAMPLE)
