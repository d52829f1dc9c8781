"""What the commands make of the scheduler's other filters. tests/integration compares the filters themselves."""

import pytest

from extender.sandbox import objects
from tests.support import storage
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


TRACKS_CAPACITY = {"kind": "CSIDriver", "metadata": {"name": storage.DRIVER}, "spec": {"storageCapacity": True}}
DATA = storage.using("data")
IN_DOUBT = {
    "claims-not-read": ([], DATA, "volume claims, which were not read"),
    "volumes-not-read": (storage.bound("data")[1:], DATA, "volumes, which were not read"),
    "classes-not-read": (storage.unbound("data")[1:], DATA, "volumes whose StorageClass is not known"),
    "made-by-hand": (
        storage.unbound("data", provisioner="kubernetes.io/no-provisioner"),
        DATA,
        "which existing volume",
    ),
    "capacity": ([*storage.unbound("data"), TRACKS_CAPACITY], DATA, "the storage capacity"),
    "inline-disk": ([], {"volumes": [{"name": "v", "iscsi": {"iqn": "x"}}]}, "disks that the pod names"),
    "namespaces-not-read": ([], apart(namespaceSelector={"matchLabels": {"a": "b"}}), "namespaces' labels"),
}


@pytest.mark.parametrize(("others", "spec", "doubt"), IN_DOUBT.values(), ids=IN_DOUBT)
def test_we_evict_nobody_where_we_cannot_tell(offline, others, spec, doubt):
    subject = objects.pod("subject", 4, priority=5, **spec)
    verdict = offline.explain(objects.node("n1", 4), running("low", 4), *others, subject)
    assert (verdict["preemption"], f"we cannot check {doubt}" in verdict["noPreemption"]) == (None, True)


OLD_DISK = storage.bound("old", csi=None, awsElasticBlockStore={"volumeID": "vol-1"})
ONE_DISK = [storage.attach_limit("n1", 1), running("stays", priority=9, **storage.using("old")), *OLD_DISK]
VOLUME_CASES = {
    "bound": (storage.bound("data"), None),
    "to-be-made": (storage.unbound("data", ["a"]), None),
    "to-be-made-elsewhere": (storage.unbound("data", ["b"]), "VolumeBinding"),
    "lost": ([storage.bound("data")[0], storage.bound("data")[1] | {"status": {"phase": "Lost"}}], "VolumeBinding"),
    "not-bound-yet": ([storage.bound("data")[0], storage.claim("data", volumeName="data")], "VolumeBinding"),
    "its-volume-is-gone": ([storage.bound("data")[1], *storage.bound("other")], "VolumeBinding"),
    "its-class-is-gone": ([storage.claim("data", "gone"), *storage.unbound("other")], "VolumeBinding"),
    "no-class": ([storage.claim("data")], "VolumeBinding"),
    "an-in-tree-disk-is-attached": ([*storage.bound("data"), *ONE_DISK], "NodeVolumeLimits"),
    "an-in-tree-class": (
        [*storage.unbound("data", provisioner="kubernetes.io/aws-ebs"), *ONE_DISK],
        "NodeVolumeLimits",
    ),
}


@pytest.mark.parametrize(("others", "excluded"), VOLUME_CASES.values(), ids=VOLUME_CASES)
def test_nor_where_a_volume_would_keep_the_pod_out(offline, others, excluded):
    cluster = [objects.node("n1", 4, labels={storage.ZONE: "a"}), running("low", 4), *others]
    verdict = offline.explain(*cluster, objects.pod("subject", 4, priority=5, **DATA))
    assert (verdict["excludedBy"], verdict["preemption"] is None) == (excluded, bool(excluded))


@pytest.mark.parametrize(("offered", "victims"), [(True, ["other"]), (False, [])], ids=["offered", "not-offered"])
async def test_we_take_the_schedulers_word_for_what_we_cannot_check_but_still_check_the_rest(offered, victims):
    sim = Simulation()
    sim.add_node("n1")
    sim.add_running("needed", "n1", 2, 1, labels=WEB)
    sim.add_running("other", "n1", 2, 2)
    sim.put(*storage.unbound("data"), TRACKS_CAPACITY)
    term = {"topologyKey": HOST, "labelSelector": {"matchLabels": WEB}}
    sim.add_pending("high", 2, 9, affinity={"podAffinity": {REQUIRED: [term]}}, **DATA)
    await sim.attempt("high", *(["n1"] if offered else (f"unknown-{n}" for n in range(100))))
    await sim.run(5)
    assert sim.terminating() == victims


def test_which_of_two_pods_drain_check_strands_does_not_depend_on_their_names(offline):
    nodes = [objects.node("n0", 8), objects.node("n1", 4, labels={"zone": "a", "rack": "x"})]
    stranded = set()
    for names in ("ab", "ba"):
        selectors = dict(zip(names, ({"zone": "a"}, {"rack": "x"}), strict=True))
        pods = [running(name, 4, "n0", nodeSelector=selector) for name, selector in selectors.items()]
        (entry,) = offline.json("drain-check", "n0", objects=[*nodes, *pods])["stranded"]
        stranded.update(selectors[entry["pod"][-1]])
    assert len(stranded) == 1


def test_drain_check_gives_the_same_answer_whatever_the_pods_are_called(offline):
    """The nodes that are left have room for both, but only if the pod that must be in zone b gets the node there."""
    nodes = [objects.node(f"n{n}", 4 if n else 8, labels={"zone": zone}) for n, zone in enumerate("bba")]
    for choosy, easy in ("ab", "ba"):
        pods = [running(choosy, 4, "n0", nodeSelector={"zone": "b"}), running(easy, 4, "n0")]
        report = offline.json("drain-check", "n0", objects=[*nodes, *pods])
        assert {move["pod"]: move["to"] for move in report["moves"]} == {
            f"default/{choosy}": "n1",
            f"default/{easy}": "n2",
        }
