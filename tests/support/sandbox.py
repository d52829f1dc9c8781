"""A sandbox as one test sees it: with its own extenders, schedulers and proxies."""

import asyncio
import json
import os
import ssl
import time
from contextlib import asynccontextmanager
from unittest import mock

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from extender.kube import api as calls
from extender.kube.pods import BINDING_SECONDS
from extender.sandbox import binaries, objects
from extender.sandbox.client import path_of, until
from extender.sandbox.plane import Sandbox
from extender.verbs import configuration
from policy.queue import backoff
from tests.support import chart, forking
from tests.support.cluster import CPU, ClusterClient, shared_objects
from tests.support.proxy import Proxy

VERSION = os.environ.get("SANDBOX_KUBERNETES", binaries.DEFAULT_VERSION)
MINOR = int(VERSION.split(".")[1])
HOME = "dra-extender"
STOCK = "default-scheduler"
READY_LEASE = f"{HOME}/{HOME}-ready"
LEAST_PRIVILEGED = "extender-only"
"""A service account with the extender's roles, and none of the scheduler's."""

TAINT_RULES = "v1alpha3" if MINOR < 36 else "v1beta2" if MINOR == 36 else "v1"
"""The version of DeviceTaintRule that the scheduler reads."""
ADDED_GATES = os.environ.get("SANDBOX_GATES", "").split()
"""Gates to turn on in every profile."""
GATE = "DRANodeAllocatableResources"
GATE_ON = GATE in ADDED_GATES
"""The API server then keeps the statuses that we write, and the scheduler counts them before it calls us."""
SHORT_OF_CPU = "Insufficient cpu" if GATE_ON else "Insufficient cpu, counting claims"

_BETA = ["DRAConsumableCapacity", "DRADeviceTaints", "DRAPartitionableDevices", "DRAExtendedResource"]
_BETA += ["ResourceHealthStatus", *(["DRADeviceTaintRules"] if MINOR > 34 else [])]
_GANGS = ["GenericWorkload", "GangScheduling", "DRAWorkloadResourceClaims"]


class FrugalSandbox(Sandbox):
    """It starts our own commands as forks, and keeps the servers' idle threads from spinning."""

    def spawn(self, name, argv, env=None):
        if list(argv[: len(forking.COMMAND)]) == forking.COMMAND:
            process = forking.ForkedProcess(list(map(str, argv)), self.write(f"{name}.log", ""))
            self._cleanup.callback(process.kill)
            return process
        one_thread = name in ("etcd", "kube-apiserver", "kube-controller-manager")
        return super().spawn(name, argv, os.environ | {"GOMAXPROCS": "1"} if one_thread else env)


def new_sandbox(profile, flags=()):
    """`default` has no gate set. `beta` has what 1.37 has on by default."""
    gates, apis = {
        "default": ([], ""),
        "health": (["ResourceHealthStatus"], ""),
        "beta": (_BETA, f"resource.k8s.io/{TAINT_RULES}=true" if MINOR < 37 else ""),
        "workloads": ([], ""),
        "attaching": (["DRADeviceBindingConditions", "DRAResourceClaimDeviceStatus"], ""),
        "gangs": (_GANGS, "scheduling.k8s.io/v1alpha2=true"),
        "all-gang-gates": (
            [*_GANGS, "WorkloadAwarePreemption", "TopologyAwareWorkloadScheduling"],
            "scheduling.k8s.io/v1alpha2=true",
        ),
        "gate": ([GATE], ""),
        "mutating": (["MutatingAdmissionPolicy"], "admissionregistration.k8s.io/v1beta1=true"),
    }[profile]
    flags = [*flags, f"--runtime-config={apis}"] if apis else flags
    controllers = () if profile == "default" else ("deployment", "replicaset", "job")
    return FrugalSandbox(VERSION, ",".join(f"{gate}=true" for gate in {*gates, *ADDED_GATES}), flags, controllers)


