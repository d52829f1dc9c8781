"""The load test and the benchmarks at a tiny size, only to show that they work."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.chart import ROOT


def run(module, *args):
    argv, frugal = [sys.executable, "-m", module, *args], os.environ | {"GOMAXPROCS": "1"}
    return subprocess.run(argv, cwd=ROOT, env=frugal, text=True, stdout=subprocess.PIPE)


@pytest.mark.parametrize("noop", [False, True], ids=["ours", "no-op"])
def test_the_load_test_fails_exactly_when_a_node_is_overcommitted(tmp_path, noop):
    report = tmp_path / "report.html"
    result = run("loadtest.locust_run", "--nodes=1", "--seconds=10", f"--report={report}", *["--noop"] * noop)
    assert (result.returncode, "overcommits" in result.stdout) == (noop, noop)
    assert "/bind" in report.read_text()


@pytest.mark.long
def test_the_benchmarks_write_their_figures_and_chart(tmp_path):
    """Four parts stand for all, as each starts control planes of its own."""
    parts = ("throughput-usual", "freeing", "scale", "webhook")
    assert run("loadtest.bench", "--tiny", f"--out={tmp_path}", *(f"--only={p}" for p in parts)).returncode == 0
    results = json.loads((tmp_path / "bench.json").read_text())
    assert results.keys() == {"machine", *parts}
    assert results["throughput-usual"]["ratios"]["usual to stock"]["median"] > 0
    assert (results["webhook"]["mirrored"] > 0, results["freeing"]["sizes"][0]["woken"] > 0) == (True, True)
    assert results["scale"]["relist"]["filters"]["errors"] == 0
    assert results["scale"]["sizes"]["full"]["objects"]["pods"] == 120
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
