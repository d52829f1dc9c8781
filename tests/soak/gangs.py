"""The oracle's part for gangs: one starts whole or holds nothing, and is preempted whole or not at all."""

import math
from collections import defaultdict
from dataclasses import dataclass

from tests.soak.facts import (
    GANG_SIZE,
    LONGEST_GRACE,
    NOTICE_SECONDS,
    RACE_SECONDS,
    claimed_by,
    gang_of,
    is_live,
    is_ours,
    name_of,
    node_of,
    uid_of,
)

RECOVERY_SECONDS = 30
"""After an outage the scheduler backs off, and its watches and ours have to catch up."""


@dataclass
class Member:
    """A pod as it last was, and when it was made, was bound, and began to leave."""

    pod: dict
    made: float
    bound: float = math.inf
    left: float = math.inf
    unallocated: tuple = ()
    """The other members whose claims had no devices when this one was bound."""

    def counts_at(self, at):
        """A member that has succeeded goes on counting, and one that has just left may not have been missed yet."""
        return self.left >= at - RACE_SECONDS or self.pod["status"]["phase"] == "Succeeded"


def gang_size(pod):
    return int(pod["metadata"]["annotations"][GANG_SIZE])


class GangHistory:
    def __init__(self, faults, counts, devices_of):
        self._faults, self._counts, self._devices_of = faults, counts, devices_of
        self._gangs = defaultdict(dict)
        self.outages = []
        """When the extender or the API server was killed, and when it was back."""

    def members(self, gang):
        return list(self._gangs[gang].values())

    def member_changed(self, old, new, now):
        pod = new or old
        member = self._gangs[gang_of(pod)].setdefault(uid_of(pod), Member(pod, now))
        member.pod = pod
        if node_of(pod) and member.bound == math.inf:
            member.bound = now
            waiting = [m.pod for m in self.members(gang_of(pod)) if m.bound == m.left == math.inf and is_ours(m.pod)]
            member.unallocated = tuple(name_of(p) for p in waiting if claimed_by(p, "") and not self._devices_of(p))
            self._counts["gang binds"] += is_ours(pod)
        if not (new and is_live(new)):
            member.left = min(member.left, now)

    def _deadline(self, since, seconds=NOTICE_SECONDS):
        """Each outage before the deadline puts it off."""
        deadline = since + seconds
        for began, ended in self.outages:
            if began < deadline:
                deadline = max(deadline, ended + RECOVERY_SECONDS)
        return deadline

    def is_interrupted(self, at):
        return any(began - RACE_SECONDS < at < ended for began, ended in self.outages)

    def _end_of_writes(self, at):
        """A gang's Bindings are sent together, and so are its evictions. Only an outage just then can part them."""
        return self._deadline(at) if self.is_interrupted(at) else at + NOTICE_SECONDS

    def check_starts(self):
        """Once we have bound a member, enough others follow at once, unless they are deleted first."""
        for gang in self._gangs:
            members = self.members(gang)
            for first in (member for member in members if is_ours(member.pod) and member.bound < math.inf):
                existing = [m for m in members if m.made <= first.bound and m.counts_at(first.bound)]
                started = [m for m in existing if min(m.bound, m.left) <= self._end_of_writes(first.bound)]
                if len(started) < gang_size(first.pod):
                    history = self._history(members, first.bound)
                    self._faults.append(f"part of a gang: {name_of(first.pod)} was one of {len(started)}: {history}")
                if first.unallocated and not self.is_interrupted(first.bound):
                    self._faults.append(f"{name_of(first.pod)} was bound before {first.unallocated} had devices")

    def _history(self, members, at):
        """When each member was made, was bound and left, and the outages, in seconds from `at`."""
        times = {name_of(m.pod): (m.made, m.bound, m.left) for m in members} | dict(enumerate(self.outages))
        return {name: [round(time - at, 1) for time in some] for name, some in times.items()}

    def check_victim(self, pod, at):
        """No Job here runs more pods than its gang's size, so none can be spared."""
        self._counts["gang victims"] += 1
        stayed = [m for m in self.members(gang_of(pod)) if m.bound < at and m.left > self._end_of_writes(at)]
        if names := [name_of(member.pod) for member in stayed]:
            self._faults.append(f"broken gang: {name_of(pod)} was preempted, and {names} went on running")

    def check_preemptor(self, pod, victim, at, lost_its_room):
        """A gang that evicts has all its members, and then starts, unless it loses a member or its room."""
        self._counts["evictions for gangs"] += 1
        existing = [m for m in self.members(gang_of(pod)) if m.made <= at and m.counts_at(at)]
        deadline = self._deadline(at, LONGEST_GRACE + 2 * NOTICE_SECONDS)
        is_over = all(m.bound <= deadline for m in existing) or any(m.left <= deadline for m in existing)
        if len(existing) < gang_size(pod) or not (is_over or lost_its_room(deadline)):
            self._faults.append(f"{name_of(victim)} was evicted for gang {gang_of(pod)}, which did not start")

    def starting_with(self, pod):
        """How many members have to start if this one does. It is 0 if too few exist, or some have another scheduler."""
        members = [m.pod for m in self.members(gang_of(pod)) if m.counts_at(math.inf)]
        waiting = [member for member in members if not node_of(member)]
        return len(waiting) if len(members) >= gang_size(pod) and all(map(is_ours, waiting)) else 0
