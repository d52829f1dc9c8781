"""The fill test's own parts, on made-up traces."""

import json

import pytest
from click.testing import CliRunner

from loadtest import bench
from loadtest.fill import simulation, trace
from loadtest.fill.fgd import Fgd
from loadtest.fill.trace import Node, Pod

NODES = "sn,cpu_milli,memory_mib,gpu,model\na,64000,262144,8,X\nb,16000,65536,2,Y\n"
PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np,1000,1024,1,500,\nq,1000,1024,1,1000,X|Y\n"


def run(folder, nodes=NODES, pods=PODS):
    (folder / trace.NODES).write_bytes(nodes.encode())
    (folder / trace.PODS.format("mine")).write_bytes(pods.encode())
    return CliRunner().invoke(bench.main, ["--tiny", "--only=fill-simulated", f"--traces={folder}", f"--out={folder}"])


def test_the_bench_writes_the_figures_and_the_plot_for_a_trace_as_a_spreadsheet_saves_it(tmp_path):
    assert run(tmp_path, "\ufeff" + NODES.replace("\n", "\r\n") + ",,,,\r\n").exit_code == 0
    rules = json.loads((tmp_path / "bench.json").read_text())["fill-simulated"]["mine"]
    assert [rule["allocated"]["mean"] for rule in rules.values()] == [100] * 3
    assert (tmp_path / "fill.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"nodes": NODES.replace("gpu", "gpus")}, "there is no column 'gpu'"),
        ({"nodes": NODES.partition("a,")[0]}, "no node has a GPU"),
        ({"pods": PODS.replace("500", "half")}, "line 2: gpu_milli is 'half'"),
        ({"pods": PODS + "r,1\n"}, "line 4 has 2 cells"),
        ({"pods": PODS.replace(",1,", ",0,")}, "no pod asks for a GPU"),
        ({"pods": PODS + "Total,2000,2048,2,1500,\n"}, "1500 is more than one GPU"),
        ({"pods": ""}, "is empty"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, files, cause):
    result = run(tmp_path, **files)
    assert (result.exit_code, cause in " ".join(result.output.split())) == (2, True)


def test_the_outcome_counts_the_gpus_that_are_allocated_and_the_large_pods_that_came_in_time():
    nodes, large, small = [Node(name, 64, 64, 8, "X") for name in "ab"], Pod(1, 1, 8, 1000), Pod(60, 1, 1, 500)
    outcome = simulation.fill(nodes, [small, small, small, large, large, large], Fgd([small]))
    assert (outcome["allocated"], outcome["largeStarted"], outcome["largeArrived"]) == (6.25, 0, 2)


def test_fgd_takes_the_gpu_that_leaves_no_fragment():
    rooms, half = [simulation.Room(64, 64, (700, free), "X") for free in (1000, 500)], Pod(1, 1, 1, 500)
    assert Fgd([half, Pod(1, 1, 1, 700)]).place(half, [0, 1], rooms) == (1, [1])
