"""Builds the image, creates a kind cluster and installs the chart, for the shared scenarios to run on."""

import os
import shutil
import subprocess

import pytest
import yaml

from extender.kube import api as calls
from tests.support import chart
from tests.support.cluster import ClusterClient, shared_objects

NAME, IMAGE = "dra-extender-test", "dra-extender:test"
VERSION = os.environ.get("KIND_KUBERNETES", "1.34.11")
GATES = {"ResourceHealthStatus": True} | (
    {"DRANodeAllocatableResources": True} if os.environ.get("KIND_GATE") == "true" else {}
)


def run(*argv):
    subprocess.run(argv, check=True)


@pytest.fixture(scope="session")
def kubeconfig(tmp_path_factory):
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        pytest.exit("these tests need a running Docker engine, and none answers. `make test` needs none.", 2)
    if not shutil.which("kind"):
        pytest.exit("these tests need kind on the PATH: see https://kind.sigs.k8s.io", 2)
    directory = tmp_path_factory.mktemp("kind")
    path, config = directory / "kubeconfig", directory / "cluster.yaml"
    cluster = yaml.safe_load((chart.MANIFESTS / "kind/cluster.yaml").read_text())
    config.write_text(yaml.safe_dump(cluster | {"featureGates": GATES}))
    run("docker", "build", f"--tag={IMAGE}", chart.ROOT)
    ours = [f"--name={NAME}", f"--kubeconfig={path}"]
    run("kind", "create", "cluster", *ours, f"--config={config}", f"--image=kindest/node:v{VERSION}", "--wait=5m")
    try:
        run("kind", "load", "docker-image", IMAGE, f"--name={NAME}")
        values = ["extender.image.tag=test", *(f"scheduler.featureGates.{gate}=true" for gate in GATES)]
        flags = ["--namespace=dra-extender", "--create-namespace", "--wait", f"--kubeconfig={path}"]
        run(chart.helm(), "install", "dra-extender", chart.MANIFESTS / "chart", *flags, *(f"--set={v}" for v in values))
        yield path
    finally:
        run("kind", "delete", "cluster", *ours)


@pytest.fixture
async def cluster(kubeconfig):
    async with calls.connect(str(kubeconfig)) as api:
        cluster = ClusterClient(api)
        for obj in shared_objects():
            await cluster.ensure(obj)
        yield cluster
        await cluster.wipe()
