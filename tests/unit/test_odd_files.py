"""Odd input gets an answer or one line, never a traceback: the runner lets any exception through."""

import json
import random

import pytest
import yaml

from extender.sandbox import objects
from tests.support.builders import DATA, sample
from tests.support.cluster import budget, quota
from tests.support.mutations import mutate
from tests.unit.test_workloads import MEMBERS

SAMPLES = {"dra-cpu-grouped": "solver", "dra-memory": "router", "example-gpu": "render", "nvidia-gpu": "trainer"}
CASES = json.loads((DATA / "accounting.json").read_text())
LIMITS = [quota("q", {"cpu": "9"}, "default", scopes=["NotBestEffort"]), budget("b", {"a": "b"})]


def check(result):
    assert result.exit_code in (0, 1) or (result.exit_code, result.stderr.count("\n")) == (2, 1), result.output
    return result.exit_code


@pytest.mark.parametrize("seed", range(4))
def test_odd_manifests(offline, seed):
    chance, codes = random.Random(seed), set()
    clusters = [(sample(name), pod) for name, pod in SAMPLES.items()] * 5 + [(c["objects"], "subject") for c in CASES]
    for _ in range(250):
        cluster, pod = chance.choice(clusters)
        command = chance.choice([["explain", pod], ["explain", pod], ["nodes"], ["devices"]])
        form = chance.choice(["table", "json"])
        codes.add(
            check(
                offline.run(
                    *command, "-o", form, objects=mutate(cluster + LIMITS, chance), policy={"quota": {"enforce": True}}
                )
            )
        )
    assert codes == {0, 1, 2}


def test_odd_workloads(offline):
    chance, codes = random.Random(0), set()
    for raw, _, _ in list(MEMBERS.values()) * 30:
        cluster = [objects.node("n1"), *mutate([raw], chance)]
        codes.add(check(offline.run("explain", f"{raw['kind']}/w", objects=cluster)))
    assert {0, 2} <= codes


def test_odd_policies_and_damaged_bytes(offline):
    chance, codes = random.Random(0), set()
    text = (DATA / "policy.yaml").read_bytes()
    for _ in range(200):
        at = chance.randrange(len(text))
        damaged = text[:at] + bytes([chance.choice(b"!&*:{[|>%\"'\t\x00\xff")]) + text[at + chance.randrange(3) :]
        content = chance.choice([damaged, json.dumps(mutate(yaml.safe_load(text), chance)).encode()])
        codes.add(check(offline.run("nodes", objects=sample("example-cpu"), policy=content)))
    assert codes == {0, 2}
