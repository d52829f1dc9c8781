"""Who leaves a broken device, and when. The real controllers run on a fake clock, with their writes applied."""

import math
from types import SimpleNamespace

import pytest

from extender.controllers.broken_devices import BrokenDeviceController
from extender.controllers.histories import HistoryKeeper
from extender.kube import quarantines as quarantine_objects
from extender.kube.errors import ApiError
from extender.sandbox import objects
from policy.config import settings
from policy.devices import health, history
from policy.devices.eviction import EvictionRules
from policy.model import histories, jobs, kinds, quarantines
from policy.model.fields import Malformed
from policy.model.histories import Eviction, History
from policy.model.quarantines import Record
from tests.support.builders import DRIVER, allocated, running, with_devices
from tests.support.cluster import budget, taint_rule
from tests.support.simulation import Simulation
from tests.unit.test_cards import part

START = 1_000_000
XID = {"key": "xid", "effect": "NoSchedule"}
OPTED_OUT = {"dra-extender/evict": "false"}


def device(node="n0", name="d0"):
    return quarantines.parse_device(f"{DRIVER}/{node}/{name}")


class Fleet(Simulation):
    """Five nodes of two devices. One node may count towards the breaker, unless a test says otherwise."""

    def __init__(self, observing=False, **rules):
        self.observing = observing
        super().__init__(health={"eviction": {"enabled": True, **rules}})
        self.now = START
        self.put({"kind": "Namespace", "metadata": {"name": "default"}})
        for n in range(5):
            self.put(*with_devices(objects.device("d0"), objects.device("d1"), node=f"n{n}"))

    def restart(self):
        super().restart(namespaces=["default"])
        self.keeper = HistoryKeeper(self, self.cache, "default", self.observing, self.clock)
        self.controller = BrokenDeviceController(self.executor, self.keeper, self.pending.holds, self.readiness)

    def hold(self, name, node="n0", on="d0", owner="ReplicaSet", claim=None, result=None, metadata=None, **more):
        if not claim:
            self.put(allocated(name, on, node=node, **(result or {})))
        controller = more.pop("controller", name)
        owners = [{"kind": owner, "name": controller, "uid": controller, "controller": True}] if owner else []
        metadata = {"ownerReferences": owners} | (metadata or {})
        self.put(running(name, node=node, claims=[claim or name], metadata=metadata, **more))

    def report(self, name, state="Unhealthy", quarantined=True):
        """As the kubelet reports, and as the Quarantiner then withholds the device."""
        (result,) = self.objects["ResourceClaim", name]["status"]["allocation"]["devices"]["results"]
        broken = device(result["pool"], result["device"])
        self.set_status(name, objects.health_status(name, str(broken), state))
        if state == "Healthy":
            self.delete(quarantines.object_name(broken), "ResourceClaim")
        elif quarantined:
            self.withhold(Record(broken, health.POD, "x"))

    def withhold(self, record):
        notes = {key: value for key, value in quarantines.annotations(record).items() if value}
        claim = objects.claim(quarantines.object_name(record.device))
        self.put(claim | {"metadata": claim["metadata"] | {"labels": {quarantines.KEY: "true"}, "annotations": notes}})

    def taint(self):
        self.put(objects.resource_slice("n0", DRIVER, [objects.device("d0", taints=[XID])]))

    async def wait(self, seconds=61):
        for step in (0, seconds):
            self.now += step
            for known in list(self.cache.inventory.devices()):
                await self.keeper.review(known)
            await self.controller.run_pass()

    def outcome(self):
        return self.terminating(), {uid: str(cause) for uid, cause in self.controller.staying.items()}


@pytest.fixture(autouse=True)
def stored_histories(monkeypatch):
    async def write(sim, namespace, device, record):
        claim = objects.claim(name := histories.object_name(device))
        if not record:
            return sim.delete(name, "ResourceClaim")
        marks = {"labels": {histories.KEY: "true"}, "annotations": {histories.KEY: histories.render(record)}}
        return sim.put(claim | {"metadata": claim["metadata"] | marks})

    monkeypatch.setattr(quarantine_objects, "write_history", write)


def reported(**pod):
    return lambda fleet: (fleet.hold("p", **pod), fleet.report("p"))


