"""Installed outside the checkout, as users install it."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest

from tests.support.chart import ROOT

SAMPLE = ROOT / "tests/data/samples/example-cpu.yaml"
NODE = "{apiVersion: v1, kind: Node, metadata: {name: n1}, status: {allocatable: {cpu: 8}}}"
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
}


def run(*argv, cwd, check=True, **options):
    return subprocess.run(argv, cwd=cwd, check=check, text=True, capture_output=True, env=ENVIRONMENT, **options)


def from_wheel(directory):
    run(sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={directory}", cwd=ROOT)
    return f"{next(directory.glob('*.whl'))}[sandbox]"


def from_git(directory):
    """Of the files as they are now, committed or not."""
    for name in ("extender", "policy", "manifests"):
        shutil.copytree(ROOT / name, directory / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    for command in (["init"], ["add", "."], ["commit", "--message=Snapshot"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=directory)
    return f"git+file://{directory}"


def install(tmp_path, source):
    (directory := tmp_path / source.__name__).mkdir()
    pip = [sys.executable, "-m", "pip", "--python=venv/bin/python", "install", "--no-compile"]
    run(*pip, source(directory), cwd=tmp_path)


async def explains_and_serves(program, cluster, tmp_path):
    assert "cpu 3" in run(program, "explain", "cruncher", "-f", SAMPLE, "-f", "-", cwd=tmp_path, input=NODE).stdout
    address = f"127.0.0.1:{cluster.sandbox.port()}"
    flags = [f"--kubeconfig={cluster.sandbox.kubeconfig}", f"--listen={address}", "--metrics-listen=127.0.0.1:0"]
    served = cluster.sandbox.spawn("installed", [program, "serve", *flags], ENVIRONMENT)
    await asyncio.to_thread(served.wait_for, f"http://{address}/readyz")
    served.kill()


@pytest.mark.long
async def test_an_installed_copy_explains_serves_and_with_the_extra_runs_the_demo(cluster, tmp_path):
    """From git into an empty environment, and then from a wheel with the extra, in place of that copy."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    program = tmp_path / "venv/bin/dra-extender"
    await asyncio.to_thread(install, tmp_path, from_git)
    await explains_and_serves(program, cluster, tmp_path)
    demo = run(program, "demo", cwd=tmp_path, check=False)
    assert (demo.returncode, "sandbox extra" in demo.stderr) == (2, True)

    run(sys.executable, "-m", "pip", "--python=venv/bin/python", "uninstall", "--yes", "dra-extender", cwd=tmp_path)
    assert not program.exists()
    await asyncio.to_thread(install, tmp_path, from_wheel)
    await explains_and_serves(program, cluster, tmp_path)
    said = await asyncio.to_thread(demo_until_ctrl_c, [program], tmp_path, "Press Ctrl-C", 0)
    assert re.findall(r"(\d+)/16 .*OVERCOMMITTED +(\d+)/16", said) == [("32", "16")] * 10
    assert "Insufficient cpu, counting claims" in said
    assert re.findall(r"(?:pod|replacement) gets (\S+)\.", said) == ["gpu-0", "gpu-1"]
    assert re.findall(r"(\d+)/16", said.partition("Act 5")[2]) == ["16"] * 10
    assert "counts 320 CPUs. Its containers request 160." in said
    assert re.findall(r"evicts (\d) notebooks, and gets (\S+)\.", said) == [("0", "gpus-2"), ("2", "gpus-1")]
    assert re.findall(r"(\d) of job (\w)'s 3", said) == [("2", "a"), ("2", "b"), ("3", "a"), ("0", "b"), ("3", "b")]


def demo_until_ctrl_c(program, cwd, line, code):
    """Returns what it said. It must leave no process and no file, and once it has finished, kubectl must reach it."""
    (temporary := cwd / "temporary").mkdir()
    environment = ENVIRONMENT | {"TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([*program, "demo", "--keep"], cwd=cwd, stdout=PIPE, text=True, env=environment) as demo:
        try:
            said = ""
            while line not in said:
                more = demo.stdout.readline()
                assert more, said
                said += more
            if code == 0:
                kubeconfig, kubectl = re.search(r"KUBECONFIG=(\S+)\n +(\S+)", said).groups()
                flags = (f"--kubeconfig={kubeconfig}", f"--cache-dir={kubeconfig}.cache")
                assert "urgent-2" in run(kubectl, *flags, "get", "pods", cwd=cwd).stdout
            children = psutil.Process(demo.pid).children()
            assert len(children) >= 3
        finally:
            demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == code
    assert ([child for child in children if child.is_running()], list(temporary.iterdir())) == ([], [])
    return said


def test_ctrl_c_during_the_start_leaves_no_process_and_no_file(tmp_path):
    assert "Act 1" not in demo_until_ctrl_c([sys.executable, "-m", "extender"], tmp_path, "Started etcd", 130)


def test_a_ctrl_c_that_strikes_during_a_fork_is_not_lost(tmp_path):
    script = """if True:
        import os, runpy, signal
        once = [signal.SIGINT]
        os.register_at_fork(after_in_parent=lambda: once and signal.raise_signal(once.pop()))
        runpy.run_module("extender")
    """
    environment = ENVIRONMENT | {"TMPDIR": str(tmp_path)}
    demo = subprocess.run([sys.executable, "-c", script, "demo"], capture_output=True, env=environment, check=False)
    assert (demo.returncode, list(tmp_path.iterdir())) == (130, [])
