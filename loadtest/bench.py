"""`make bench`: runs the benchmarks, and writes their JSON and chart."""

import os
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import orjson
import psutil

from loadtest import (
    chart,
    commands,
    gangs,
    latency,
    preemption,
    rig,
    scale,
    scheduling,
    throughput,
    waiting,
    wave,
    webhook,
)
from loadtest.fill import measure as fill
from loadtest.fill.trace import BadTrace
from loadtest.generator import MIXED, SMALL
from loadtest.latency import NOOP
from loadtest.throughput import ALPHA, CONTROL, OURS, STOCK, UNSCORED, USUAL, USUAL_UNSCORED, Case
from policy.model.fields import Json

Parts = dict[str, Callable[[], object]]

_PEERS = (NOOP, CONTROL, OURS, STOCK, ALPHA)
_MIRRORED = (NOOP, CONTROL, OURS, UNSCORED)
_SMALL = {12: 31, 40: 11}
"""Repeats, by the number of nodes. The shorter a race is, the more it needs."""
CASES = {
    **{
        f"{n}-mirrored": (Case(f"{n} small nodes, mirrored", n, 0, _MIRRORED, (SMALL,), mirrored=True), _SMALL[n])
        for n in _SMALL
    },
    **{f"{n}-unmirrored": (Case(f"{n} small nodes, unmirrored", n, 0, types=(SMALL,)), _SMALL[n]) for n in _SMALL},
    "large": (Case("500 large nodes, empty", 500, 600, _PEERS, all_on=True), 5),
    "large-5000": (Case("5,000 large nodes, empty", 5000, 900, _PEERS, all_on=True), 3),
    "usual": (Case("The usual install, 500 large nodes", 500, 600, (STOCK, USUAL, USUAL_UNSCORED)), 3),
}
"""Each with its number of repeats."""
FULL: Parts = {
    **{f"throughput-{name}": partial(throughput.measure, *case) for name, case in CASES.items()},
    "preemption": lambda: preemption.measure(5000, waiters=5000, repeats=5, rest_seconds=20),
    "wave": lambda: wave.measure(300),
    "gangs-starting": lambda: gangs.starting(512, repeats=3),
    "gangs-preempting": lambda: gangs.preempting(500),
    "gangs-resting": lambda: gangs.resting(500, gangs=100, seconds=60),
    "refusals": lambda: [scheduling.refusals(nodes, repeats=3) for nodes in (20, 200)],
    "waking": lambda: [scheduling.waking(nodes, pods=20) for nodes in (400, 5000)],
    "freeing": lambda: waiting.freeing(500, (500, 5000), frees=15, rest_seconds=30),
    "shapes": lambda: waiting.shapes(500, distinct=400, calls=1500),
    "scale": lambda: scale.measure(5000, 150_000, calls=5000),
    "dense": lambda: latency.dense(5000, calls=5000),
    "webhook": lambda: webhook.measure(5000, pods=1000),
    "commands": lambda: [commands.measure(nodes) for nodes in (10, 5000)],
}
TINY: Parts = {
    "throughput-mixed": lambda: throughput.measure(Case("Tiny", 12, 40, (NOOP, OURS, ALPHA), MIXED, 0.3), repeats=1),
    "throughput-usual": lambda: throughput.measure(Case("Tiny", 12, 40, (STOCK, USUAL)), repeats=1),
    "preemption": lambda: preemption.measure(6, waiters=5, repeats=1, rest_seconds=0.1),
    "wave": lambda: wave.measure(3),
    "gangs-starting": lambda: gangs.starting(3, repeats=1),
    "gangs-preempting": lambda: gangs.preempting(3),
    "gangs-resting": lambda: gangs.resting(6, gangs=2, seconds=0.1),
    "refusals": lambda: [scheduling.refusals(5, repeats=1)],
    "waking": lambda: [scheduling.waking(120, pods=2)],
    "freeing": lambda: waiting.freeing(2, (20,), frees=1, rest_seconds=0.1),
    "shapes": lambda: waiting.shapes(6, distinct=5, calls=20),
    "scale": lambda: scale.measure(12, 120, calls=20),
    "dense": lambda: latency.dense(6, calls=20),
    "webhook": lambda: webhook.measure(6, pods=10),
    "commands": lambda: [commands.measure(3)],
}


@click.command()
@click.option(
    "--only",
    type=click.Choice(["throughput", "gangs", *FULL, "fill", "fill-simulated", "fill-scheduled"]),
    multiple=True,
    help="Run these parts, and keep the others' results.",
)
@click.option("--tiny", is_flag=True, help="Only to show that it works: the figures mean nothing.")
@click.option(
    "--traces",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of the GPU traces. Without it the fill test is left out.",
)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="build/bench", show_default=True)
def main(only: tuple[str, ...], tiny: bool, traces: Path | None, out: Path) -> None:
    """Compare the stock scheduler, a no-op extender and dra-extender."""
    parts = (TINY if tiny else FULL) | _fill_parts(traces, tiny, only)
    out.mkdir(parents=True, exist_ok=True)
    path = out / "bench.json"
    results: Json = orjson.loads(path.read_bytes()) if only and path.exists() else {}
    results["machine"] = {
        "cores": os.cpu_count(),
        "memoryGiB": round(psutil.virtual_memory().total / 2**30),
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "kubernetes": rig.VERSION,
    }
    for name in [name for name in parts if not only or {name, name.partition("-")[0]} & set(only)]:
        click.echo(f"Measuring {name}...", err=True)
        results[name] = _rounded(parts[name]())
        click.echo(orjson.dumps({name: results[name]}))
        path.write_bytes(orjson.dumps(results, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    if any(name.startswith("throughput-") for name in results):
        chart.draw(results, out / "bench.png")
    if "fill-simulated" in results:
        chart.draw_fill(results["fill-simulated"], out / "fill.png")
    click.echo(f"Wrote {path}, and the charts beside it.", err=True)


def _fill_parts(folder: Path | None, tiny: bool, only: tuple[str, ...]) -> Parts:
    if not folder:
        if any(name.startswith("fill") for name in only):
            raise click.UsageError("the fill test needs --traces")
        return {}
    try:
        traces = fill.read(folder)
    except BadTrace as error:
        raise click.BadParameter(str(error), param_hint="--traces") from None
    return {
        "fill-simulated": partial(fill.simulated, traces, seeds=1 if tiny else 10),
        "fill-scheduled": partial(fill.scheduled, traces),
    }


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


if __name__ == "__main__":
    main()
