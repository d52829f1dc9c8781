"""What a tenant can put in a pod or claim is read, or closes its node. It is never skipped, and never obeyed."""

import json
from itertools import count

import pytest

from extender.analysis import nodes
from extender.cache import selector_worker
from extender.kube import api, listing
from extender.sandbox import objects
from extender.telemetry import events
from policy.accounting import charges
from policy.devices.pools import OutOfTime
from policy.model import kinds, quantity
from policy.model.quantity import MAX_AMOUNT, NANO
from policy.model.slices import Device
from tests.support.builders import (
    COSTLY_SELECTORS,
    DRIVER,
    allocated,
    cpu_device,
    running,
    subject_claiming,
    with_devices,
)
from tests.support.simulation import Simulation

HOSTILE = "a\x1b[2J\x7f\x9b\u202eb\u2066\u200b\n"


@pytest.mark.parametrize(
    ("spelling", "amount"),
    [
        ("1e102", 10**102 * NANO),
        ("1e2147483647", MAX_AMOUNT),
        ("9" * 100_000, MAX_AMOUNT),
        ("1e-2147483647", 1),
        ("0." + "0" * 5000 + "1", 1),
        ("1." + "0" * 5000 + "1", NANO + 1),
        ("0" * 5000 + "2", 2 * NANO),
        ("0e999999", 0),
        ("1e+003", 1000 * NANO),
        ("1e-4294967293", 1000 * NANO),
        ("16Ei", (2**63 - 1) * NANO),
    ],
    ids=range(11),
)
def test_every_quantity_that_kubernetes_admits_is_read(spelling, amount):
    assert quantity.read({"cpu": spelling}, "cpu") == amount


def test_an_absurd_request_fills_its_node_and_a_negative_claim_earns_nothing(offline):
    assert "needs 1e102" in offline.explain(objects.node("n1"), objects.pod("subject", "1e102"))["message"]
    assert (
        offline.explain(objects.node("n1"), running("r", "1e999"), objects.pod("subject", 1))["reason"]
        == "Insufficient"
    )
    mapped = {"cpu": {"mapping": {"capacityKey": "c", "capacityMultiplier": "1"}}}
    device = objects.device(
        "d0", capacity={"c": {"value": "8"}}, allowMultipleAllocations=True, nodeAllocatableResources=mapped
    )
    credit = [allocated("credit", "d0", consumedCapacity={"c": "-8"}), running("r", 16, claims=["credit"])]
    assert offline.explain(*with_devices(device), *credit, objects.pod("subject", 1))["free"] == {"cpu": "0"}


def test_json_that_orjson_refuses_loses_only_its_deepest_values():
    line = '{"a": "]\\\\", "deep": ' + "[" * 5000 + '"["' + "]" * 5000 + ', "half": "\\ud800", "z": [1]}'
    document = api.decode(line.encode())
    assert (document["a"], document["z"], str(document["deep"])) == ("]\\", [1], "[" * 99 + "None" + "]" * 99)
    with pytest.raises(api.ApiError):
        api.decode(line.encode()[:3000])


def watched(sim, raw, deleted=False):
    kind = kinds.BY_NAME[raw["kind"]]
    listing.apply(kind, sim.cache.stores[kind.name], raw, lambda: None, deleted)


def closed(sim):
    return {
        name: info["closed"] for name, n in sim.cache.ledger.node_infos.items() if (info := nodes.describe(n))["closed"]
    }


@pytest.fixture
def sim():
    sim = Simulation()
    for node in ("n1", "n2"):
        sim.add_node(node)
    sim.add_running("r", "n1", 1)
    sim.add_pending("p", 1)
    return sim


