"""A seeded cluster: mixed node types, the CPU and GPU drivers of the samples, and pods of realistic size."""

import random
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from extender.sandbox import objects
from policy.model import claim_statuses, quantity, topology
from policy.model.claims import PROTECTION
from policy.model.fields import Json
from policy.model.pod_resources import MARK

CPU, GPU = "dra.cpu", "gpu.nvidia.com"
GATES = "DRAConsumableCapacity=true"
WORKLOADS = 40
"""Pods of one workload are alike, as a Deployment's are."""
_CREATED = "2026-01-01T00:00:00Z"


class NodeType(NamedTuple):
    name: str
    cpus: int
    numa_nodes: int
    gpus: int


LARGE = (NodeType("general", 64, 4, 0), NodeType("compute", 128, 8, 0), NodeType("gpu", 96, 4, 8))
"""Eight devices a node on average."""
SMALL = NodeType("small", 16, 2, 0)
MIXED = (SMALL, LARGE[0], SMALL, LARGE[1], SMALL, LARGE[2])
DENSE = NodeType("dense", 128, 2, 0)
"""One device for each CPU."""


class Generator:
    def __init__(self, nodes: int, seed: int = 0, types: Sequence[NodeType] = LARGE) -> None:
        self._chance, self._dense = random.Random(seed), DENSE in types
        self.types = {f"node-{n:05}": types[n % len(types)] for n in range(nodes)}
        self._has_gpus = not nodes or any(kind.gpus for kind in types)
        self.names = list(self.types)

    def hardware(self) -> Iterator[Json]:
        yield from (self.stamped(objects.device_class(driver)) for driver in (CPU, GPU))
        for name, kind in self.types.items():
            labels = {"node.kubernetes.io/instance-type": kind.name, "topology.kubernetes.io/zone": f"zone-{name[-1]}"}
            node = objects.node(name, kind.cpus, f"{kind.cpus * 4}Gi", labels, **{"ephemeral-storage": "400Gi"})
            images = [{"names": [f"example.com/team/image-{n}@sha256:{n:064x}"], "sizeBytes": 10**8} for n in range(20)]
            node["status"] |= {"images": images, "conditions": [_condition("Ready")]}
            yield self.stamped(node)
            yield self.stamped(objects.resource_slice(name, CPU, _single_cpus(kind) if self._dense else _numa(kind)))
            if kind.gpus:
                yield self.stamped(objects.resource_slice(name, GPU, map(self._gpu, range(kind.gpus))))

    def pending(self, index: int, namespace: str, claims: bool) -> list[Json]:
        """A pod, after its claim if it has one."""
        name, workload = f"pod-{index}", self._chance.randrange(WORKLOADS)
        pod = self.stamped(_pod(name, namespace, workload, claims)) | {"status": {"phase": "Pending"}}
        return (
            [self.stamped(objects.claim(name, self._request(workload), namespace=namespace)), pod] if claims else [pod]
        )

    def burst(self, pods: int, mirrored: bool = False) -> list[Json]:
        """Half of them hold a claim. With no number given, as many as take 90% of the CPUs."""
        made, left = [], 0.9 * sum(kind.cpus for kind in self.types.values()) * quantity.NANO
        for index in range(pods) if pods else count():
            *claim, pod = own = self.pending(index, "default", claims=index % 2 == 0)
            main, proxy = (quantity.read_all(c["resources"], "requests") for c in pod["spec"]["containers"])
            if claim and (capacity := claim[0]["spec"]["devices"]["requests"][0]["exactly"].get("capacity")):
                main["cpu"] = max(main["cpu"], quantity.parse(capacity["requests"][f"{CPU}/cpu"]))
            total = quantity.total((main, proxy))
            if claim and mirrored:
                pod["spec"]["resources"] = {"requests": quantity.format_amounts(total)}
                pod["metadata"]["annotations"][MARK] = "requests.cpu,requests.memory"
            if (left := left - total["cpu"]) < 0 and not pods:
                break
            made += own
        return made

    def running(self, index: int, namespace: str, claims: bool) -> list[Json]:
        """The same, bound to a node in turn and as its kubelet reports it. A claim holds one CPU."""
        turn, position = divmod(index, len(self.names))
        return self._bound(self.pending(index, namespace, claims), self.names[position], turn, cpus=1)

    def filler(self, node: str, turn: int, cpus: int, claims: bool) -> list[Json]:
        """A running pod that takes exactly so many CPUs, by its request or by a claim."""
        name = f"filler-{node}-{turn}"
        pod = self.stamped(_pod(name, "fillers", 0, claims))
        pod["spec"]["containers"] = pod["spec"]["containers"][:1]
        pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "0" if claims else str(cpus)
        claim = [self.stamped(objects.claim(name, namespace="fillers"))] if claims else []
        return self._bound([*claim, pod], node, turn, cpus)

    def fill(self, share: float) -> Iterator[Json]:
        """Four pods on each node, two with a claim where one NUMA node can hold it. Nodes differ by half of `share`."""
        for node, kind in self.types.items() if share else ():
            cpus = kind.cpus * share * self._chance.uniform(0.5, 1.5)
            for turn in range(4):
                size = max(round(cpus * (turn + 1) / 4) - round(cpus * turn / 4), 1)
                claims = turn < 2 and size <= kind.cpus // kind.numa_nodes
                yield from self.filler(node, turn, size, claims)

    def _bound(self, made: list[Json], node: str, turn: int, cpus: int) -> list[Json]:
        *claim, pod = made
        pod["spec"]["nodeName"] = node
        pod["status"] = self._running_status(pod)
        if claim:
            result: Json = {"request": "r", "driver": CPU, "pool": node, "device": f"cpudev{turn % DENSE.cpus:03}"}
            if not self._dense:
                result["device"] = f"cpudevnuma{turn % self.types[node].numa_nodes:03}"
                result |= {"shareID": self._uid(), "consumedCapacity": {f"{CPU}/cpu": str(cpus)}}
            here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
            claim[0]["spec"]["devices"]["requests"] = [self._request(0, cpus)]
            claim[0]["metadata"]["finalizers"] = [PROTECTION]
            claim[0]["status"] = {
                "allocation": {"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [here]}},
                "reservedFor": [{"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}],
            }
            pod["metadata"]["annotations"][claim_statuses.ANNOTATION] = "[]"
        return made

    def population(self, pods: int) -> Iterator[Json]:
        """A third of the pods hold a claim, and a fifth have anti-affinity."""
        for index in range(pods):
            made = self.running(index, f"team-{index % 50}", claims=(index // len(self.names) + index) % 3 == 0)
            if (index // len(self.names) + index) % 5 == 0:
                own = {"matchLabels": {"pod-template-hash": made[-1]["metadata"]["labels"]["pod-template-hash"]}}
                term = {"labelSelector": own, "topologyKey": "kubernetes.io/hostname"}
                made[-1]["spec"]["affinity"] = {"podAntiAffinity": {topology.REQUIRED: [term]}}
            yield from made

    def stamped(self, obj: Json) -> Json:
        """With what the API server adds on creation."""
        obj["metadata"] |= {"uid": self._uid(), "creationTimestamp": _CREATED}
        return obj

    def _uid(self) -> str:
        return str(uuid.UUID(int=self._chance.getrandbits(128)))

    def _request(self, workload: int, cpus: int = 0) -> Json:
        if self._dense:
            numa = objects.selectors(f'device.attributes["{CPU}"].numaNodeID == {workload % 2}')
            return objects.request(CPU, cpus or 2 + workload % 3, selectors=numa)
        if workload % 4 == 3 and self._has_gpus:
            large = f'device.capacity["{GPU}"].memory.isGreaterThan(quantity("48Gi"))'
            return objects.request(GPU, selectors=objects.selectors(large))
        return objects.request(CPU, capacity={"requests": {f"{CPU}/cpu": str(cpus or 2 + workload % 3)}})

    def _gpu(self, index: int) -> Json:
        attributes = {
            "type": "gpu",
            "uuid": f"GPU-{self._uid()}",
            "productName": "NVIDIA A100-SXM4-80GB",
            "brand": "Nvidia",
            "architecture": "Ampere",
            "cudaComputeCapability": {"version": "8.0.0"},
            "driverVersion": {"version": "580.95.5"},
            "resource.kubernetes.io/pcieRoot": f"pci0000:{index}0",
        }
        return objects.device(f"gpu-{index}", attributes, capacity={"memory": {"value": "80Gi"}})

    def _running_status(self, pod: Json) -> Json:
        containers = [
            {
                "name": container["name"],
                "image": container["image"],
                "imageID": f"{container['image']}@sha256:{0:064x}",
                "containerID": f"containerd://{self._chance.getrandbits(256):064x}",
                "ready": True,
                "restartCount": 0,
                "state": {"running": {"startedAt": _CREATED}},
                "allocatedResources": container["resources"]["requests"],
                "resources": {key: container["resources"][key] for key in ("requests", "limits")},
            }
            for container in pod["spec"]["containers"]
        ]
        conditions = map(
            _condition, ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
        )
        addresses = {"hostIP": "10.0.0.1", "podIP": "10.1.0.1", "qosClass": "Burstable", "startTime": _CREATED}
        return {"phase": "Running", "conditions": list(conditions), "containerStatuses": containers, **addresses}


def as_submitted(pod: Json) -> Json:
    """A pending pod as its author would send it, with no scheduler named."""
    metadata = {key: value for key, value in pod["metadata"].items() if key not in ("uid", "creationTimestamp")}
    spec = {key: value for key, value in pod["spec"].items() if key != "schedulerName"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def with_mappings(setting: Iterable[Json], minor: int) -> Iterator[Json]:
    """The CPU slices say what their devices are worth, which is all that the in-tree alpha goes by."""
    key = {"capacityKey": f"{CPU}/cpu"}
    published: Json = {"nodeAllocatableResources": {"cpu": {"mapping": key | {"capacityMultiplier": "1"}}}}
    if minor == 36:
        published = {"nodeAllocatableResourceMappings": {"cpu": key | {"allocationMultiplier": "1"}}}
    for obj in setting:
        if obj["kind"] == "ResourceSlice" and obj["spec"]["driver"] == CPU:
            obj = obj | {"spec": obj["spec"] | {"devices": [device | published for device in obj["spec"]["devices"]]}}
        yield obj


def _condition(kind: str) -> Json:
    return {"type": kind, "status": "True", "lastTransitionTime": _CREATED}


def _numa(kind: NodeType) -> Iterator[Json]:
    size = kind.cpus // kind.numa_nodes
    for n in range(kind.numa_nodes):
        attributes = {
            f"{CPU}/numCPUs": size,
            f"{CPU}/numaNodeID": n,
            f"{CPU}/smtEnabled": True,
            f"{CPU}/socketID": n // 2,
        }
        capacity = {f"{CPU}/cpu": {"value": str(size)}}
        yield objects.device(f"cpudevnuma{n:03}", attributes, allowMultipleAllocations=True, capacity=capacity)


def _single_cpus(kind: NodeType) -> Iterator[Json]:
    for n in range(kind.cpus):
        core = "e-core" if n % 4 == 3 else "p-core"
        attributes = {"cpuID": n, "coreID": n // 2, "numaNodeID": n * kind.numa_nodes // kind.cpus, "coreType": core}
        yield objects.device(f"cpudev{n:03}", attributes)


def _pod(name: str, namespace: str, workload: int, claims: bool) -> Json:
    app = f"workload-{workload}"
    labels = {
        "app.kubernetes.io/name": app,
        "app.kubernetes.io/part-of": "shop",
        "pod-template-hash": f"{workload:010x}",
    }
    requests = {"cpu": f"{100 + workload * 25}m", "memory": f"{256 + workload * 32}Mi"}
    pod = objects.pod(name, claims=[name] * claims, namespace=namespace, labels=labels, requests=requests)
    pod["metadata"]["annotations"] = {"prometheus.io/scrape": "true", "prometheus.io/port": "9090"}
    (main,) = pod["spec"]["containers"]
    if claims:  # As in a Deployment, the claim's name within the pod is the same in every replica.
        pod["spec"]["resourceClaims"][0]["name"] = main["resources"]["claims"][0]["name"] = "devices"
    main["resources"]["limits"] = {"memory": requests["memory"]}
    main |= {
        "image": f"example.com/shop/{app}:1.2.3",
        "env": [{"name": f"SETTING_{n}", "value": f"value-{workload}-{n}"} for n in range(8)],
        "ports": [{"name": "http", "containerPort": 8080}],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": "http"}},
        "volumeMounts": [{"name": "config", "mountPath": "/etc/app"}],
    }
    sizes = {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "64Mi"}}
    pod["spec"]["containers"].append({"name": "proxy", "image": "example.com/proxy:4.5", "resources": sizes})
    pod["spec"]["volumes"] = [{"name": "config", "configMap": {"name": app}}]
    pod["spec"]["tolerations"] = [
        {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
        for state in ("not-ready", "unreachable")
    ]
    return pod
