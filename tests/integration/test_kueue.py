"""The set-up that the docs give for Kueue, with the real program.

KUEUE_ASSETS names a directory with the program `kueue`, its CRDs in `crds/`, and its webhooks in `webhooks.yaml`.
"""

import base64
import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

from extender.kube.errors import ApiError
from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from policy.model import kinds
from tests.integration.test_autoscalers import READY
from tests.integration.test_install import apply
from tests.support import chart, isolation
from tests.support.cluster import CPU, LABEL
from tests.support.sandbox import HOME

ASSETS = Path(os.environ.get("KUEUE_ASSETS", "/nonexistent"))
KUEUE = "kueue.x-k8s.io"
QUEUED = {f"{KUEUE}/queue-name": "q"}
PINNED = "example.com/pinned-cpus"
POOL = {"key": "dra-extender/pool", "effect": "NoSchedule"}

pytestmark = [
    pytest.mark.skipif(not (ASSETS / "kueue").is_file(), reason="KUEUE_ASSETS has no kueue"),
    pytest.mark.gates("workloads"),
]


async def start_kueue(cluster):
    """It reads its metrics' certificate from a fixed place, so it gets a mount namespace too."""
    sandbox, port = cluster.sandbox, cluster.sandbox.port()
    crds = [crd for path in sorted((ASSETS / "crds").glob("*.yaml")) for crd in chart.load(path.read_text())]
    for crd in crds:
        crd["spec"]["versions"] = [version for version in crd["spec"]["versions"] if version["storage"]]
    apply(cluster, crds, False)

    async def served():
        found = await cluster.api.find(f"/apis/{KUEUE}/v1beta2") or {}
        return {"workloads", "topologies"} <= {resource["name"] for resource in found.get("resources", ())}

    await until(served, "Kueue's CRDs to be served")
    (certs := sandbox.directory / "kueue-certs").mkdir()
    issued = sandbox.authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(certs / "tls.crt")
    issued.private_key_pem.write_to_path(certs / "tls.key")
    config = {"apiVersion": f"config.{KUEUE}/v1beta2", "kind": "Configuration", "namespace": HOME}
    config |= {"health": {"healthProbeBindAddress": "127.0.0.1:8081"}, "metrics": {"bindAddress": "127.0.0.1:8443"}}
    config |= {"webhook": {"host": "127.0.0.1", "port": isolation.SERVED, "certDir": str(certs)}}
    config |= {"leaderElection": {"leaderElect": False}, "internalCertManagement": {"enable": False}}
    config |= {"integrations": {"frameworks": ["batch/job", "pod"]}, "featureGates": {"VisibilityOnDemand": False}}
    config |= {"resources": {"deviceClassMappings": [{"name": PINNED, "deviceClassNames": [CPU]}]}}
    script = (
        'mount -t tmpfs none /etc && mkdir -p /etc/kueue/metrics && cp -r "$0" /etc/kueue/metrics/certs && exec "$@"'
    )
    argv = ["unshare", "--mount", "sh", "-c", script, certs, ASSETS / "kueue", f"--kubeconfig={sandbox.kubeconfig}"]
    argv += [f"--config={sandbox.write('kueue.yaml', json.dumps(config))}"]
    socket = sandbox.directory / "api.socket"
    outward, argv = await isolation.isolated(argv, int(sandbox.url.rpartition(":")[2]), socket)
    cluster.processes.append(process := sandbox.spawn("kueue", argv, {"PATH": os.environ["PATH"]}))
    registrations = chart.load((ASSETS / "webhooks.yaml").read_text())
    for registration in registrations:
        for hook in registration["webhooks"]:
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": base64.b64encode(sandbox.ca.read_bytes()).decode()}
    apply(cluster, registrations, False)
    return process, [outward, await isolation.inward(port, socket)]


