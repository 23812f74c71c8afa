"""The board's speed-ups as one picture."""

import io
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from sdpa_graph.bench.report.results import Report
from sdpa_graph.bench.report.targets import Standing, standings
from sdpa_graph.whole_files import write_whole

_COLOURS = {"met": "#0072b2", "missed": "#d55e00", "incomplete": "#8c8c8c"}
_INK, _FAINT = "#222222", "#666666"
_TICKS = 0.125, 0.25, 0.5, 0.7, 1, 1.4, 2, 3, 4, 8, 16
# The axis has room for every mean, and for all rows but those far beyond these.
_WIDEST_SPAN, _MARGIN = (0.4, 3.2), 1.08


def draw(report: Report, path: Path) -> None:
    machine = report.machine
    speedups = [x for x in standings(report) if x.target.measure.is_speedup and x.samples]
    # The salt keeps the file's ids from changing at each run.
    with matplotlib.rc_context({"svg.hashsalt": "board", "svg.fonttype": "none"}):
        figure = Figure(figsize=(9.5, 1.6 + 0.3 * len(speedups)), layout="constrained")
        axes = figure.subplots()
        low, high = _span(speedups)
        for place, standing in enumerate(speedups):
            _draw_group(axes, place, standing, low, high)
        labels = [f"{x.target.title} ({x.target.measure.unit})".replace("`", "") for x in speedups]
        axes.set_yticks(range(len(speedups)), labels, fontsize=9)
        axes.set(xscale="log", xlim=(low, high), ylim=(max(len(speedups), 1) - 0.5, -0.5))
        ticks = [tick for tick in _TICKS if low <= tick <= high]
        axes.set_xticks(ticks, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.axvline(1, color=_INK, linewidth=0.8)
        axes.grid(axis="x", color="#e6e6e6")
        axes.set_axisbelow(True)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.set_xlabel(fill(", ".join(f"{k} {v}" for k, v in machine.items() if k != "card"), 90))
        axes.xaxis.label.set(color=_FAINT, fontsize=8)
        figure.suptitle(f"Speed-up of sdpa_graph, {machine['card']}", weight="bold")
        figure.legend(handles=_legend(), loc="outside lower center", ncols=4, frameon=False)
        picture = io.BytesIO()
        figure.savefig(picture, format="svg", facecolor="white", metadata={"Date": None})
    write_whole(path, picture.getvalue())


def _span(speedups: Sequence[Standing]) -> tuple[float, float]:
    rows = [min(max(x, _WIDEST_SPAN[0]), _WIDEST_SPAN[1]) for s in speedups for x in s.samples]
    marks = [1.0, *rows, *(x for each in speedups for x in (each.target.goal, each.figure or 1))]
    return min(marks) / _MARGIN, max(marks) * _MARGIN


def _draw_group(axes: Axes, place: int, standing: Standing, low: float, high: float) -> None:
    mean, colour = standing.figure or 1, _COLOURS[standing.verdict]
    axes.barh(place, mean - 1, left=1, height=0.56, color=colour)
    for number, ratio in enumerate(standing.samples):
        shown = min(max(ratio, low * 1.02), high / 1.02)
        marker = "o" if shown == ratio else "<" if ratio < shown else ">"
        offset = (number % 5 - 2) * 0.08
        axes.plot(
            shown, place + offset, marker, color=_INK, alpha=0.55, ms=3.5, mec="white", mew=0.4
        )
    axes.plot([standing.target.goal] * 2, [place - 0.4, place + 0.4], color=_INK, linewidth=2)
    text = f"{mean:.2f}\N{MULTIPLICATION SIGN}"
    margin = axes.get_yaxis_transform()
    axes.text(1.01, place, text, transform=margin, va="center", c=colour, weight="bold", size=10)


def _legend() -> list[Line2D]:
    return [
        Line2D([], [], color=_COLOURS["met"], linewidth=8, label="on target"),
        Line2D([], [], color=_COLOURS["missed"], linewidth=8, label="short of it"),
        Line2D([], [], color=_INK, marker="|", ms=12, mew=2, linestyle="", label="target"),
        Line2D([], [], color=_INK, marker="o", ms=3.5, alpha=0.55, linestyle="", label="one row"),
    ]
