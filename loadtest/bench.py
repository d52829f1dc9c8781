"""`make bench`: runs the benchmarks, and writes their JSON and chart."""

import os
import platform
from collections.abc import Callable
from pathlib import Path

import click
import orjson
import psutil

from extender.sandbox import binaries
from loadtest import chart, latency, scale, scheduling, throughput
from policy.model.fields import Json

Parts = dict[str, Callable[[], object]]

FULL: Parts = {
    "throughput": lambda: [throughput.measure(500, 800, repeats=6), throughput.measure(5000, 300, repeats=6)],
    "refusals": lambda: [scheduling.refusals(nodes, repeats=3) for nodes in (20, 200)],
    "waking": lambda: [scheduling.waking(nodes, pods=20) for nodes in (400, 5000)],
    "scale": lambda: scale.measure(5000, 150_000, calls=5000),
    "dense": lambda: latency.dense(5000, calls=5000),
}
TINY: Parts = {
    "throughput": lambda: [throughput.measure(12, 60, repeats=1)],
    "refusals": lambda: [scheduling.refusals(5, repeats=1)],
    "waking": lambda: [scheduling.waking(120, pods=2)],
    "scale": lambda: scale.measure(12, 120, calls=20),
    "dense": lambda: latency.dense(6, calls=20),
}


@click.command()
@click.option(
    "--only", type=click.Choice(list(FULL)), multiple=True, help="Run these parts, and keep the others' results."
)
@click.option("--tiny", is_flag=True, help="Only to show that it works: the figures mean nothing.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="build/bench", show_default=True)
def main(only: tuple[str, ...], tiny: bool, out: Path) -> None:
    """Compare the stock scheduler, a no-op extender and dra-extender."""
    out.mkdir(parents=True, exist_ok=True)
    path = out / "bench.json"
    results: Json = orjson.loads(path.read_bytes()) if only and path.exists() else {}
    results["machine"] = {
        "cores": os.cpu_count(),
        "memoryGiB": round(psutil.virtual_memory().total / 2**30),
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "kubernetes": binaries.DEFAULT_VERSION,
    }
    for name in only or FULL:
        click.echo(f"Measuring {name}...", err=True)
        results[name] = _rounded((TINY if tiny else FULL)[name]())
        click.echo(orjson.dumps({name: results[name]}))
        path.write_bytes(orjson.dumps(results, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    chart.draw(results, out / "bench.png")
    click.echo(f"Wrote {path} and {out / 'bench.png'}", err=True)


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


if __name__ == "__main__":
    main()