@pytest.mark.parametrize(
    ("kind", "name", "part"),
    [
        ("Pod", "r", "containers"),
        ("ResourceClaim", "r", "devices"),
        ("Node", "n1", "taints"),
        ("ResourceSlice", f"n1-{DRIVER}", "devices"),
    ],
)
@pytest.mark.parametrize("deleted", [False, True])
async def test_an_unreadable_object_closes_its_node_until_it_is_read_or_gone(sim, kind, name, part, deleted):
    good = sim.objects[kind, name]
    watched(sim, good | {"spec": good.get("spec", {}) | {part: 7}})
    assert [(node, f"{name} cannot be read: {part}" in messages[0]) for node, messages in closed(sim).items()] == [
        ("n1", True)
    ]
    assert await sim.attempt("p", "n1", "n2") == ["n2"]
    watched(sim, good, deleted)
    assert closed(sim) == {}


def test_an_unreadable_pod_that_has_finished_closes_nothing(sim):
    watched(sim, running("done", "x", status={"phase": "Failed"}))
    assert closed(sim) == {}


def test_a_pod_whose_counting_raises_closes_its_node_and_no_other(sim, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(charges, "of_bound_pod", lambda *_: 1 / 0)
        sim.add_node("n1", 5)
        assert closed(sim) == {
            "n1": ["Pod default/r cannot be counted: ZeroDivisionError in dra-extender: see its log"]
        }
    sim.put(sim.pod("r"))
    assert closed(sim) == {}


def test_a_subscriber_that_raises_closes_the_node_and_hears_the_object_again(sim):
    calls = count()
    sim.cache.pods.changed.add(lambda old, new: 1 / next(calls))
    watched(sim, pod := running("new", 1, "n2"))
    assert list(closed(sim)) == ["n2"]
    watched(sim, pod)
    assert (closed(sim), next(calls)) == ({}, 2)


@pytest.mark.parametrize("expression", COSTLY_SELECTORS.values(), ids=COSTLY_SELECTORS)
def test_a_costly_selector_is_left_at_the_deadline_and_in_the_end_given_up(expression):
    worker, polls = selector_worker.shared(), count()
    devices = [Device(DRIVER, f"d{n}", {f"{DRIVER}/uuid": f"u{n}"}, {}) for n in range(3)]
    ordinary = f'device.attributes["{DRIVER}"].uuid != "u1"'
    assert worker.match([ordinary], devices, lambda: False) == [True, False, True]
    with pytest.raises(OutOfTime):
        worker.match([expression.replace("DRIVER", DRIVER)], devices, lambda: next(polls) > 20)
    assert worker.match([expression.replace("DRIVER", DRIVER), f"{ordinary} "], devices, lambda: False) == [
        None,
        False,
        None,
    ]


def test_explain_calls_a_costly_selector_uncertain_and_keeps_its_warning_out_of_the_json(offline):
    selector = COSTLY_SELECTORS["regex"].replace("DRIVER", DRIVER) + " "  # One that no other test has had stopped.
    request = objects.request(DRIVER, selectors=objects.selectors(selector))
    made = [*with_devices(cpu_device("d0", 1, {"uuid": "u"})), *subject_claiming(request)]
    result = offline.run("explain", "subject", "-o", "json", objects=made)
    (verdict,) = json.loads(result.stdout)["nodes"]
    assert (verdict["fits"], verdict["uncertain"]) == (True, "a selector cannot be evaluated")
    assert "a selector costs too much" in result.stderr


def test_json_and_events_hold_no_invisible_character(offline):
    result = offline.run("devices", "-o", "json", objects=with_devices(cpu_device("d0", 1, {"model": f"é{HOSTILE}"})))
    assert (result.stdout.replace("\n", "").isprintable(), "é" in result.stdout) == (True, True)
    assert json.loads(result.stdout)["devices"][0]["model"] == f"é{HOSTILE}"
    _, event = events.build({"namespace": "n", "name": "p", "uid": "u"}, "Reason", HOSTILE, warning=True)
    assert event["message"] == r"a\x1b[2J\x7f\x9b\u202eb\u2066\u200b\n"
