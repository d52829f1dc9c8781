"""Which devices are one card, and what a fault of one of them means for the others."""

import random

import pytest

from extender.analysis import device_names, devices
from extender.cache.cluster import Cluster
from extender.sandbox import objects
from policy.config import settings
from policy.devices import cards, withholding
from policy.devices.pools import DeviceUse, Pool
from policy.model import slices
from policy.model.slices import PoolId

DRIVER = "gpu.nvidia.com"


def part(name, counter_set=None, blocks=(), **attributes):
    counters = [{"counterSet": counter_set, "counters": {f"block-{n}": {"value": "1"} for n in blocks}}]
    return {
        "name": name,
        "attributes": {key: {"string": value} for key, value in attributes.items()},
        **({"consumesCounters": counters} if counter_set else {}),
    }


def raw_slice(name, devices=(), counter_sets=(), count=1):
    counters = [{"name": s, "counters": {f"block-{n}": {"value": "1"} for n in (0, 1)}} for s in counter_sets]
    pool = {"name": "n1", "generation": 1, "resourceSliceCount": count}
    spec = {"driver": DRIVER, "nodeName": "n1", "pool": pool, "devices": list(devices), "sharedCounters": counters}
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec}


def halved(card):
    return [part(card, card, (0, 1), uuid=f"GPU-{card}"), *(part(f"{card}{n}", card, [n]) for n in (0, 1))]


def cards_in(*raw):
    return cards.find_cards([slices.parse_slice(each) for each in raw])


@pytest.mark.parametrize(
    ("published", "want"),
    [
        pytest.param(
            [raw_slice("counters", counter_sets="ab"), raw_slice("devices", [*halved("a"), *halved("b"), part("c")])],
            [["a", "a0", "a1"], ["b", "b0", "b1"]],
            id="counters in a slice of their own",
        ),
        pytest.param(
            [raw_slice(name, [part(f"{name}{n}", "same", [n]) for n in (0, 1)], ["same"]) for name in "ab"],
            [["a0", "a1"], ["b0", "b1"]],
            id="each slice has its own set of one name, as in 1.34",
        ),
        pytest.param(
            [raw_slice("s", [part("a0", parentUUID="A"), part("b0", parentUUID="B"), part("a", uuid="A")])],
            [["a0", "a"], ["b0"]],
            id="parentUUID, with and without the parent",
        ),
        pytest.param([raw_slice("s", [part("a", uuid="A"), part("b", "missing", [0])])], [], id="no card"),
    ],
)
def test_devices_are_grouped_by_counters_and_parent(published, want):
    assert sorted(list(card.devices) for card in cards_in(*published)) == want


def test_a_card_overlaps_its_partitions_which_do_not_overlap_each_other():
    (card,) = cards_in(raw_slice("s", halved("a"), "a"))
    assert {name: (card.overlapping(name), card.share(name)) for name in card.devices} == {
        "a": (["a0", "a1"], 1),
        "a0": (["a"], 0.5),
        "a1": (["a"], 0.5),
    }


PROFILES = {"whole": "0123", "left": "01", "right": "23", "q0": "0", "q1": "1", "q2": "2", "q3": "3"}


def quartered(held=()):
    raw = raw_slice("s", [part(name, "card", blocks) for name, blocks in PROFILES.items()])
    raw["spec"]["sharedCounters"] = [{"name": "card", "counters": {f"block-{n}": {"value": "1"} for n in range(4)}}]
    pool = Pool(PoolId(DRIVER, "n1"), uses={name: (DeviceUse(("default", name), None),) for name in held})
    pool.set_slices([slices.parse_slice(raw)], ())
    return pool


def placeholders(broken, held=()):
    pool = quartered(held)
    return withholding.to_allocate(pool, broken, {other for name in broken for other in pool.overlapping(name)})


@pytest.mark.parametrize(
    ("broken", "held", "want"),
    [
        (["whole"], [], {"whole"}),
        (list(PROFILES), [], {"whole"}),
        (["whole"], ["q0"], {"q1", "q2", "q3"}),
        (["whole"], ["whole"], set()),
        (["q0"], [], {"q0"}),
        (["left"], ["q0"], {"q1"}),
    ],
)
def test_which_placeholders_are_allocated(broken, held, want):
    assert placeholders(broken, held) == want


def test_placeholders_overdraw_nothing_and_take_every_broken_block_and_no_other():
    def blocks(names):
        return [block for name in names for block in PROFILES[name]]

    chance = random.Random(0)
    for _ in range(200):
        broken, held = chance.sample(list(PROFILES), chance.randint(1, 3)), chance.sample(list(PROFILES), 2)
        held = held if len(set(blocks(held))) == len(blocks(held)) else held[:1]
        taken = blocks([*held, *placeholders(broken, held)])
        assert sorted(taken) == sorted({*blocks(held), *blocks(broken)}), (broken, held)


@pytest.mark.parametrize(
    ("published", "want"),
    [
        pytest.param(halved("a"), ["a"], id="the card"),
        pytest.param([part("a0", parentUUID="GPU-a")], ["gpu-a"], id="a card in no slice"),
        pytest.param(
            [part("a0", "a", [0], uuid="GPU-a"), part("a", "a", (0, 1), uuid="GPU-a")], ["a"], id="all have its UUID"
        ),
        pytest.param([part(f"a{n}", "a", [n], uuid="GPU-a") for n in (0, 1)], ["a0", "a1"], id="and it is in no slice"),
        pytest.param([part(name, uuid="GPU-a") for name in "xy"], [], id="two cards have it"),
    ],
)
def test_what_a_cards_uuid_names_and_that_other_names_are_reported(published, want):
    cluster = Cluster(settings.parse_policy(b"version: 1"))
    cluster.slices.put("s", slices.parse_slice(raw_slice("s", published, "a")))
    named, _, problems = device_names.choose(
        cluster.inventory, devices.describe_all(cluster), ["gone", "gpu-A"], ["n9"], None
    )
    assert ([device.name for device in named], len(problems)) == (want, 2 if want else 3)


@pytest.mark.parametrize(("tainted", "picked"), [("a", "b"), ("a0", "a1")])
def test_explain_foresees_that_what_overlaps_a_tainted_device_is_withheld(offline, tainted, picked):
    xid = {"taints": [{"key": "xid", "effect": "NoSchedule"}]}
    published = [device | (xid if device["name"] == tainted else {}) for device in (*halved("a"), *halved("b"))]
    made = [objects.node("n1"), objects.device_class(DRIVER), raw_slice("s", published, "ab")]
    found = offline.explain(*made, objects.claim("c", objects.request(DRIVER)), objects.pod("subject", claims=["c"]))
    assert [device["device"] for device in found["devices"]] == [picked]
