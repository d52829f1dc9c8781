"""Draws the benchmark's results."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from loadtest.fill.measure import FGD
from loadtest.latency import NOOP
from loadtest.throughput import ALPHA, CONTROL, OURS, STOCK
from policy.model.fields import Json

_COLOURS = {STOCK: "#c8c8c8", NOOP: "#707070", CONTROL: "#a0a0a0", OURS: "#1f6fb2", ALPHA: "#d9822b"}
_FILL_FROM = 80


def draw(results: Json, path: Path) -> None:
    cases = [case for part, case in results.items() if part.startswith("throughput-") and OURS in case["podsPerSecond"]]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    _rates(left, [case for case in cases if STOCK in case["podsPerSecond"]])
    _ratios(right, cases)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def draw_fill(simulated: Json, path: Path) -> None:
    """For each list of pods, the GPUs left idle as more and more are asked for."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (name, rules) in zip(
        figure.subplots(1, len(simulated), squeeze=False)[0], simulated.items(), strict=True
    ):
        for rule, colour in ((FGD, _COLOURS[NOOP]), (OURS, _COLOURS[OURS])):
            curve = rules[rule]["curve"]
            label = f"{rule}: {rules[rule]['allocated']['mean']:.1f}% allocated"
            axes.plot(range(_FILL_FROM, len(curve)), [100 - y for y in curve[_FILL_FROM:]], color=colour, label=label)
        axes.set(title=name, xlabel="GPUs asked for, % of the cluster", ylim=(0, 100 - _FILL_FROM))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.axes[0].set_ylabel("GPUs not allocated, %")
    figure.savefig(path, dpi=110)


def _rates(axes: Axes, cases: list[Json]) -> None:
    for offset, name in enumerate((STOCK, NOOP, OURS, ALPHA)):
        rates = {
            index: case["podsPerSecond"][name] for index, case in enumerate(cases) if name in case["podsPerSecond"]
        }
        places, medians = [index * 5 + offset for index in rates], [rate["median"] for rate in rates.values()]
        axes.bar_label(axes.bar(places, medians, color=_COLOURS[name], label=name), fmt="%.1f")
    axes.set_xticks([index * 5 + 1.5 for index in range(len(cases))], [case["name"] for case in cases])
    axes.set_title("Pods per second (median)")
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=4)


def _ratios(axes: Axes, cases: list[Json]) -> None:
    for shift, name in ((-0.12, OURS), (0.12, CONTROL)):
        points = [
            (ratio, index + shift)
            for index, case in enumerate(cases)
            for ratio in case["ratios"].get(f"{name} to {NOOP}", {}).get("runs", ())
        ]
        axes.scatter([x for x, _ in points], [y for _, y in points], color=_COLOURS[name], label=name)
    axes.axvline(1, color=_COLOURS[NOOP], linewidth=0.8)
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases])
    axes.invert_yaxis()
    axes.set_title("As a share of the no-op's (each repeat)")
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=2)
