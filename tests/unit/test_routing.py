"""Which scheduler a new pod gets, and when ours counts as down."""

import pytest

from policy.admission import liveness
from policy.admission.liveness import Renewal
from policy.admission.routing import Routing, routed
from tests.support import gangs

STOCK, OURS = "default-scheduler", "ours"
GROUPED = {"schedulingGroup": {"podGroupName": "g"}}


@pytest.mark.parametrize(
    ("spec", "everything", "live", "scheduler", "tolerates"),
    [
        ({}, True, True, OURS, True),
        ({}, True, False, STOCK, True),
        ({"scheduler": OURS}, True, False, OURS, True),
        ({}, False, True, STOCK, False),
        (GROUPED, False, True, OURS, True),
        (GROUPED, True, False, OURS, True),
        ({"workloadRef": {"name": "w", "podGroup": "g"}}, False, False, OURS, True),
        ({"labels": {"dra-extender/gang": "g"}}, False, False, OURS, True),
        ({"labels": gangs.mpi_pod("launcher")["metadata"]["labels"]}, False, False, OURS, True),
        ({"annotations": {gangs.SIZE: "4"}}, True, False, OURS, True),
        ({"annotations": {gangs.SIZE: "1"}}, True, False, STOCK, True),
        (GROUPED | {"scheduler": "other"}, True, True, "other", False),
    ],
)
def test_a_pod_without_claims(spec, everything, live, scheduler, tolerates):
    pod = gangs.member("p", **{"scheduler": STOCK} | spec)
    after = routed(pod, Routing(OURS, everything, "pool"), has_claims=False, live=live)["spec"]
    assert (after["schedulerName"], "tolerations" in after) == (scheduler, tolerates)


READS = {
    # Each read is our time and the Lease's renewTime. Our wall clock is 1000 ahead of our monotonic one.
    "missing": ([(0, None)], False),
    "never-renewed": ([(0, 0)], False),
    "fresh": ([(0, 999)], True),
    "found-lapsed": ([(0, 969)], False),
    "silent-through-a-failover": ([(0, 1000), (29, 1000)], True),
    "silent-for-longer": ([(0, 1000), (31, 1000)], False),
    "deleted": ([(0, 1000), (1, None)], False),
    "its-holders-clock-is-behind": ([(0, 500), (2, 502)], True),
    "its-holders-clock-is-ahead": ([(0, 5000), (31, 5000)], False),
    "set-back": ([(0, 1000), (1, 900)], False),
}


@pytest.mark.parametrize(("reads", "live"), READS.values(), ids=READS)
def test_whether_a_lease_lives(reads, live):
    renewal = Renewal()
    for now, written in reads:
        renewal = liveness.after_read(renewal, written, now, 1000 + now)
    assert renewal.is_live(now) == live
