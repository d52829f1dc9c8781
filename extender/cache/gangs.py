"""Which gang each pod belongs to."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

from extender.cache.gang_roster import Entry, Roster
from extender.cache.store import Store, Subscribers, link
from policy.model import gang_owners, gang_terms, kinds
from policy.model.classes import DeviceClass
from policy.model.gang_owners import Owner
from policy.model.gang_terms import Owners
from policy.model.gangs import Gang, GangKey
from policy.model.jobs import Job
from policy.model.pods import Pod
from policy.placement import demand

_Name = tuple[str, str]
"""A namespace and a name."""


class Gangs:
    """The gangs that pods and their owners declare.

    A pod whose owner we lack waits for it, as the member of a gang with a `problem`, if we can read the owner's
    kind. If we could not when we last asked, the pod waits until we have asked again: its CRD may be new.
    """

    def __init__(
        self,
        pods: Store[str, Pod],
        jobs: Store[_Name, Job] | None = None,
        classes: Store[str, DeviceClass] | None = None,
    ) -> None:
        self.stores: Mapping[str, Store[_Name, Owner]] = {
            kind: Store(partial(self._owner_changed, kind)) for kind in gang_owners.KINDS
        }
        """By kind, the objects besides pods that declare gangs."""
        self.changed: Subscribers[[GangKey]] = Subscribers()
        """Hears when a gang gains, loses or binds a member, and when its declaration changes."""
        self.released: Subscribers[[Pod]] = Subscribers()
        """Hears of each unbound pod that has left its gang for another, or for none."""
        self.kind_wanted: Subscribers[[str]] = Subscribers()
        """Hears when a pod begins to wait until we have asked for a kind again."""
        self._pods, self._jobs, self._classes = pods, jobs or Store(), classes or Store()
        self._extended: Collection[str] = ()
        self._entries: dict[str, Entry | None] = {}
        """For each pod that has a declaration, and is live or has succeeded. None if it is in no gang."""
        self._rosters: dict[GangKey, Roster] = {}
        self._gangs: dict[GangKey, Gang | None] = {}
        """Those that have been asked for since they last changed."""
        self._keys: dict[str, set[GangKey]] = {}
        """The gangs in which each controller has members."""
        self._dependents: dict[str, dict[_Name, set[str]]] = {kind: {} for kind in (*self.stores, kinds.JOB.name)}
        """By kind and name, the UIDs of the pods whose terms an object may change."""
        self._readable: set[str] = set()
        self._asking: dict[str, set[str]] = {}
        """By kind that we cannot read, the UIDs of the pods that have come since we last asked for it."""
        pods.changed.add(self._pod_changed)
        self._jobs.changed.add(self._job_changed)
        self._classes.changed.add(self._class_changed)

    def of(self, pod: Pod) -> Gang | None:
        """The pod need not be in the store yet, and is then not among the members."""
        if not pod.attributes.gang:
            return None
        known = pod.uid in self._entries
        if not (entry := self._entries[pod.uid] if known else self._entry(pod)) or entry.terms.opts_out:
            return None
        key = (pod.namespace, entry.terms.key)
        if known or pod.finished or pod.terminating:
            return self.get(key)
        return (self._rosters.get(key) or Roster(key, entry.terms)).gang(entry.terms)

    def get(self, key: GangKey) -> Gang | None:
        if key not in self._gangs and key in self._rosters:
            self._gangs[key] = self._rosters[key].gang()
        return self._gangs.get(key)

    def __iter__(self) -> Iterator[Gang]:
        return filter(None, map(self.get, list(self._rosters)))

    def asking_for(self, kind: str) -> frozenset[str]:
        """The pods that wait to hear whether we can read the kind. Take them before asking the API server."""
        return frozenset(self._asking.get(kind, ()))

    def mark_readable(self, kind: str) -> None:
        """From now on a pod waits for its owner of this kind."""
        if kind not in self._readable:
            self._readable.add(kind)
            self._asking.pop(kind, None)
            self._update_all(self._dependents[kind].values())

    def mark_unreadable(self, kind: str, asked_for: Collection[str] = ()) -> None:
        """The kind makes no gangs, and the pods that we `asked_for` wait no longer."""
        self._asking.setdefault(kind, set()).difference_update(asked_for)
        if kind in self._readable:
            self._readable.remove(kind)
            for name in list(self.stores[kind].known()):
                self.stores[kind].drop(name)
            self._update_all(self._dependents[kind].values())
        self._update_all([asked_for])

    def _entry(self, pod: Pod) -> Entry | None:
        def awaited(kind: str) -> bool:
            if kind not in self._asking:
                return kind in self._readable
            return not pod.node and (pod.uid in self._asking[kind] or pod.uid not in self._entries)

        owners = Owners(lambda kind, name: self.stores[kind].items.get((pod.namespace, name)), awaited, self._extended)
        terms = gang_terms.terms_of(pod, pod.attributes.gang, owners) if pod.attributes.gang else None
        if not (terms and terms.reusable and pod.attributes.job):
            return terms and Entry(pod, terms)
        # Of two Jobs that are each a whole gang and bear one name, the second is another run, with its own key.
        job, controller = self._job_of(pod), pod.attributes.controller
        whole = bool(job and job.parallelism >= (terms.annotated_size or terms.size) > 1)
        own_key, first = f"{terms.key}/{controller}", self._rosters.get((pod.namespace, terms.key))
        taken = first and first.whole_jobs and controller not in first.whole_jobs
        if (whole or not job) and (taken or (pod.namespace, own_key) in self._rosters):
            terms = terms._replace(key=own_key)
        return Entry(pod, terms, whole)

    def _job_of(self, pod: Pod) -> Job | None:
        job = self._jobs.items.get((pod.namespace, pod.attributes.job))
        return job if job and (not job.uid or job.uid == pod.attributes.controller) else None

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new if new and new.attributes.gang else old
        if not (pod and pod.attributes.gang):
            return
        before, after = _depends_on(old), _depends_on(new)
        for kind, name in before ^ after:
            present = (kind, name) in after
            link(self._dependents[kind], (pod.namespace, name), pod.uid, present)
            if kind in self._asking and not present:
                self._asking[kind].discard(pod.uid)
            elif kind in self._asking and not pod.node:
                self._asking[kind].add(pod.uid)
                self.kind_wanted(kind)
        self._update_all([[pod.uid]])

    def _owner_changed(self, kind: str, old: Owner | None, new: Owner | None) -> None:
        if owner := new or old:
            self._update_all([self._dependents[kind].get((owner.namespace, owner.name), ())])

    def _job_changed(self, old: Job | None, new: Job | None) -> None:
        """A Job changes with each pod that ends, and that must not cost a pass over its pods."""
        if not (old and new and (old.uid, old.parallelism) == (new.uid, new.parallelism)):
            if job := new or old:
                self._update_all([self._dependents[kinds.JOB.name].get(job.key, ())])
        elif old.done != new.done:
            for key in list(self._keys.get(new.uid, ())):
                self._rosters[key].count_done(new.uid, new.done)
                self._gangs.pop(key, None)
                self.changed(key)

    def _class_changed(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        if (extended := demand.extended_resources(self._classes.items.values()).keys()) != self._extended:
            self._extended = extended
            self._update_all(uids for kind in self.stores for uids in self._dependents[kind].values())

    def _update_all(self, groups: Iterable[Iterable[str]]) -> None:
        """Subscribers hear only once every pod is in its place."""
        changed: dict[GangKey, None] = {}
        released = []
        for uid in [uid for uids in groups for uid in uids]:
            pod, old = self._pods.items.get(uid), self._entries.get(uid)
            counts = pod and (pod.phase == "Succeeded" or not (pod.finished or pod.terminating))
            new = self._entry(pod) if pod and counts else None
            keys = [self._count(entry, step) for entry, step in ((old, -1), (new, 1)) if entry]
            if pod and counts and pod.attributes.gang:
                self._entries[uid] = new
            else:
                self._entries.pop(uid, None)
            if not (old and new and _only_status_differs(old, new)):
                changed |= dict.fromkeys(keys)
            if pod and counts and old and not pod.node and not (new and new.terms.key == old.terms.key):
                released.append(pod)
        for key in changed:
            self.changed(key)
        for pod in released:
            self.released(pod)

    def _count(self, entry: Entry, step: int) -> GangKey:
        pod = entry.pod
        key, controller = (pod.namespace, entry.terms.key), pod.attributes.controller
        if not (roster := self._rosters.get(key)):
            roster = self._rosters[key] = Roster(key, entry.terms)
        roster.count(entry, step)
        job = self._job_of(pod)
        roster.count_done(controller, job.done if job else 0)
        link(self._keys, controller, key, controller in roster.live)
        self._gangs.pop(key, None)
        if not roster.entries:
            del self._rosters[key]
        return key


def _depends_on(pod: Pod | None) -> set[tuple[str, str]]:
    if not (pod and pod.attributes.gang):
        return set()
    jobs = [(kinds.JOB.name, pod.attributes.job)] if pod.attributes.job else []
    return {*gang_terms.owners_named(pod.attributes.gang), *jobs}


def _only_status_differs(old: Entry, new: Entry) -> bool:
    """False if the pod is the very same, as it is then an owner that has changed."""
    before, after = ((e.terms, e.pod.node, e.pod.finished, e.pod.pending and e.pod.pending.gates) for e in (old, new))
    return before == after and old.pod is not new.pod
