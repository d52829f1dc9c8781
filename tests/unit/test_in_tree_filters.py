"""What the commands make of the scheduler's other filters. tests/integration compares the filters themselves."""

import pytest

from extender.sandbox import objects
from tests.support.builders import running
from tests.support.simulation import Simulation

REQUIRED, HOST = "requiredDuringSchedulingIgnoredDuringExecution", "kubernetes.io/hostname"
WEB = {"app": "web"}
NODES = [objects.node(f"n{n}", 4, labels={"zone": "ab"[n > 0]}) for n in range(3)]
VOLUMES = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}
ZONE_A = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}]}
STORAGE = [
    {"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": {"volumeName": "pv"}},
    {"kind": "PersistentVolume", "metadata": {"name": "pv"}, "spec": {"nodeAffinity": {"required": ZONE_A}}},
]


def apart(key=HOST, **more):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": WEB}, **more}
    return {"labels": WEB, "affinity": {"podAntiAffinity": {REQUIRED: [term]}}}


def spread(**more):
    rule = {"topologyKey": "zone", "maxSkew": 1, "labelSelector": {"matchLabels": WEB}, **more}
    return {"labels": WEB, "topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule", **rule}]}


PORT = {"hostNetwork": True, "containers": [{"name": "app", "ports": [{"containerPort": "80"}]}]}
NEW_REVISION = apart(matchLabelKeys=["revision"]) | {"labels": WEB | {"revision": "2"}}


@pytest.mark.parametrize(
    ("others", "spec", "excluded", "room", "left_out"),
    [
        ([], {}, [None] * 3, 12, 0),
        ([running("r", node="n1", labels=WEB)], apart(), [None, "InterPodAffinity", None], 2, 0),
        ([running("r", node="n1", **apart("zone"))], {"labels": WEB}, [None, *["InterPodAffinity"] * 2], 4, 0),
        ([running("r", node="n1", labels=WEB | {"revision": "1"})], NEW_REVISION, [None] * 3, 3, 0),
        ([], apart(namespaceSelector={"matchLabels": {"a": "b"}}), [None] * 3, 12, 1),
        ([running("r", node="n0", labels=WEB)], spread(), ["PodTopologySpread", None, None], 10, 0),
        ([running("r", node="n2", **PORT)], PORT, [None, None, "NodePorts"], 2, 0),
        (STORAGE, VOLUMES, [None, *["VolumeBinding"] * 2], 4, 0),
        ([], VOLUMES, [None] * 3, 12, 1),
    ],
    ids=["none", "own", "others", "label-keys", "unseen-namespaces", "spread", "port", "volume", "unseen-volume"],
)
def test_explain(offline, others, spec, excluded, room, left_out):
    report = offline.json("explain", "subject", objects=[*NODES, *others, objects.pod("subject", 1, **spec)])
    assert ([node["excludedBy"] for node in report["nodes"]], report["room"]) == (excluded, room)
    assert (len(report["notModelled"]), all(node["eligible"] for node in report["nodes"])) == (left_out, True)


def test_a_pod_that_anti_affinity_keeps_out_fits_nowhere_and_cannot_be_drained(offline):
    cluster = [*NODES, *(running(f"r{n}", node=f"n{n}", **apart()) for n in range(3))]
    result = offline.run("explain", "subject", objects=[*cluster, objects.pod("subject", 1, **apart())])
    assert (result.exit_code, "fits 0 of 3" in result.stdout, "Not checked" in result.stdout) == (1, True, False)
    (stranded,) = offline.json("drain-check", "n0", objects=cluster)["stranded"]
    assert [cause.partition(":")[0] for cause in stranded["causes"]] == ["InterPodAffinity"]


async def test_waking_passes_over_such_a_node_until_the_other_pod_has_gone():
    sim = Simulation()
    sim.put(*NODES, running("r", 4, node="n1", labels=WEB), running("full", 4, node="n0"))
    sim.put(objects.node("n1", 1, labels={"zone": "b"}))
    sim.add_pending("p", 2, **apart("zone"))
    await sim.attempt("p", *(f"unknown-{n}" for n in range(100)))
    await sim.run(60)
    assert sim.writes == []
    sim.delete("r")
    await sim.run(31)
    assert sim.writes[0] == ("p", {"nominatedNodeName": "n2"})
