"""What the plots share. Matplotlib never reads a name as mathematics, or hides it."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from normbench.report.document import printable
from normbench.store import Run

GREY = "#57606a"
_PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#6f42c1", "#8c564b", "#9a9a00", "#000000"),
)
_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "svg.hashsalt": "normbench",
}
_COLUMNS = 3
_LEFT, _PLOT_WIDTH, _RIGHT = 0.7, 3.6, 0.3
_TOP, _PLOT_HEIGHT, _AXIS, _LEGEND_LINE = 0.5, 2.3, 0.55, 0.19
"""Inches. A fixed layout takes half the time of one that Matplotlib works out."""


@dataclass(frozen=True)
class Panel:
    title: str
    draw: Callable[[Axes], None]
    legend: Mapping[str, Mapping[str, Any]]
    """The look of the line or marker beside each label."""

    @property
    def legend_columns(self) -> int:
        return 3 if max(map(len, self.legend)) <= 14 else 2

    @property
    def legend_lines(self) -> int:
        return math.ceil(len(self.legend) / self.legend_columns)


def colours(runs: Sequence[Run]) -> dict[str, str]:
    """A backend has the same one in every plot."""
    backends = dict.fromkeys(row.backend for run in runs for row in run.rows if row.status == "ok")
    return dict(zip(backends, itertools.cycle(_PALETTE)))


def image(panels: Sequence[Panel], kind: str) -> bytes:
    columns = 2 if len(panels) == 4 else min(len(panels), _COLUMNS)
    rows, width = math.ceil(len(panels) / columns), _LEFT + _PLOT_WIDTH + _RIGHT
    below = _AXIS + _LEGEND_LINE * max(panel.legend_lines for panel in panels) + 0.1
    height, content = _TOP + _PLOT_HEIGHT + below, io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(columns * width, rows * height))
        for index, panel in enumerate(panels):
            row, column = divmod(index, columns)
            left, bottom = column + _LEFT / width, rows - 1 - row + below / height
            size = _PLOT_WIDTH / width / columns, _PLOT_HEIGHT / height / rows
            _draw(figure.add_axes((left / columns, bottom / rows, *size)), panel)
        figure.savefig(content, format=kind, dpi=150, metadata={"Date": None})
    return content.getvalue()


def _draw(axes: Axes, panel: Panel) -> None:
    panel.draw(axes)
    title = "\n".join(_shortened(line, 58) for line in panel.title.split("\n", 1))
    axes.set_title(title, loc="left", x=-0.12, y=1.01)
    legend = axes.legend(
        [Line2D([], [], **look) for look in panel.legend.values()],
        ["name"] * len(panel.legend),  # A label that starts with an underscore would be dropped.
        loc="upper center",
        bbox_to_anchor=(0.45, -(_AXIS - 0.08) / _PLOT_HEIGHT),
        ncols=panel.legend_columns,
        frameon=False,
        columnspacing=1.2,
    )
    for label, name in zip(legend.get_texts(), panel.legend, strict=True):
        label.set_text(_shortened(name, 26))


def _shortened(content: str, most: int) -> str:
    plain = " ".join(printable(content).split())
    half = (most - 1) // 2
    return plain if len(plain) <= most else f"{plain[:half]}…{plain[-half:]}"


def log_range(values: Sequence[float]) -> tuple[float, float]:
    """Limits that hold the values with room to spare, and at least two ticks."""
    low, high = min(values), max(values)
    room = max((high / low) ** 0.06, math.sqrt(6 * low / high))
    return low / room, high * room


def log_ticks(axis: Axis, limits: tuple[float, float], label: Callable[[float], str]) -> None:
    first, last = math.floor(math.log10(limits[0])), math.ceil(math.log10(limits[1]))
    steps = (1, 2, 5) if limits[1] / limits[0] < 100 else (1,)
    powers = range(first, last + 1, 1 + (last - first) // 8)
    ticks = [step * 10.0**power for power in powers for step in steps]
    ticks = [tick for tick in ticks if limits[0] <= tick <= limits[1]]
    axis.set_ticks(ticks, labels=list(map(label, ticks)))
    axis.set_ticks([], minor=True)
