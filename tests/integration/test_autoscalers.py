"""cluster-autoscaler, Karpenter and gang scheduling, each with and without the webhook.

AUTOSCALER_ASSETS names a directory with the programs `cluster-autoscaler` and `karpenter`, each with its kwok
provider, and with Karpenter's CRDs in `crds/`. The test plays the kubelets.
"""

import asyncio
import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

from extender.kube.errors import ApiError
from extender.sandbox import objects
from extender.sandbox.client import until
from policy.model import kinds
from tests.integration.test_install import apply
from tests.support import chart, gangs
from tests.support.cluster import CPU
from tests.support.isolation import isolated
from tests.support.sandbox import HOME, MINOR

ASSETS = Path(os.environ.get("AUTOSCALER_ASSETS", "/nonexistent"))
READY = {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}]}
DEVICES = [objects.device(f"cpudev{n:03}") for n in range(16)]
MORE_DEVICES = [objects.device(f"cpudev{n:03}") for n in range(32)]
DECIDING_SECONDS = 20
"""Many times what either autoscaler takes to act."""

pytestmark = pytest.mark.skipif(
    MINOR < 36, reason="needs Kubernetes 1.36: see KUBEBUILDER_ASSETS and SANDBOX_KUBERNETES"
)
both_ways = pytest.mark.parametrize("webhook", [True, False], ids=["mirrored", "claims-only"])


def needs(program):
    return pytest.mark.skipif(not (ASSETS / program).is_file(), reason=f"AUTOSCALER_ASSETS has no {program}")


def group_node(name):
    node = objects.node(name, labels={"group": "g"})
    node["metadata"]["annotations"] = {"kwok.x-k8s.io/node": "fake", "cluster-autoscaler.kwok.nodegroup/name": "g"}
    return node | {"spec": {"providerID": f"kwok:{name}"}, "status": node["status"] | READY}


async def play_kubelets(cluster):
    known = set()
    while True:
        with suppress(ApiError):
            for node in await cluster.all(kinds.NODE):
                if (name := node["metadata"]["name"]) not in known:
                    await cluster.ensure(objects.resource_slice(name, CPU, DEVICES))
                    await cluster.set_status(node, READY)
                    known.add(name)
            for pod in await cluster.pods():
                if "deletionTimestamp" in pod["metadata"]:
                    await cluster.delete(pod)
                elif pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
                    await cluster.run(pod)
        await asyncio.sleep(0.3)


@pytest.fixture
async def cluster(own_cluster, webhook):
    await own_cluster.create(objects.device_class(CPU))
    await own_cluster.start()
    if webhook:
        await own_cluster.start_webhook()
    kubelets = asyncio.create_task(play_kubelets(own_cluster))
    yield own_cluster
    kubelets.cancel()


async def add(cluster, name, cpu=0, claimed=0, **more):
    """With no selector, so that a new node will do."""
    await cluster.add(name, cpu, claimed, **({"nodeSelector": {}, "tolerations": []} | more))


async def node_names(cluster):
    return sorted(node["metadata"]["name"] for node in await cluster.all(kinds.NODE))


async def start_cluster_autoscaler(cluster, *flags):
    config = {"apiVersion": "v1alpha1", "readNodesFrom": "configmap", "nodegroups": {"fromNodeLabelKey": "group"}}
    config |= {"nodes": {"skipTaint": True}, "configmap": {"name": "kwok-provider-templates"}}
    templates = {"apiVersion": "v1", "kind": "List", "items": [group_node("template")]}
    for name, data in {"config": config, "templates": templates}.items():
        metadata = {"name": f"kwok-provider-{name}", "namespace": HOME}
        await cluster.create(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {name: json.dumps(data)}}
        )
    kubeconfig, address = str(cluster.sandbox.kubeconfig), f"127.0.0.1:{cluster.sandbox.port()}"
    argv = [
        ASSETS / "cluster-autoscaler",
        "--cloud-provider=kwok",
        f"--address={address}",
        f"--kubeconfig={kubeconfig}",
    ]
    argv += [f"--namespace={HOME}", "--leader-elect=false", "--scan-interval=1s", "--v=4", *flags]
    environment = {"KUBECONFIG": kubeconfig, "KWOK_PROVIDER_MODE": "local", "POD_NAMESPACE": HOME}
    cluster.processes.append(process := cluster.sandbox.spawn("cluster-autoscaler", argv, environment))

    async def looping():
        assert process.child.poll() is None, process.log.read_text()[-3000:]
        return "Starting main loop" in process.log.read_text()

    await until(looping, "cluster-autoscaler's first loop")


