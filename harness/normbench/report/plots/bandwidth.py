"""Bandwidth against size, under the copy limit."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from matplotlib.axes import Axes

from normbench.records.results import Row
from normbench.records.summary import grouped, operation
from normbench.report.plots.drawing import GREY, Panel, log_range, log_ticks
from normbench.report.sources import Source

MOST_PANELS = 12
"""Beyond this, panels are pooled: first over dtypes, then over layouts, then over operations."""
_POOLINGS: tuple[Callable[[Row], object], ...] = (
    lambda row: (operation(row), row.dtype),
    operation,
    lambda row: (row.op, row.direction),
    lambda row: row.direction,
    lambda row: None,
)
_COPY = "copy limit"
Point: TypeAlias = tuple[float, float]
"""Bytes moved, and GB/s."""
Limits: TypeAlias = tuple[tuple[float, float], tuple[float, float]]


def panels(sources: Sequence[Source], colours: Mapping[str, str]) -> list[Panel]:
    """Panels on one device have the same axes, and like panels of several runs are neighbours."""
    timed = [(source, [row for row in source.rows if row.status == "ok"]) for source in sources]
    for pooling in _POOLINGS:
        groups = [(s, k, own) for s, rows in timed for k, own in grouped(rows, pooling).items()]
        if len(groups) <= MOST_PANELS:
            break
    devices = grouped((row for _, rows in timed for row in rows), lambda row: row.device)
    limits = {device: _limits(rows) for device, rows in devices.items()}
    return [
        _panel(source, rows, colours, limits[rows[0].device])
        for alike in grouped(groups, lambda group: (group[0].conditions, group[1])).values()
        for source, _, rows in alike
    ]


def _point(row: Row) -> Point:
    return (row.gb_per_s or 0.0) * (row.median_us or 0.0) * 1e3, row.gb_per_s or 0.0


def _copies(rows: Sequence[Row]) -> list[Point]:
    cases = {row.case: (_point(row)[0], row.copy_us) for row in rows}
    return [(size, size / time / 1e3) for size, time in cases.values() if time]


def _limits(rows: Sequence[Row]) -> Limits:
    sizes, rates = zip(*map(_point, rows), *_copies(rows), strict=True)
    return log_range(sizes), log_range(rates)


def _panel(
    source: Source, rows: Sequence[Row], colours: Mapping[str, str], limits: Limits
) -> Panel:
    backends = grouped(rows, lambda row: row.backend)
    looks: dict[str, dict[str, Any]] = {name: {"color": colours[name]} for name in backends}
    points = {name: list(map(_point, own)) for name, own in backends.items()}
    if copies := _copies(rows):
        looks[_COPY], points[_COPY] = {"color": GREY, "linestyle": "--"}, copies
    return Panel(f"{_scope(rows)}\n{source.title}", partial(_draw, points, looks, limits), looks)


def _scope(rows: Sequence[Row]) -> str:
    """What the rows have in common, and how many they hold of whatever varies."""
    if len({(operation(row), row.dtype) for row in rows}) == 1:
        return f"{operation(rows[0])}, {rows[0].dtype}"
    parts: list[str] = []
    for column in ("op", "direction", "layout", "input", "dtype"):
        values = {getattr(row, column) for row in rows}
        parts += (
            [f"{len(values)} {column}s"] if len(values) > 1 else values - {"contiguous", "normal"}
        )
    return ", ".join(parts)


def _trend(points: Sequence[Point]) -> list[Point]:
    """The geometric mean of the cases in each doubling of size."""
    bins = grouped(sorted(points), lambda point: round(math.log2(point[0]))).values()
    mean = statistics.geometric_mean
    return [(mean(size for size, _ in own), mean(rate for _, rate in own)) for own in bins]


def _draw(
    points: Mapping[str, Sequence[Point]],
    looks: Mapping[str, Mapping[str, Any]],
    limits: Limits,
    axes: Axes,
) -> None:
    for name, own in points.items():
        dot = {"markersize": 4} if len(own) <= 30 else {"markersize": 2, "alpha": 0.3}
        axes.plot(
            *zip(*own, strict=True), "o", color=looks[name]["color"], markeredgewidth=0, **dot
        )
        axes.plot(*zip(*_trend(own), strict=True), **looks[name])
    axes.set(xscale="log", yscale="log", xlim=limits[0], ylim=limits[1])
    axes.set(xlabel="bytes read and written", ylabel="GB/s")
    log_ticks(axes.xaxis, limits[0], _size_text)
    log_ticks(axes.yaxis, limits[1], "{:g}".format)


def _size_text(size: float) -> str:
    power = min(max(int(math.log10(size) / 3 + 1e-9), 0), 3)
    return f"{size / 1000**power:g} {('B', 'kB', 'MB', 'GB')[power]}"
