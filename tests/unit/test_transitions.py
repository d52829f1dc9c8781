"""A waiting pod's phase, hold and next action after each sequence of events."""

import math

import pytest

from policy.model.pending import PlanRecord
from policy.queue import actions as do
from policy.queue import events as on
from policy.queue.state import ObservedPod, Offer, Phase, QueuedPod
from policy.queue.transitions import transition

PLAN = PlanRecord("n1", ("a", "b"))
DONE = object()


def fails(status, definite=True):
    return lambda action: on.Failed(action, status, definite)


def seen(version=1, nominated="", plan=None):
    return ObservedPod(version, nominated, True, plan, needs="same")


# A number moves the clock on and starts a turn. DONE and `fails` answer the action that is due.
REJECTED = [on.Rejected(["n1", "n2"]), on.Observed(seen()), 1]
FOUND = [*REJECTED, on.NodeFound("n1", {}, 1)]
NOMINATED = [*FOUND, DONE]
CHOSEN = [*REJECTED, on.NothingFound(), on.VictimsFound("n1", {}, 1, ("a", "b"))]
RECORDED = [*CHOSEN, DONE, DONE]
EVICTED = [*RECORDED, DONE, DONE, DONE, DONE, DONE]
VICTIMS_GONE = [*EVICTED, 0, on.NodeFound("n1", {}, 1)]
EVERY_OFFERED = do.FindNode(("n1", "n2"), frozenset())