def then(first, second):
    return lambda fleet: (first(fleet), second(fleet))


def holding(**pod):
    return lambda fleet: fleet.hold("p", **pod)


def by_hand(source, evict=False, name="d0"):
    return lambda fleet: fleet.withhold(Record(device(name=name), source, "x", evict=evict))


def reserved_by_a_group(fleet):
    fleet.objects["ResourceClaim", "p"]["status"]["reservedFor"] = [{"resource": "podgroups", "name": "g"}]
    fleet.put(fleet.objects["ResourceClaim", "p"])


def sharer(**pod):
    return lambda fleet: fleet.hold("q", claim="p", **pod)


def allowing(count):
    return lambda fleet: fleet.put(budget("b", {}) | {"status": {"disruptionsAllowed": count}})


def job(status=None, **spec):
    return {"kind": "Job", "metadata": {"name": "j", "namespace": "default"}, "spec": spec, "status": status or {}}


def in_job(failures="0", **spec):
    count = {"annotations": {"batch.kubernetes.io/job-index-failure-count": failures}}
    return then(lambda fleet: fleet.put(job(**spec)), reported(owner="Job", controller="j", metadata=count))


def on_card(on, *more):
    """n0 has the card d0, which is in halves or, as `absent`, is known only by its partitions."""
    halves = [part(f"d0-{n}", parentUUID="D0") for n in (0, 1)] + [part("absent-0", parentUUID="Absent")]
    published = objects.resource_slice("n0", DRIVER, [part("d0", uuid="D0") | dict(more), *halves])
    return lambda fleet: (fleet.put(published), fleet.hold("p", on=on))


MIRROR = {"annotations": {"kubernetes.io/config.mirror": "x"}}
RULES = {
    "a-report": (reported(), ["p"], {}),
    "only-that-devices-holder": (then(reported(), lambda fleet: fleet.hold("q", on="d1")), ["p"], {}),
    "not-before-its-quarantine": (then(holding(), lambda fleet: fleet.report("p", quarantined=False)), [], {}),
    "the-drivers-own-taint": (then(holding(), Fleet.taint), ["p"], {}),
    "a-tolerated-taint": (
        then(holding(result={"tolerations": [{"operator": "Exists"}]}), Fleet.taint),
        [],
        {"p": "Tolerated"},
    ),
    "somebodys-rule": (then(holding(), lambda f: f.put(taint_rule("r", {"device": "d0"}))), [], {"p": "TaintRule"}),
    "a-declared-fault": (then(holding(), by_hand(health.FAULT)), ["p"], {}),
    "maintenance": (then(holding(), by_hand(health.MAINTENANCE)), [], {}),
    "maintenance-with-evict": (then(holding(), by_hand(health.MAINTENANCE, evict=True)), ["p"], {}),
    "no-controller": (reported(owner=None), [], {"p": "NoController"}),
    "a-daemonset": (reported(owner="DaemonSet"), [], {"p": "DaemonSetOrStatic"}),
    "a-static-pod": (reported(owner="Node", metadata=MIRROR), [], {"p": "DaemonSetOrStatic"}),
    "admin-access": (
        then(reported(), lambda f: f.hold("q", result={"adminAccess": True})),
        ["p"],
        {"q": "AdminAccess"},
    ),
    "a-podgroups-claim": (then(reported(), reserved_by_a_group), [], {"p": "PodGroup"}),
    "the-pods-label": (reported(labels=OPTED_OUT), [], {"p": "OptedOut"}),
    "the-namespaces-label": (
        then(reported(), lambda f: f.put({"kind": "Namespace", "metadata": {"name": "default", "labels": OPTED_OUT}})),
        [],
        {"p": "OptedOut"},
    ),
    "no-namespace": (then(reported(), lambda f: f.cache.namespaces.drop("default")), [], {"p": "UnknownNamespace"}),
    "a-job-with-a-retry": (in_job(backoffLimit=1), ["p"], {}),
    "a-job-with-none": (in_job(backoffLimit=0), [], {"p": "WouldFailJob"}),
    "an-index-with-a-retry": (in_job("1", backoffLimitPerIndex=2), ["p"], {}),
    "an-index-with-none": (in_job("2", backoffLimitPerIndex=2), [], {"p": "WouldFailJob"}),
    "a-job-that-we-cannot-see": (reported(owner="Job"), [], {"p": "UnknownJob"}),
    "one-retry-for-two-sharers": (
        then(in_job(backoffLimit=1), sharer(owner="Job", controller="j")),
        [],
        {"p": "WouldFailJob", "q": "WouldFailJob"},
    ),
    "a-fault-of-its-card": (then(on_card("d0-0"), by_hand(health.FAULT)), ["p"], {}),
    "its-cards-taint": (on_card("d0-0", ("taints", [XID])), ["p"], {}),
    "its-card-in-maintenance": (then(on_card("d0-0"), by_hand(health.MAINTENANCE)), [], {}),
    "its-card-being-emptied": (then(on_card("d0-0"), by_hand(health.MAINTENANCE, evict=True)), ["p"], {}),
    "its-card-in-no-slice": (then(on_card("absent-0"), by_hand(health.FAULT, name="absent")), ["p"], {}),
    "a-fault-of-its-partition": (then(on_card("d0"), by_hand(health.FAULT, name="d0-0")), ["p"], {}),
    "a-fault-of-the-other-half": (then(on_card("d0-1"), by_hand(health.FAULT, name="d0-0")), [], {}),
    "somebodys-rule-on-its-card": (then(on_card("d0-0"), lambda f: f.put(taint_rule("r", {"device": "d0"}))), [], {}),
    "sharers-go-together": (then(reported(), sharer()), ["p", "q"], {}),
    "or-not-at-all": (then(reported(), sharer(owner=None)), [], {"p": "SharedClaim", "q": "NoController"}),
    "within-a-budget": (then(then(reported(), sharer()), allowing(1)), [], {"p": "Budget", "q": "Budget"}),
}


