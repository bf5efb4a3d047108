"""Draw the report's charts as inline SVG. A series has the same color in a chart and in its HTML legend."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from lmppl.reporting.escaping import escape_control_characters

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555")
MAX_LABEL_LENGTH = 26
_STYLE: Any = {
    "svg.fonttype": "none",  # emit text elements, which use the browser's fonts
    "svg.hashsalt": "lmppl",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
}


@dataclass
class Series:
    label: str
    color_index: int
    x: Sequence[float]
    y: Sequence[float]
    band: Sequence[Sequence[float] | None] = ()  # an interval for each point


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def draw_dot_plot(series: Sequence[Series], xlabel: str) -> str:
    """Draw one row per series, with its value and confidence interval."""
    with _create_axes(0.8 + 0.3 * len(series)) as (axes, render_svg):
        for row, item in enumerate(series):
            if interval := item.band[0]:
                axes.plot(interval, [row, row], color=get_color(item.color_index), linewidth=2)
            axes.plot(item.x, [row], "o", color=get_color(item.color_index))
        labels = [escape_control_characters(item.label) for item in series]
        axes.set_yticks(
            range(len(series)),
            [
                label if len(label) <= MAX_LABEL_LENGTH else f"…{label[1 - MAX_LABEL_LENGTH :]}"
                for label in labels
            ],
        )
        axes.set(xlabel=xlabel, ylim=(len(series) - 0.5, -0.5))
        _configure_axis(axes.xaxis, axes.set_xscale, [item.x[0] for item in series])
        return render_svg()


def draw_line_plot(series: Sequence[Series], xlabel: str, ylabel: str) -> str:
    with _create_axes(2.9) as (axes, render_svg):
        for item in series:
            axes.plot(item.x, item.y, "o-", markersize=4, color=get_color(item.color_index))
            if any(item.band):
                low, high = np.array([interval or (np.nan, np.nan) for interval in item.band]).T
                # A band needs two adjacent intervals, so each is also drawn as a line.
                axes.vlines(item.x, low, high, color=get_color(item.color_index), alpha=0.3, linewidth=1)
                axes.fill_between(
                    item.x, low, high, color=get_color(item.color_index), alpha=0.15, linewidth=0
                )
        axes.set(xlabel=escape_control_characters(xlabel), ylabel=ylabel)
        ticks = sorted({x for item in series for x in item.x})
        _configure_axis(axes.xaxis, axes.set_xscale, ticks)
        axes.set_xticks(ticks[:: -(-len(ticks) // 8)])
        _configure_axis(axes.yaxis, axes.set_yscale, [y for item in series for y in item.y])
        return render_svg()


def draw_histograms(series: Sequence[Series], xlabel: str) -> str:
    """Draw a histogram of each series' `x`, between the 0.5th and 99.5th percentiles."""
    with _create_axes(2.9) as (axes, render_svg):
        quantiles = np.array([np.quantile(item.x, [0.005, 0.995]) for item in series])
        bins = int(np.clip(2 * np.sqrt(max(len(item.x) for item in series)), 8, 70))
        for item in series:
            counts, edges = np.histogram(item.x, bins, (quantiles.min(), quantiles.max()))
            axes.plot(
                (edges[1:] + edges[:-1]) / 2, 100 * counts / len(item.x), color=get_color(item.color_index)
            )
        axes.set(xlabel=xlabel, ylabel="% of documents")
        return render_svg()


def _configure_axis(axis: Any, set_scale: Callable[[str], None], values: Sequence[float]) -> None:
    if min(values) > 0 and max(values) > 12 * min(values):
        set_scale("log")
        axis.set_major_locator(LogLocator(subs=(1, 3) if max(values) < 100 * min(values) else (1,)))
        axis.set_minor_formatter(NullFormatter())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))


@contextmanager
def _create_axes(height: float) -> Iterator[tuple[Any, Callable[[], str]]]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has the fonts
        figure = Figure((4.8, height), layout="constrained")

        def render_svg() -> str:
            buffer = io.StringIO()
            figure.savefig(
                buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
            )
            svg = buffer.getvalue()
            return re.sub(r' (xmlns(:\w+)?|width|height)="[^"]*"', "", svg[svg.index("<svg") :], count=4)

        yield figure.subplots(), render_svg
