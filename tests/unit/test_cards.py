"""Which devices are one card, and what a fault of one of them means for the others."""

import pytest

from policy.devices import cards
from policy.model import slices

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
