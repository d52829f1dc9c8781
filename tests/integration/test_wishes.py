"""With packing on, the real scheduler still grants a pod's own preferences."""

import asyncio

from tests.support.cluster import GPU

HOSTNAME = "kubernetes.io/hostname"


def prefers(kind, term):
    return {"affinity": {kind: {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, **term}]}}}


def about(app):
    return {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": app}}}


async def test_preferences_outrank_packing_which_decides_the_rest(cluster):
    async def node_of(name, **spec):
        return (await cluster.place(name, 1, templates=["gpus-1"], **spec))["spec"]["nodeName"]

    await cluster.gpu_nodes("n0", "n1", "n2", "n3", "n4")
    await cluster.start(policy={"scoring": {"pack": [GPU]}})
    assert [await node_of(f"first-{n}", labels={"app": "first"}) for n in range(3)] == ["n0"] * 3

    wanted = {"preference": {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": ["n3"]}]}}
    assert await node_of("on-n3", labels={"app": "db"}, **prefers("nodeAffinity", wanted)) == "n3"
    assert await node_of("near-db", **prefers("podAffinity", {"podAffinityTerm": about("db")})) == "n3"
    assert await node_of("not-first", **prefers("podAntiAffinity", {"podAffinityTerm": about("first")})) == "n3"

    spread = {"topologySpreadConstraints": [about("web") | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}]}
    burst = await asyncio.gather(*(node_of(f"web-{n}", labels={"app": "web"}, **spread) for n in range(4)))
    assert len(set(burst)) == 4
