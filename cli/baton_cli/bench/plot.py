"""Latency against throughput, a line for each server."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from baton_cli.bench.results import Curve, Results
from baton_cli.client.files import check_writable
from baton_core.errors import StartupError

_PANELS = {"ttft_ms": "Time to first token (ms)", "tpot_ms": "Time per output token (ms)"}
_MARKERS = "osD^vP"


def check(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise StartupError(f"--plot {path}: end the name with .png, .svg or .pdf")
    check_writable(path)


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    figure.suptitle(
        f"{results.load}\nLines are medians, and bands reach the 99th percentile. "
        "Each point is labelled with its level of load.",
        fontsize=10,
    )
    for axes, (field, title) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for index, curve in enumerate(results.servers):
            _draw_curve(axes, curve, field, index)
        axes.set(xlabel="Output tokens per second", ylabel=title)
        axes.margins(x=0.08, y=0.1)
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    names = [curve.name for curve in results.servers]
    legend = figure.legend(figure.axes[0].lines, names, loc="outside lower center", ncols=4)
    for label in legend.get_texts():
        label.set_parse_math(False)
    with rc_context({"svg.fonttype": "none"}):  # text stays text
        figure.savefig(path, dpi=130)


def _draw_curve(axes: Axes, curve: Curve, field: str, index: int) -> None:
    points = [point for point in curve.points if getattr(point, field)]
    rates = [point.output_tokens_per_second for point in points]
    medians = [getattr(point, field).p50 for point in points]
    tails = [getattr(point, field).p99 for point in points]
    colour = f"C{index}"
    axes.plot(rates, medians, color=colour, marker=_MARKERS[index % len(_MARKERS)])
    axes.fill_between(rates, medians, tails, color=colour, alpha=0.15, linewidth=0)
    offset = (0, -13 if index % 2 else 7)  # two servers may well have points in one place
    for point, *place in zip(points, rates, medians, strict=True):
        axes.annotate(
            str(point.level.concurrency or point.level),
            (place[0], place[1]),
            xytext=offset,
            textcoords="offset points",
            ha="center",
            fontsize=8,
            color=colour,
        )