@pytest.mark.parametrize(("setting", "evicted", "staying"), RULES.values(), ids=RULES)
async def test_each_rule_and_its_one_event(setting, evicted, staying):
    setting(fleet := Fleet())
    for _ in range(3):
        await fleet.wait()
    assert fleet.outcome() == (evicted, staying)
    said = [(name, "EvictedFromDevice") for name in evicted] + [(name, "StaysOnDevice") for name in staying]
    assert sorted(event[:2] for event in fleet.events) == sorted(said)


def on_condition(action, kind="DisruptionTarget", **more):
    return {"action": action, "onPodConditions": [{"type": kind, **more}]}


def on_exit(action, operator, *values):
    return {"action": action, "onExitCodes": {"operator": operator, "values": list(values)}}


def ruled(*rules, **more):
    return job(podFailurePolicy={"rules": list(rules)}, **more)


IGNORE = on_condition("Ignore")
RETRIES = {
    "the-default": (job(), 6),
    "uncounted-failures": (job({"failed": 1, "uncountedTerminatedPods": {"failed": ["a", "b"]}}), 3),
    "terminating-and-counted": (job({"failed": 1, "terminating": 1}), 5),
    "terminating-and-yet-to-count": (job({"terminating": 1}, podReplacementPolicy="Failed"), 5),
    "per-index-lifts-the-default": (job({"failed": 9}, backoffLimitPerIndex=1), math.inf),
    "per-index-within-a-limit": (job({"failed": 2}, backoffLimitPerIndex=5, backoffLimit=2), 0),
    "none-per-index": (job(backoffLimitPerIndex=0), 0),
    "ignored": (ruled(IGNORE, backoffLimit=0), math.inf),
    "another-status": (ruled(on_condition("Ignore", status="False")), 6),
    "failed-by-rule": (ruled(on_condition("FailJob"), IGNORE), 0),
    "counted-by-rule": (ruled(on_condition("Count", "Ready", status="False"), IGNORE), 6),
    "after-the-programs-own-code": (ruled(on_exit("FailJob", "In", 42), IGNORE), math.inf),
    "after-any-code": (ruled(on_exit("FailJob", "NotIn", 0, 137), IGNORE), 0),
    "before-any-code": (ruled(IGNORE, on_exit("FailJob", "NotIn", 0)), math.inf),
    "after-a-counted-code": (ruled(on_exit("Count", "In", 137), IGNORE), 6),
    "an-ignored-code-is-no-promise": (ruled(on_exit("Ignore", "In", 137, 143)), 6),
}