CASES = {
    "a-rejection-waits-for-the-schedulers-own-write": ([on.Rejected(["n1"]), 1], Phase.UNSCHEDULABLE, "", None),
    "then-the-offered-nodes-are-searched": (REJECTED, Phase.UNSCHEDULABLE, "", EVERY_OFFERED),
    "after-a-sample-every-node-is": (
        [on.Rejected(["n1"] * 100), on.Observed(seen()), 1],
        Phase.UNSCHEDULABLE,
        "",
        do.FindNode(("n1",), None),
    ),
    "a-pod-that-the-watch-never-shows-is-dropped": ([on.Rejected(["n1"]), 11], Phase.DONE, "", None),
    "a-fruitless-search-ends-at-rest": ([*REJECTED, *[on.NothingFound()] * 2, 60], Phase.UNSCHEDULABLE, "", None),
    "the-same-offer-again-starts-no-search": (
        [*REJECTED, *[on.NothingFound()] * 2, on.Rejected(["n2", "n1"]), 1],
        Phase.UNSCHEDULABLE,
        "",
        None,
    ),
    "retries-do-not-put-off-preemption": (
        [on.Rejected(["n1"]), on.Observed(seen()), *[0.1, on.Rejected(["n1"])] * 4, 0, on.NothingFound()],
        Phase.UNSCHEDULABLE,
        "",
        do.FindVictims(("n1",), frozenset()),
    ),
    "a-node-that-fits-is-held-and-nominated": (FOUND, Phase.NOMINATED, "n1", do.Nominate("n1", 1)),
    "passing-filter-keeps-the-hold": ([*NOMINATED, on.Passed(), 29], Phase.SCHEDULING, "n1", None),
    "but-not-for-ever": ([*NOMINATED, on.Passed(), 31], Phase.DONE, "", None),
    "a-nomination-that-we-reject-is-cleared": (
        [*NOMINATED, on.Rejected(["n1"], "n1")],
        Phase.UNSCHEDULABLE,
        "",
        do.Nominate("", 2),
    ),
    "an-attempt-older-than-the-nomination-changes-nothing": (
        [*NOMINATED, on.Rejected(["n2"])],
        Phase.NOMINATED,
        "n1",
        None,
    ),
    "an-older-copy-of-the-pod-changes-nothing": ([*NOMINATED, on.Observed(seen(1))], Phase.NOMINATED, "n1", None),
    "a-result-that-passing-overtook-changes-nothing": (
        [*REJECTED, on.Passed(), on.NodeFound("n1", {}, 1)],
        Phase.SCHEDULING,
        "",
        None,
    ),
    "victims-are-checked-first": (CHOSEN, Phase.EVICTING, "n1", do.CheckVictims("n1", ("a", "b"))),
    "then-the-plan-is-recorded": ([*CHOSEN, DONE], Phase.EVICTING, "n1", do.RecordPlan(PLAN)),
    "then-they-are-evicted": (RECORDED, Phase.EVICTING, "n1", do.Evict("a")),
    "then-marked": ([*RECORDED, DONE, DONE], Phase.AWAITING_VICTIMS, "n1", do.MarkVictim("a")),
    "and-the-pod-is-nominated": (EVICTED[:-1], Phase.AWAITING_VICTIMS, "n1", do.Nominate("n1", 2)),
    "when-they-have-gone-the-plan-is-removed": (VICTIMS_GONE, Phase.NOMINATED, "n1", do.RecordPlan(None)),
    "an-attempt-that-came-too-early-gets-a-retry": (
        [*VICTIMS_GONE, DONE, on.Observed(seen(9))],
        Phase.NOMINATED,
        "n1",
        do.Nominate("n1", 9),
    ),
    "a-pod-whose-room-is-shared-keeps-it-when-rejected": (
        [*VICTIMS_GONE, DONE, on.Passed(), on.RoomShared(), on.Rejected(["n1"], "n1")],
        Phase.AWAITING_VICTIMS,
        "n1",
        None,
    ),
    "and-one-that-is-evicting-goes-on": ([*RECORDED, on.RoomShared()], Phase.EVICTING, "n1", do.Evict("a")),
    "a-bound-pod-loses-its-plan": ([*EVICTED, on.Bound()], Phase.DONE, "", do.RecordPlan(None)),
    "an-old-offer-is-confirmed-without-a-hold": (
        [*REJECTED, on.NothingFound(), 5, on.VictimsFound("n1", {}, 1, ("a",))],
        Phase.NOMINATED,
        "",
        do.Nominate("n1", 1),
    ),
    "a-failed-record-frees-the-room-and-starts-again": (
        [*CHOSEN, DONE, fails(503, False), 1],
        Phase.UNSCHEDULABLE,
        "",
        EVERY_OFFERED,
    ),
    "an-eviction-in-doubt-is-repeated": ([*RECORDED, fails(0, False), 1], Phase.EVICTING, "n1", do.Evict("a")),
    "a-victim-that-has-gone-needs-none": ([*RECORDED, fails(404)], Phase.EVICTING, "n1", do.Evict("b")),
    "a-refused-eviction-ends-the-plan": (
        [*RECORDED, fails(403), 1, *[on.NothingFound()] * 2],
        Phase.UNSCHEDULABLE,
        "",
        do.RecordPlan(None),
    ),
    "a-plan-that-has-begun-keeps-its-node": (
        [*RECORDED, DONE, fails(429), 1, DONE, on.NothingFound(), on.VictimsFound("n1", {}, 1, ("b",))],
        Phase.EVICTING,
        "n1",
        do.CheckVictims("n1", ("b",)),
    ),
    "but-takes-no-new-victims-unconfirmed": (
        [*EVICTED, 0, on.NothingFound(), on.VictimsFound("n1", {}, 1, ("c",))],
        Phase.UNSCHEDULABLE,
        "",
        do.Nominate("", 3),
    ),
    "a-begun-plan-is-taken-over": (
        [on.Resumed(seen(1, "n1", PLAN), terminating=("a",))],
        Phase.AWAITING_VICTIMS,
        "n1",
        do.MarkVictim("a"),
    ),
    "one-not-begun-is-removed": ([on.Resumed(seen(1, "", PLAN))], Phase.UNSCHEDULABLE, "", do.RecordPlan(None)),
    "the-schedulers-nomination-is-held": (
        [*REJECTED, on.Delegated(("n3",)), on.Observed(seen(2, "n3"))],
        Phase.AWAITING_VICTIMS,
        "n3",
        None,
    ),
    "a-scheduler-that-does-nothing-is-not-waited-for": (
        [*REJECTED, on.Delegated(("n3",)), 3],
        Phase.UNSCHEDULABLE,
        "",
        EVERY_OFFERED,
    ),
    "after-a-veto-that-led-nowhere-the-scheduler-gets-another-turn": (
        [*REJECTED, on.Vetoed("n3"), *[on.NothingFound()] * 2],
        Phase.NOMINATED,
        "",
        do.Nominate("n3", 1),
    ),
}


@pytest.mark.parametrize(("history", "phase", "held", "action"), CASES.values(), ids=CASES)
def test_after(history, phase, held, action):
    queued, now = QueuedPod(), 0
    for event in history:
        due = do.next_action(queued, now)
        if isinstance(event, int | float):
            now, event = now + event, on.Tick()
        elif event is DONE:
            event = on.Succeeded(due, queued.observed.version + 1)
        elif callable(event):
            event = event(due)
        queued = transition(queued, event, now)
    assert (queued.phase, queued.held_node, do.next_action(queued, now)) == (phase, held, action)
    assert not held or do.due_at(queued, now) < math.inf


def test_an_offer_that_is_no_longer_complete_opens_every_node_to_the_search():
    before = QueuedPod(phase=Phase.UNSCHEDULABLE, offer=Offer(("n0",), complete=True), changed=frozenset())
    sample = [f"n{n}" for n in range(100)]
    assert transition(before, on.Rejected(sample[:2], ""), 1).changed == {"n1"}
    assert transition(before, on.Rejected(sample, ""), 1).changed is None