class SandboxCluster(ClusterClient):
    def __init__(self, api, sandbox):
        super().__init__(api)
        self.sandbox = sandbox
        self.http = aiohttp.ClientSession()
        self.processes, self.extenders, self.proxies, self.webhooks = [], [], [], []

    async def install_permissions(self):
        """Installs the shipped permissions."""
        account = {"kind": "ServiceAccount", "name": LEAST_PRIVILEGED, "namespace": HOME}
        for obj in (*shared_objects(), *chart.installed()):
            if obj["kind"].endswith("RoleBinding") and obj["metadata"]["name"] == HOME:
                obj["subjects"].append(account)
            if obj["kind"] != "Deployment":  # Its pods would be placed among the test's.
                await self.create(obj)
        await self.create({"apiVersion": "v1", "kind": account.pop("kind"), "metadata": account})

    async def close(self):
        for registered in self.webhooks:
            await self.delete(registered)
        for process in self.processes:
            process.kill()
        for proxy in self.proxies:
            await proxy.stop()
        await self.http.close()
        for extender in self.extenders:
            log = extender.process.log.read_text()
            lines = log.splitlines()
            print(*[line for line in lines if '"listed"' not in line][-15:], sep="\n")
            assert not [line for line in lines if "Traceback" in line][:1]

    async def token(self, account=LEAST_PRIVILEGED):
        where = f"/api/v1/namespaces/{HOME}/serviceaccounts/{account}/token"
        return (await self.api.post(where, {"spec": {}}))["status"]["token"]

    async def proxy(self):
        self.proxies.append(proxy := Proxy(self.sandbox))
        await proxy.start()
        return proxy

    async def start_extender(self, *flags, policy=None, proxy=None, ready=True, user=None):
        if policy is not None:
            self.policy_file = self.sandbox.write("policy.yaml", json.dumps({"version": 1, **policy}))
            flags = (*flags, "--policy", self.policy_file)
        user = user or {"token": await self.token()}
        kubeconfig = self.sandbox.write_kubeconfig(user, proxy.url if proxy else "", HOME)
        # A test's first extender has no predecessor whose Bindings it would have to wait for. A restart does wait.
        early = {} if self.extenders else {"extender.cli.main.STARTED": time.monotonic() - BINDING_SECONDS}
        with mock.patch.dict(forking.CONSTANTS, early):
            self.extender = self.sandbox.start_extender(*flags, kubeconfig=kubeconfig)
        self.extenders.append(self.extender)
        self.processes.append(self.extender.process)
        if ready:
            await self.ready()
        return self.extender

    async def start_webhook(self, *flags, policy=None, proxy=None, namespace="default", kubeconfig=None):
        """For one namespace, or all if that is empty. Returns once the API server calls it."""
        if policy is not None:
            flags = (*flags, "--policy", self.sandbox.write("policy.yaml", json.dumps({"version": 1, **policy})))
        webhook = self.sandbox.start_webhook(
            *flags, kubeconfig=kubeconfig or self.sandbox.write_kubeconfig(server=proxy and proxy.url)
        )
        self.extenders.append(webhook)
        self.processes.append(webhook.process)
        await self.ready(webhook)
        ca = self.sandbox.ca.read_bytes()
        registration = objects.webhook_configuration("zz", webhook.url, ca, namespace)
        if not namespace:
            del registration["webhooks"][0]["namespaceSelector"]
        self.webhooks.append(await self.create(registration))

        async def called():
            await self.dry_run(objects.pod("probe", 1))
            return await self.metric("webhook_admissions_total", webhook)

        await until(called, "the API server to call the webhook")
        return webhook

    async def ready(self, extender=None):
        await asyncio.to_thread((extender or self.extender).wait_until_ready)

    async def restart_extender(self):
        self.extender.process.kill()
        self.extender.process.start()
        await self.ready()

    def start_scheduler(self, name=HOME, extenders=None, config=None, kubeconfig=None, gates="", **changes):
        if not config:
            extenders = [configuration.extender(self.extender.url) | changes] if extenders is None else extenders
            config = configuration.scheduler(name, extenders, leader_elect=False)
        self.processes.append(scheduler := self.sandbox.start_scheduler(config, kubeconfig, gates))
        return scheduler

    async def start(self, *flags, **options):
        await self.start_extender(*flags, **options)
        return self.start_scheduler()

    async def start_usual(self, *flags, route_all=True, policy=None, namespace="default"):
        """The install that the docs lead with: both schedulers, and a webhook that routes while ours lives."""
        await self.start_extender(
            *flags, f"--follow-lease={HOME}/{HOME}", f"--ready-lease={READY_LEASE}", policy=policy
        )
        self.scheduler = self.start_scheduler(config=self.elected_config(self.extender))
        self.start_scheduler(STOCK, extenders=[])
        await self.reaches("leader", 1)
        routing = ["--scheduler-name", HOME, "--scheduler-lease", READY_LEASE, *(["--route-all"] if route_all else [])]
        shared = ["--policy", self.policy_file] if policy else []
        self.webhook = await self.start_webhook(*routing, *shared, namespace=namespace)
        await self.reaches("webhook_scheduler_live", 1, self.webhook)

    def elected_config(self, extender):
        config = configuration.scheduler(HOME, [configuration.extender(extender.url)])
        config["leaderElection"] |= {"leaseDuration": "60s", "renewDeadline": "55s"}  # It exits if it misses that.
        return config

    async def start_without_gate(self, **options):
        """For what we do when only we know that a node is full. A scheduler that counts statuses preempts by itself."""
        await self.start_extender(**options)
        return self.start_scheduler_without_gate()

    def start_scheduler_without_gate(self):
        return self.start_scheduler(gates=f"{backoff.FEATURE_GATES},{GATE}=false" if GATE_ON else "")

    async def call(self, verb, body, extender=None):
        async with self.http.post(f"{(extender or self.extender).url}/{verb}", json=body) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def post_text(self, where, text):
        """For JSON that no Python library would write."""
        headers = {"Authorization": f"Bearer {self.sandbox.token}", "Content-Type": "application/json"}
        trust = ssl.create_default_context(cafile=self.sandbox.ca)
        async with self.http.post(self.sandbox.url + where, data=text, headers=headers, ssl=trust) as response:
            return response.status

    async def filter(self, pod, *nodes, extender=None):
        return await self.call("filter", {"Pod": pod, "NodeNames": nodes}, extender)

    async def bind(self, pod, node, extender=None):
        name, namespace, uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
        binding = {"PodName": name, "PodNamespace": namespace, "PodUID": uid, "Node": node}
        return (await self.call("bind", binding, extender))["Error"]

    async def allocated_pod(self, name, node, devices, **more):
        """As the scheduler leaves a pod just before it calls bind."""
        claim = await self.create(objects.claim(name, objects.request(CPU, len(devices))))
        pod = await self.add(name, claims=[name], **more)
        await self.allocate(claim, pod, node, devices)
        return pod

    async def allocate(self, claim, pod, node, devices):
        given = [{"request": "r", "driver": CPU, "pool": node, "device": f"cpudev{n:03}"} for n in devices]
        consumer = {"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
        await self.api.patch(path_of(claim), {"metadata": {"finalizers": ["resource.kubernetes.io/delete-protection"]}})
        await self.set_status(claim, {"allocation": {"devices": {"results": given}}, "reservedFor": [consumer]})

    async def metric(self, name, extender=None, **labels):
        async with self.http.get(f"{(extender or self.extender).metrics_url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = [s for family in families for s in family.samples if s.name == f"dra_extender_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items()) if samples else None

    async def reaches(self, name, value, extender=None, seconds=60, **labels):
        async def there():
            return await self.metric(name, extender, **labels) == value

        await until(there, f"{name} {labels} to be {value}", seconds)

    async def holds(self, node, cpus, seconds=60):
        """The extender's ledger comes to count this many CPUs on the node."""

        async def there():
            parts = [await self.metric(f"node_{p}", node=node, resource="cpu") or 0 for p in ("requested", "claimed")]
            return sum(parts) == cpus

        await until(there, f"the ledger to hold {cpus} CPUs on {node}", seconds)

    async def logged(self, text, extender=None):
        async def there():
            return text in (extender or self.extender).process.log.read_text()

        await until(there, f"the log to say {text}")

    async def cli(self, *args, kubeconfig=None):
        out, err = self.sandbox.write("stdout", ""), self.sandbox.write("stderr", "")
        child = forking.Child([*args, "--kubeconfig", kubeconfig or self.sandbox.kubeconfig], out, err)
        try:
            return await asyncio.to_thread(child.wait), out.read_text(), err.read_text()
        finally:
            child.kill()

    async def cli_json(self, *args):
        _, out, err = await self.cli(*args, "-o", "json")
        assert not err
        return json.loads(out)


@asynccontextmanager
async def connected(sandbox, new, wipe):
    async with calls.connect(str(sandbox.kubeconfig)) as api:
        cluster = SandboxCluster(api, sandbox)
        if new:
            await cluster.install_permissions()
        try:
            yield cluster
        finally:
            try:
                await cluster.close()
            finally:
                if wipe:
                    await cluster.wipe()
