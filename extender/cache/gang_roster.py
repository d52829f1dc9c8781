"""The pods of one gang, and running totals from which the gang is made without a pass over them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from extender.cache.store import link
from policy.model import gang_declarations as declarations
from policy.model.gang_declarations import PodSet
from policy.model.gang_terms import Terms
from policy.model.gangs import Gang, GangKey
from policy.model.pods import Pod
from policy.model.text import printable

_AGREED = {
    "annotated_size": f"the annotation {declarations.SIZE}",
    "size": "its size",
    "required_topology": "its required topology",
    "preferred_topology": "its preferred topology",
    "scheduler": "their scheduler",
}
_COUNTED = ("annotated_size", "size", "limit", "ordered", "required_topology", "preferred_topology", "problem")


class Entry(NamedTuple):
    """A pod that is live or has succeeded, and its terms."""

    pod: Pod
    terms: Terms
    whole_job: bool = False
    """Its Job alone runs enough pods to make the gang."""


class Roster:
    """Where members differ, those that wait decide, so that a change of template can replace the bound ones."""

    def __init__(self, key: GangKey, terms: Terms) -> None:
        self.key, self.terms = key, terms
        """The latest member's, for what all of them share."""
        self.entries = 0
        self.live: Counter[str] = Counter()
        """The members of each controller."""
        self.whole_jobs: Counter[str] = Counter()
        self._members: list[Pod] = []
        self._succeeded: Counter[str] = Counter()
        self._done: dict[str, int] = {}
        """By controller, the Succeeded pods that count."""
        self._opted_out = 0
        self._values: defaultdict[tuple[str, bool], Counter[Any]] = defaultdict(Counter)
        """By field of the terms, and by whether the members wait."""
        self._pod_sets: dict[PodSet | None, set[str]] = {}

    def count(self, entry: Entry, step: int) -> None:
        """Adds the entry if `step` is 1, and removes it if it is -1."""
        pod, terms = entry.pod, entry.terms
        self.entries += step
        if step > 0:
            self.terms = terms
        if terms.opts_out:
            self._opted_out += step
            _add(self._values["limit", False], terms.limit, step)
        elif pod.finished:
            _add(self._succeeded, pod.attributes.controller, step)
        else:
            index = bisect_left(self._members, _order(pod), key=_order)
            self._members[index : index + (step < 0)] = [pod] if step > 0 else []
            _add(self.live, pod.attributes.controller, step)
            _add(self.whole_jobs, pod.attributes.controller if entry.whole_job else "", step)
            link(self._pod_sets, terms.pod_set, pod.uid, step > 0)
            for field in _COUNTED:
                _add(self._values[field, not pod.node], getattr(terms, field), step)
            _add(self._values["scheduler", not pod.node], pod.attributes.scheduler, step)
        if terms.one_run and pod.finished and not (terms.opts_out or pod.attributes.controller):
            self._done[""] = self._done.get("", 0) + step

    def count_done(self, controller: str, by_its_job: int) -> None:
        """A Job remembers its Succeeded pods after they have been deleted."""
        if controller and (controller in self.live or (self.terms.one_run and controller in self._succeeded)):
            self._done[controller] = max(self._succeeded[controller], by_its_job)
        elif controller:
            self._done.pop(controller, None)

    def gang(self, newcomer: Terms | None = None) -> Gang | None:
        """None if nothing ties the pods together. `newcomer` is a pod that has a say, but is no member yet."""
        if not (self._members or newcomer):
            return None

        def values(field: str, waiting: bool) -> list[Any]:
            own = getattr(newcomer, field, None) if waiting else None
            counted = self._values[field, waiting]
            return [*counted, own] if own and own not in counted else list(counted)

        def decided(field: str) -> Any:
            return max(values(field, True) or values(field, False), default=None)

        terms, succeeded = newcomer or self.terms, sum(self._done.values())
        annotated, stated = decided("annotated_size"), decided("size")
        present = len(self._members) + bool(newcomer)
        size = declared = annotated or (stated - self._opted_out if stated else present)
        if limit := max(values("limit", True) + values("limit", False), default=0):
            size = min(size, limit - self._opted_out)
        if decided("ordered"):
            size = min(size, present)

        problem = min(values("problem", True), default="")
        for field, subject in _AGREED.items():
            if not problem and len(found := values(field, True)) > 1 and not (field == "size" and annotated):
                problem = printable(f"its members disagree on {subject}: {min(found)} and {max(found)}")
        if not (problem or annotated or stated or decided("problem")):
            problem = f"none of its members has the annotation {declarations.SIZE}"

        required, preferred, outside = decided("required_topology"), decided("preferred_topology"), frozenset[str]()
        if not (required or preferred):
            (required, preferred, _), outside = self._largest_pod_set(newcomer)
        if declared <= 1 and (annotated or stated) and not (problem or required or preferred or terms.native):
            return None
        members = tuple(self._members)
        topology = (required or "", preferred or "", outside)
        return Gang(
            self.key, terms.name, max(size, 1), members, succeeded, *topology, problem, terms.native, terms.priority
        )

    def _largest_pod_set(self, newcomer: Terms | None) -> tuple[PodSet, frozenset[str]]:
        """The pod set whose topology the gang follows, and the members outside it.

        Kueue may give each pod set a domain of its own, and then keeps the others there by node selectors.
        """
        ranked = [(bool(s.required_topology), len(uids), s) for s, uids in self._pod_sets.items() if s]
        if not ranked:
            return (newcomer and newcomer.pod_set) or PodSet(), frozenset()
        largest = max(ranked)[-1]
        return largest, frozenset[str]().union(*(uids for s, uids in self._pod_sets.items() if s != largest))


def _order(pod: Pod) -> tuple[str, str]:
    return pod.name, pod.uid


def _add(counter: Counter[Any], value: object, step: int) -> None:
    """Leaves out empty values, and counts of zero."""
    if value:
        counter[value] += step
        if not counter[value]:
            del counter[value]
