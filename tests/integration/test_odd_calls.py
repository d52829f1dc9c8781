"""Odd requests get a 4xx that names the cause, or an answer. Never a 500, and never a traceback in the log."""

import json
import random
from collections import Counter

from extender.sandbox import objects
from tests.support.builders import sample
from tests.support.mutations import mutate


async def post(cluster, verb, body):
    async with cluster.http.post(f"{cluster.extender.url}/{verb}", data=body) as response:
        return response.status, await response.json()


async def test_bad_requests_name_their_cause(cluster):
    await cluster.start_extender()
    pod = objects.pod("p", 1)
    cases = [
        ("filter", "{", "the body is not valid JSON"),
        ("filter", "[]", "the body: expected an object, got a list"),
        ("filter", json.dumps({"NodeNames": []}), "Pod: is required"),
        ("filter", json.dumps({"Pod": pod, "NodeNames": "n1"}), "NodeNames: expected a list, got 'n1'"),
        ("prioritize", json.dumps({"Pod": pod, "NodeNames": [1]}), "NodeNames: expected a list of strings"),
        ("prioritize", json.dumps({"Pod": objects.pod("p", "x"), "NodeNames": []}), "Pod: cpu: expected a quantity"),
        ("bind", json.dumps({"PodNamespace": "default", "PodName": "../x"}), "PodName: expected a Kubernetes name"),
        ("preempt", json.dumps({"Pod": pod, "NodeNameToMetaVictims": []}), "NodeNameToMetaVictims: expected an object"),
    ]
    for verb, body, cause in cases:
        status, reply = await post(cluster, verb, body)
        assert (status, reply["Error"][: len(cause)]) == (400, cause)
    assert (
        "ResourceClaim default/absent does not exist"
        in (await cluster.filter(objects.pod("p", claims=["absent"]), "n1"))["Error"]
    )


async def test_seeded_odd_requests(cluster):
    await cluster.cpu_nodes("n1")
    real = await cluster.allocated_pod("real", "n1", [0])
    await cluster.start_extender(policy={"quota": {"enforce": True}})
    chance, statuses = random.Random(0), Counter()
    pods = [real, objects.pod("plain", 20, priority=9), sample("nvidia-gpu")[-1], sample("dra-memory")[-1]]
    for _ in range(3000):
        pod = chance.choice(pods)
        verb, body = chance.choice(
            [
                (chance.choice(["filter", "prioritize"]), {"Pod": pod, "NodeNames": ["n1", "absent"]}),
                (chance.choice(["filter", "prioritize"]), {"Pod": pod, "Nodes": {"items": [objects.node("new")]}}),
                (
                    "preempt",
                    {"Pod": pod, "NodeNameToMetaVictims": {"n1": {"Pods": [{"UID": "u"}], "NumPDBViolations": 0}}},
                ),
                (
                    "bind",
                    {"PodName": "real", "PodNamespace": "default", "PodUID": real["metadata"]["uid"], "Node": "n1"},
                ),
            ]
        )
        status, reply = await post(cluster, verb, json.dumps(mutate(body, chance)))
        assert "see its log" not in str(reply)
        statuses[status] += 1
    assert statuses.keys() == {200, 400}
