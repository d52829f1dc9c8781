"""Objects in states that only a running cluster would give them, for tests that have none."""

from pathlib import Path

import yaml

from extender.sandbox import objects

DATA = Path(__file__).parents[1] / "data"
DRIVER = "test.example.com"
_TEN = "[0,1,2,3,4,5,6,7,8,9]"
_HAS_UUID = 'device.attributes["DRIVER"].uuid != ""'
_PARSES = " && ".join(["quantity(string(c)).sign() >= 0"] * 40)
COSTLY_SELECTORS = {
    "regex": rf'{_TEN}.all(a, {_TEN}.all(b, !"x".matches("(\\pL{{100}}){{2}}z"))) && {_HAS_UUID}',
    "quantities": f"cel.bind(l, {_TEN}, l.all(a, l.all(b, l.all(c, {_PARSES})))) && {_HAS_UUID}",
}
"""Each selects every device of DRIVER that has a UUID, very slowly."""


def sample(name):
    node = objects.node("n1", 64, "128Gi", **{"hugepages-2Mi": "4Gi"})
    return [node, *yaml.safe_load_all((DATA / "samples" / f"{name}.yaml").read_text())]


def published(name):
    """The slices that a real driver published for the node n0."""
    return yaml.safe_load((DATA / "samples" / "published" / f"{name}.yaml").read_text())["items"]


def cpu_device(name, cpus, attributes=None, **more):
    mapped = {"cpu": {"mapping": {"deviceMultiplier": str(cpus)}}}
    return objects.device(name, attributes, nodeAllocatableResources=mapped, **more)


def with_devices(*devices, cpu=16, node="n1", driver=DRIVER, **spec):
    return [
        objects.node(node, cpu),
        objects.resource_slice(node, driver, devices, **spec),
        objects.device_class(driver),
    ]


def allocated(name, *devices, driver=DRIVER, node="n1", **result):
    results = [{"request": "r", "driver": driver, "pool": node, "device": device, **result} for device in devices]
    claim = objects.claim(name, objects.request(driver, len(devices)))
    return claim | {"status": {"allocation": {"devices": {"results": results}}}}


def running(name, cpu=0, node="n1", status=None, metadata=None, **more):
    pod = objects.pod(name, cpu, nodeName=node, **more)
    pod["metadata"] |= metadata or {}
    return pod | {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], **(status or {})}}


def subject_claiming(*requests, cpu=0, **devices):
    """The pod `subject`, and its new claim."""
    return [objects.claim("c", *requests, **devices), objects.pod("subject", cpu, claims=["c"])]