@pytest.mark.parametrize(("raw", "retries"), RETRIES.values(), ids=RETRIES)
def test_how_many_evictions_a_job_survives(raw, retries):
    assert jobs.parse_job(raw).retries == retries


async def test_a_jobs_last_retry_is_not_spent_twice_before_its_status_shows_it():
    in_job(backoffLimit=1)(fleet := Fleet())
    fleet.hold("q", on="d1", owner="Job", controller="j")
    fleet.report("q")
    await fleet.wait()
    await fleet.wait(1)
    assert fleet.outcome() == (["p"], {"q": "WouldFailJob"})
    assert "onPodConditions: [{type: DisruptionTarget}]" in fleet.events[-1][2]


@pytest.mark.parametrize(("created", "staying"), [(START - 1, {}), (START, {"p2": "ControllerLimit"})])
async def test_one_cards_fault_counts_once_against_a_controller_but_for_pods_made_since(created, staying):
    fleet = Fleet()
    fleet.put(objects.resource_slice("n0", DRIVER, [part(f"d{n}", parentUUID="Card") for n in range(3)]))
    for n in range(3):
        fleet.hold(f"p{n}", on=f"d{n}", controller="c", metadata={"creationTimestamp": quarantines.timestamp(created)})
    by_hand(health.FAULT, name="card")(fleet)
    await fleet.wait()
    assert fleet.outcome() == (sorted({"p0", "p1", "p2"} - staying.keys()), staying)


@pytest.mark.parametrize("state", ["Healthy", "Unknown"])
async def test_a_report_that_clears_in_time_evicts_nobody_and_the_next_starts_afresh(state):
    reported()(fleet := Fleet())
    await fleet.wait(59)
    fleet.report("p", state)
    await fleet.wait(100)
    fleet.report("p")
    await fleet.wait(59)
    assert fleet.terminating() == []
    await fleet.wait(1)
    assert fleet.terminating() == ["p"]


@pytest.mark.parametrize("hindrance", ["off", "observing", "stale", "relisting", "standby"])
async def test_nobody_is_evicted(hindrance):
    reported()(fleet := Fleet(enabled=hindrance != "off", observing=hindrance == "observing"))
    if hindrance == "standby":
        fleet.hand_lease_to("other")
    contact = -1e9 if hindrance == "stale" else 1e18
    fleet.readiness.informers = [SimpleNamespace(contact=contact, relisting=hindrance == "relisting", kind=kinds.POD)]
    await fleet.wait()
    assert (fleet.writes, fleet.controller.would_evict) == ([], {"p"} if hindrance == "observing" else set())


async def test_a_blocked_eviction_goes_ahead_when_the_budget_allows_and_a_restart_loses_no_time():
    then(reported(), allowing(0))(fleet := Fleet())
    await fleet.wait()
    fleet.restart()
    allowing(1)(fleet)
    await fleet.wait(0)
    assert fleet.terminating() == ["p"]


async def test_sharers_that_were_parted_by_a_fault_still_all_go():
    fleet = Fleet(maxNodes=5)
    fleet.hold("earlier", node="n1", controller="c")
    fleet.report("earlier")
    await fleet.wait()
    then(reported(controller="c"), sharer(controller="c"))(fleet)
    fleet.faults = [None] * 4 + [(ApiError(503, "injected"), False)]
    await fleet.wait()
    assert fleet.terminating() == ["earlier", "p"]
    fleet.restart()
    await fleet.wait(0)
    assert fleet.terminating() == ["earlier", "p", "q"]


async def test_a_controllers_third_pod_in_an_hour_stays_but_not_for_maintenance():
    fleet = Fleet(maxNodes=5)
    for n in range(3):
        fleet.hold(f"p{n}", node=f"n{n}", controller="c")
        fleet.report(f"p{n}")
        await fleet.wait()
        fleet.restart()
    fleet.hold("serviced", node="n4", controller="c")
    fleet.withhold(Record(device("n4"), health.MAINTENANCE, "x", evict=True))
    await fleet.wait(0)
    assert fleet.outcome() == (["p0", "p1", "serviced"], {"p2": "ControllerLimit"})
    await fleet.wait(3600)
    assert "p2" in fleet.terminating()