@pytest.fixture
async def cluster(own_cluster):
    """Two nodes of 16 CPUs, in a pool with our taint."""
    await own_cluster.cpu_nodes("n1", "n2")
    for node in await own_cluster.all(kinds.NODE):
        await own_cluster.api.patch(path_of(node), {"spec": {"taints": [POOL]}})
        await own_cluster.set_status(node, READY)
    await own_cluster.create(objects.template("four", objects.request(CPU, 4)))
    await own_cluster.start()
    await own_cluster.start_webhook("--scheduler-name", HOME, "--route-all", "--pool-taint", POOL["key"])
    own_cluster.kueue, servers = await start_kueue(own_cluster)
    yield own_cluster
    for server in servers:
        server.close()


async def make_queue(cluster, cpus, topology):
    amounts = {"cpu": cpus, "memory": "100Gi", PINNED: 1000}
    resources = [{"name": name, "nominalQuota": amount} for name, amount in amounts.items()]
    groups = [{"coveredResources": list(amounts), "flavors": [{"name": "q", "resources": resources}]}]
    flavor = {"nodeLabels": LABEL, "tolerations": [POOL | {"operator": "Exists"}]}
    for where, kind, spec in (
        ("topologies", "Topology", {"levels": [{"nodeLabel": "kubernetes.io/hostname"}]}),
        ("resourceflavors", "ResourceFlavor", flavor | ({"topologyName": "q"} if topology else {})),
        ("clusterqueues", "ClusterQueue", {"namespaceSelector": {}, "resourceGroups": groups}),
        ("namespaces/default/localqueues", "LocalQueue", {"clusterQueue": "q"}),
    ):
        body = {"apiVersion": f"{KUEUE}/v1beta2", "kind": kind, "metadata": {"name": "q"}, "spec": spec}

        async def created(where=where, body=body):
            assert cluster.kueue.child.poll() is None, cluster.kueue.log.read_text()[-3000:]
            with suppress(ApiError):
                return await cluster.api.post(f"/apis/{KUEUE}/v1beta2/{where}", body)

        await until(created, f"the {kind} to be accepted")


def pod(name, cpu):
    return objects.pod(name, cpu, templates=["four"], scheduler=None, labels=QUEUED)


def job(name, cpu, count=1):
    template = {"spec": pod(name, cpu)["spec"] | {"restartPolicy": "Never"}}
    metadata = {"name": name, "namespace": "default", "labels": QUEUED}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {"parallelism": count, "template": template},
    }


@pytest.mark.parametrize(
    ("make", "cpu", "admitted"),
    [(pod, "100m", 4), (job, 4, 4), (job, "100m", 6)],
    ids=["pods", "jobs", "jobs-that-hide-it"],
)
async def test_a_queue_of_16_cpus_counts_claims_of_4_once(cluster, make, cpu, admitted):
    await make_queue(cluster, 16, topology=False)
    await cluster.create_all(make(f"w{n}", cpu) for n in range(6))

    async def decided():
        workloads = (await cluster.api.get(f"/apis/{KUEUE}/v1beta2/workloads"))["items"]
        conditions = [c for w in workloads for c in w.get("status", {}).get("conditions", [])]
        reserved = sum((c["type"], c["status"]) == ("QuotaReserved", "True") for c in conditions)
        full = any("insufficient unused quota" in c["message"] for c in conditions)
        return len(workloads) == 6 and reserved >= admitted and (full or reserved == 6) and reserved

    assert await until(decided, "Kueue to admit all, or to run out of quota") == admitted
    await cluster.running(admitted)


@pytest.mark.parametrize("made", [[pod(f"w{n}", "100m") for n in range(6)], [job("w", 4, 6)]], ids=["pods", "job"])
async def test_topology_aware_scheduling_puts_no_more_on_a_node_than_its_claims_allow(cluster, made):
    await make_queue(cluster, 64, topology=True)
    await cluster.create_all(made)
    pods = await cluster.running(6)
    assert all(p["spec"]["nodeSelector"]["kubernetes.io/hostname"] == p["spec"]["nodeName"] for p in pods)
