"""The board's speed-ups as one picture."""

import io
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from sdpa_graph.bench.report.results import Report
from sdpa_graph.bench.report.targets import standings
from sdpa_graph.escaping import printable
from sdpa_graph.whole_files import write_whole

_COLOURS = {"met": "#0072b2", "missed": "#d55e00", "incomplete": "#8c8c8c"}
_KEY = "Blue is on target, and orange short of it. A stroke is the target, and a dot one row."


# The salt keeps the file's ids from changing at each run.
@matplotlib.rc_context({"svg.hashsalt": "board", "svg.fonttype": "none", "font.size": 9})
def draw(report: Report, path: Path) -> None:
    speedups = [x for x in standings(report) if x.target.measure.is_speedup and x.samples]
    figure = Figure(figsize=(9.5, 1.4 + 0.28 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    for at, x in enumerate(speedups):
        mean, colour = x.figure or 1, _COLOURS[x.verdict]
        axes.barh(at, mean - 1, left=1, height=0.56, color=colour)
        axes.plot(x.samples, [at] * len(x.samples), "ko", alpha=0.5, ms=3.5, mec="white", mew=0.4)
        axes.vlines(x.target.goal, at - 0.4, at + 0.4, "black", linewidth=2)
        margin = axes.get_yaxis_transform()
        axes.text(1.01, at, f"{mean:.2f}", transform=margin, va="center", c=colour, weight="bold")
    labels = [f"{x.target.title} ({x.target.measure.unit})".replace("`", "") for x in speedups]
    axes.set_yticks(range(len(speedups)), labels)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.set(ylim=(max(len(speedups), 1) - 0.5, -0.5), axisbelow=True, xlabel=_KEY, frame_on=False)
    axes.grid(axis="x", color="#d9d9d9")
    axes.tick_params(length=0)
    title = printable(f"Speed-up of sdpa_graph, {report.card}")
    figure.suptitle(title, weight="bold", parse_math=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", facecolor="white", metadata={"Date": None})
    write_whole(path, picture.getvalue())