async def start_karpenter(cluster):
    apply(
        cluster,
        [crd for path in sorted((ASSETS / "crds").glob("*.yaml")) for crd in chart.load(path.read_text())],
        False,
    )
    node_class = {"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass", "metadata": {"name": "default"}}
    reference = {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "default"}
    requirements = [{"key": "karpenter.kwok.sh/instance-cpu", "operator": "In", "values": ["16"]}]
    spec = {"template": {"spec": {"nodeClassRef": reference, "requirements": requirements}}}
    pool = {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "default"}, "spec": spec}

    async def created():
        with suppress(ApiError):
            await cluster.ensure(node_class)
            return await cluster.create(pool)

    await until(created, "Karpenter's CRDs to be served")
    port = int(cluster.sandbox.url.rpartition(":")[2])
    server, argv = await isolated([ASSETS / "karpenter"], port, cluster.sandbox.directory / "api.socket")
    environment = {"KUBECONFIG": str(cluster.sandbox.kubeconfig), "PATH": os.environ["PATH"], "SYSTEM_NAMESPACE": HOME}
    environment |= {"DISABLE_LEADER_ELECTION": "true", "IGNORE_DRA_REQUESTS": "false"}
    cluster.processes.append(process := cluster.sandbox.spawn("karpenter", argv, environment))

    async def pool_is_ready():
        assert process.child.poll() is None, process.log.read_text()[-3000:]
        status = (await cluster.api.get("/apis/karpenter.sh/v1/nodepools/default")).get("status", {})
        return ("Ready", "True") in [(c["type"], c["status"]) for c in status.get("conditions", [])]

    await until(pool_is_ready, "the NodePool to be ready")
    return server


@both_ways
@pytest.mark.parametrize(
    "start",
    [
        pytest.param(start_cluster_autoscaler, marks=needs("cluster-autoscaler")),
        pytest.param(start_karpenter, marks=needs("karpenter")),
    ],
)
async def test_a_node_is_added_for_pods_that_claims_keep_out(cluster, webhook, start):
    await cluster.create(group_node("seed"))
    for n in range(5):
        await add(cluster, f"claim-{n}", claimed=3)
        await cluster.bound(f"claim-{n}")
    server = await start(cluster)
    plain = [f"plain-{n}" for n in range(3)]
    await asyncio.gather(*(add(cluster, name, 4) for name in plain))
    for name in plain if webhook else ():
        await cluster.bound(name, seconds=120)
    await asyncio.sleep(DECIDING_SECONDS)
    assert (len(await node_names(cluster)), await cluster.waiting()) == ((2, []) if webhook else (1, plain))
    if server:
        server.close()


@both_ways
@needs("cluster-autoscaler")
async def test_a_node_is_not_removed_for_room_that_claims_have_taken(cluster, webhook):
    await cluster.create(group_node("claimed"))
    await add(cluster, "claimer", claimed=16)
    await cluster.bound("claimer")
    await cluster.create(group_node("plain"))
    pod = objects.pod("plain", 4)
    pod["metadata"]["annotations"] = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
    await cluster.create(pod)
    await cluster.bound("plain")
    eager = (
        "scale-down-unneeded-time",
        "scale-down-delay-after-add",
        "node-delete-delay-after-taint",
        "unremovable-node-recheck-timeout",
    )
    await start_cluster_autoscaler(cluster, *(f"--{flag}=1s" for flag in eager))

    async def removed():
        return await node_names(cluster) == ["claimed"]

    if webhook:
        await asyncio.sleep(2 * DECIDING_SECONDS)
        assert (await node_names(cluster), len(await cluster.pods())) == (["claimed", "plain"], 2)
    else:
        await until(removed, "the node to be removed", 2 * DECIDING_SECONDS)


@pytest.mark.parametrize("webhook", [True])
@pytest.mark.parametrize("fitting", [0, 2], ids=["none-fits", "some-fit"])
@pytest.mark.parametrize("need", [{"cpu": 8}, {"templates": ["cpus-8"]}], ids=["requested", "claimed"])
@needs("cluster-autoscaler")
async def test_nodes_are_added_for_a_waiting_gang_and_it_starts(cluster, need, fitting):
    """A node has room for two members."""
    await cluster.create(group_node("seed"))
    await add(cluster, "resident", claimed=0 if fitting else 16)
    await cluster.bound("resident")
    members = [f"member-{n}" for n in range(6)]
    await cluster.ensure(objects.template("cpus-8", objects.request(CPU, 8)))
    await cluster.create_all(gangs.member(name, size="6", labels={gangs.GANG: "g"}, **need) for name in members)
    await cluster.all_tried()
    assert await cluster.waiting() == members
    await start_cluster_autoscaler(cluster)
    for name in members:
        await cluster.bound(name, seconds=120)
    assert len(await node_names(cluster)) == 1 + (6 - fitting) // 2


@both_ways
@pytest.mark.gates("gangs")
async def test_a_gang_of_10_where_8_fit_does_not_start_or_block_a_gang_of_6(cluster):
    await cluster.create_all(objects.resource_slice(name, CPU, MORE_DEVICES) for name in ("n1", "n2"))
    await cluster.create_all(objects.node(name) for name in ("n1", "n2"))
    for gang, size in (("ten", 10), ("six", 6)):
        spec = {"schedulingPolicy": {"gang": {"minCount": size}}}
        metadata = {"name": gang, "namespace": "default"}
        await cluster.create(
            {"apiVersion": "scheduling.k8s.io/v1alpha2", "kind": "PodGroup", "metadata": metadata, "spec": spec}
        )
        for n in range(size):
            await add(cluster, f"{gang}-{n}", claimed=4, schedulingGroup={"podGroupName": gang})
    for n in range(6):
        await cluster.bound(f"six-{n}")
    assert await cluster.waiting() == [f"ten-{n}" for n in range(10)]