async def test_the_breaker_stops_all_but_maintenance_across_a_restart_and_then_lets_one_node_go_an_hour():
    fleet = Fleet()
    for n in range(3):
        fleet.hold(f"p{n}", node=f"n{n}")
    for name in ("p0", "p1"):
        fleet.report(name)
    fleet.withhold(Record(device("n2"), health.MAINTENANCE, "x", evict=True))
    await fleet.wait()
    fleet.report("p1", "Healthy")
    fleet.restart()
    await fleet.wait()
    assert (fleet.outcome(), fleet.controller.open_breakers) == ((["p2"], {"p0": "Breaker"}), {DRIVER: True})
    fleet.report("p1")
    await fleet.wait(3600)
    assert fleet.outcome() == (["p0", "p2"], {"p1": "Breaker"})


@pytest.mark.parametrize(
    ("limit", "nodes", "most"), [("20%", 1, 1), ("20%", 5, 1), ("20%", 6, 2), ("0%", 9, 0), ("3", 1, 3)]
)
def test_a_percentage_is_rounded_up(limit, nodes, most):
    assert EvictionRules(max_nodes=limit).most_of(nodes) == most


@pytest.mark.parametrize("bad", ["maxNodes: 101%", "maxNodes: -1", "maxNodes: 1.5", "after: never", "after: 5"])
def test_a_bad_setting_names_its_key(bad):
    with pytest.raises(Malformed, match=f"health.eviction.{bad.partition(':')[0]}"):
        settings.parse_policy(f"version: 1\nhealth: {{eviction: {{{bad}}}}}".encode())


async def test_each_relapse_doubles_the_quarantine_up_to_a_limit_and_a_sound_week_forgets_them():
    fleet, lengths = Fleet(enabled=False), []
    fleet.hold("p")
    for pause in (*[60] * 7, history.FORGET_SECONDS + 1, 0):
        fleet.report("p")
        await fleet.wait(0)
        lengths.append(history.quarantine_seconds(fleet.cache.health.history_of(device()), 1))
        fleet.report("p", "Healthy")
        await fleet.wait(pause)
        fleet.restart()
    assert lengths == [1, 2, 4, 8, 16, 32, 32, 32, 1]


def test_a_history_as_this_release_stores_it_is_read_and_a_damaged_one_is_passed_over():
    stored = (
        '{"device":"test.example.com/n0/d0","faults":2,"since":30,"reported":40,"ended":20,"first_held":40,"node":"n0",'
        '"evictions":[{"at":100,"node":"n0","controllers":["c"]}],"serial":7}'
    )

    def read(text):
        name = histories.object_name(device())
        return histories.parse_history(
            {"name": name, "labels": {histories.KEY: ""}, "annotations": {histories.KEY: text}}
        )

    assert read(stored) == History(device(), 2, 30, 40, 20, 40, "n0", (Eviction(100, "n0", ("c",)),), 7)
    assert [read(text) for text in (stored[:50], "[]", stored.replace("d0", "d1"), stored.replace(":2", ":{}"))] == [
        None
    ] * 4


@pytest.mark.parametrize(
    ("driver", "attributes", "state"),
    [
        ("gaudi.intel.com", {"healthy": False}, "Unhealthy"),
        ("gaudi.intel.com", {"healthy": True}, "Healthy"),
        ("gpu.intel.com", {"health": "Unhealthy"}, "Unhealthy"),
        ("gpu.intel.com", {"health": "Healthy"}, "Healthy"),
        ("gpu.intel.com", {"health": "Unknown"}, "Unknown"),
        ("gpu.intel.com", {}, "Unknown"),
        ("gpu.amd.com", {}, "Unknown"),
    ],
)
def test_the_presets_read_health_from_attributes(offline, driver, attributes, state):
    made = with_devices(objects.device("d0", attributes), driver=driver)
    report = offline.json("devices", objects=made)
    assert (report["devices"][0]["health"], report["unmappedDrivers"]) == (state, [])
    assert bool(report["healthSources"]) == (state != "Unknown")
    assert len(offline.json("devices", "--out-of-service", objects=made)["devices"]) == (state == "Unhealthy")
    assert ("d0 on node n1 is broken" in offline.run("nodes", objects=made).stdout) == (state == "Unhealthy")
