"""No pod, selector or file takes more than its share of a process, or ends one. Work is counted, never timed."""

import asyncio
from itertools import count, pairwise

import psutil
import pytest

from extender.cache import inventory, selector_worker
from extender.cache.selector_worker import SelectorWorker, Turns
from extender.controllers import reloading
from extender.sandbox import objects
from policy.admission.candidates import Survey
from policy.config import settings
from policy.devices.forecast import Forecaster
from policy.devices.pools import OutOfTime
from policy.model.fields import Malformed
from policy.model.slices import Device
from tests.support.admission import Admitter
from tests.support.builders import DRIVER, cpu_device, with_devices
from tests.support.simulation import Simulation

ALTERNATIVES = [{"name": f"a{n}", "deviceClassName": DRIVER, "count": n + 1} for n in range(8)]
WIDEST = [{"name": f"r{n}", "firstAvailable": ALTERNATIVES} for n in range(32)]
DEVICES = [Device(DRIVER, f"d{n}", {f"{DRIVER}/index": n}, {}) for n in range(3)]


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or real(*args))
    return calls


def naming(template, times):
    refs = [{"name": f"c{n}", "resourceClaimTemplateName": template} for n in range(times)]
    return objects.pod("p", resourceClaims=refs)


async def test_the_webhook_leaves_a_pod_with_too_many_alternatives_and_surveys_nothing(monkeypatch):
    surveys = calls_of(monkeypatch, Survey, "candidates")
    admitter = Admitter(*with_devices(cpu_device("d0", 1)), objects.template("t", *WIDEST))
    assert ("more than 256 requests" in (await admitter.admit(naming("t", 32)))[1], surveys) == (True, [])


async def test_and_lets_others_run_while_it_prices_the_most_that_it_takes(monkeypatch):
    monkeypatch.setattr("extender.pacing._SLICE_SECONDS", -1)
    monkeypatch.setattr("extender.webhook.pricing._PRICING_SECONDS", 60)
    monkeypatch.setattr("extender.webhook.mutate.MIRRORING_SECONDS", 60)
    admitter = Admitter(*with_devices(cpu_device("d0", 1)), objects.template("t", *WIDEST))
    admission = asyncio.create_task(admitter.admit(naming("t", 1)))
    surveys, by_turn = calls_of(monkeypatch, Survey, "candidates"), [0]
    while not admission.done():
        await asyncio.sleep(0)
        by_turn.append(len(surveys))
    assert (len(surveys) >= 256, max(after - before for before, after in pairwise(by_turn))) == (True, 1)


async def test_filter_passes_such_a_pod_with_no_search(monkeypatch):
    searches, sim = calls_of(monkeypatch, Forecaster, "search"), Simulation()
    sim.add_node("n1")
    sim.put(*(objects.claim(f"c{n}", *WIDEST) for n in range(32)))
    sim.add_pending("p", 1, claims=[f"c{n}" for n in range(32)])
    assert (await sim.attempt("p", "n1"), searches) == (["n1"], [])


def test_a_tenant_that_has_used_the_worker_gives_way_to_one_that_waits():
    now = [0]
    turns = Turns(lambda: now[0])
    turns.charge("slow", 0.09)
    turns.charge("ordinary", 0.002)
    assert [turns.ask(name) for name in ("slow", "new", "ordinary", "slow")] == [True, True, True, False]
    turns.leave("ordinary")
    assert not turns.ask("slow")
    now[0] = 1  # The other has not come back.
    assert turns.ask("slow")


def test_the_worker_takes_no_request_out_of_turn(monkeypatch):
    monkeypatch.setattr(selector_worker, "_HEAD_START_SECONDS", 0)
    monkeypatch.setattr(selector_worker, "_WAITING_SECONDS", 600)
    worker, polls = SelectorWorker(), count()
    worker.match(["true"], DEVICES, lambda: False, "first")
    with pytest.raises(OutOfTime):
        worker.match(["false"], DEVICES, iter([False, True]).__next__, "second")
    with pytest.raises(OutOfTime):
        worker.match(["1 == 1"], DEVICES, lambda: next(polls) > 300, "first")
    assert worker.match(["false"], DEVICES, lambda: False, "second") == [False] * 3
    assert worker.match(["1 == 1"], DEVICES, lambda: False, "first") == [True] * 3


@pytest.mark.parametrize("signal", [9, 15, 27, 6], ids=["KILL", "TERM", "PROF", "ABRT"])
def test_answers_stay_with_their_questions_when_the_idle_child_is_killed(signal):
    worker, others = SelectorWorker(), set(psutil.Process().children())
    worker.match(["true"], DEVICES, lambda: False)
    (parent,) = set(psutil.Process().children()) - others
    (child,) = parent.children()
    child.send_signal(signal)
    child.wait()
    for n in range(3):
        only = f'device.attributes["{DRIVER}"].index == {n}'
        assert worker.match([only], DEVICES, lambda: False) == [index == n for index in range(3)]


@pytest.mark.parametrize("tag", ["map", "set", "omap", "pairs", "seq", "str", "null", "int", "merge"])
@pytest.mark.parametrize("value", ["[a]", "{a: b}", "a", "[[a, b]]"])
def test_any_tag_on_any_value_of_a_policy_is_read_or_refused(tag, value):
    with pytest.raises(Malformed):
        settings.parse_policy(f"drivers: !!{tag} {value}".encode())


async def test_a_policy_whose_reading_raises_leaves_the_last_in_force(monkeypatch, tmp_path):
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0)
    sim = Simulation()
    metrics = sim.context.metrics
    task = asyncio.create_task(reloading.follow_policy(tmp_path, lambda: 1 / 0, sim.cache, sim.readiness, metrics))
    while metrics.registry.get_sample_value("dra_extender_policy_valid") and not task.done():
        await asyncio.sleep(0)
    assert task.cancel()


def test_a_pool_that_a_new_policy_makes_raise_closes_its_node(monkeypatch):
    sim = Simulation()
    sim.add_node("n1")
    monkeypatch.setattr(inventory.Pool, "set_slices", lambda *_: 1 / 0)
    list(sim.cache.adopt(sim.policy))
    assert "the policy could not be applied" in str(sim.cache.ledger.node_infos["n1"].closed)


async def test_an_assumed_pod_that_cannot_be_parsed_does_not_end_the_sweep(monkeypatch):
    monkeypatch.setattr("extender.verbs.bind.CONFIRM_SECONDS", 0)
    sim = Simulation()
    sim.add_node("n1")
    for name in ("odd", "gone"):
        sim.add_pending(name, 1)
    sim.watch_paused = True
    assert [await sim.bind(name, "n1") for name in ("odd", "gone")] == ["", ""]
    sim.pod("odd")["spec"]["containers"], sim.now = 7, 1
    sim.delete("gone")
    task = asyncio.create_task(sim.binder.sweep())
    while "gone" in sim.cache.assumed_pods and not task.done():
        await asyncio.sleep(0)
    assert (task.cancel(), list(sim.cache.assumed_pods)) == (True, ["odd"])
