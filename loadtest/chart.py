"""Draws the benchmark's results."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from loadtest.throughput import CONTENDERS, NOOP
from policy.model.fields import Json

_COLOURS = ("#b0b0b0", "#707070", "#1f6fb2")


def draw(results: Json, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    _throughput(left, results.get("throughput", []))
    _latency(right, results.get("scale", {}).get("verbs", {}))
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _throughput(axes: Axes, runs: list[Json]) -> None:
    for offset, (name, colour) in enumerate(zip(CONTENDERS, _COLOURS, strict=True)):
        rates = [run["podsPerSecond"][name] for run in runs]
        whiskers = [[r["median"] - r["min"] for r in rates], [r["max"] - r["median"] for r in rates]]
        places = [index * 4 + offset for index in range(len(runs))]
        bars = axes.bar(places, [r["median"] for r in rates], yerr=whiskers, color=colour, label=name, capsize=3)
        axes.bar_label(bars, fmt="%.1f", label_type="center", color="white")
    axes.set_xticks([index * 4 + 1 for index in range(len(runs))], [f"{run['nodes']:,} nodes" for run in runs])
    axes.set_title("Pods per second (median and range)")
    axes.legend(frameon=False)


def _latency(axes: Axes, verbs: Json) -> None:
    for pod, found in verbs.items():
        for name, colour in ((NOOP, _COLOURS[1]), ("full filter", _COLOURS[2]), ("full prioritize", _COLOURS[2])):
            bars = axes.barh(f"{name.removeprefix('full ')}, {pod} pod", found[name]["p50Us"], color=colour)
            axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.invert_yaxis()
    axes.set_title("Median round trip, µs")
