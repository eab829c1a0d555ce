"""Speed against accuracy: a point for each backend and dtype."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from normbench.records.summary import grouped
from normbench.report.plots.drawing import GREY, Panel, log_range, log_ticks
from normbench.report.sources import Source

_MARKERS = {"float64": "D", "float32": "o", "float16": "s", "bfloat16": "^"}
_LEAST_UNITS, _MOST_UNITS = 0.1, 1e6
"""Errors beyond these are drawn at the edge."""


@dataclass(frozen=True)
class _Point:
    units: float
    speed: float
    look: Mapping[str, Any]


def panels(sources: Sequence[Source], colours: Mapping[str, str]) -> list[Panel]:
    return [_panel(source, colours) for source in sources]


def _panel(source: Source, colours: Mapping[str, str]) -> Panel:
    timed = [row for row in source.rows if row.status == "ok"]
    relative = [row for row in timed if row.speedup]
    ops, device = {row.op for row in timed}, timed[0].device
    core = [f for f in source.findings if f.tier == "core" and f.device == device and f.op in ops]
    errors: dict[tuple[str, str], float] = {}
    for records in (core, source.rows):
        for record in records:
            key, units = (record.backend, record.dtype), record.error_units or 0.0
            errors[key] = max(
                errors.get(key, _LEAST_UNITS), math.inf if math.isnan(units) else units
            )
    wrong = {
        (r.backend, r.dtype)
        for records in (core, source.rows)
        for r in records
        if r.grade == "wrong"
    }
    points, legend, dtypes = [], {}, {}
    for (backend, dtype), own in grouped(relative or timed, lambda r: (r.backend, r.dtype)).items():
        speed = statistics.geometric_mean(row.speedup or row.gb_per_s or 0.0 for row in own)
        shape = {"marker": _MARKERS.get(dtype, "P"), "linestyle": ""}
        look = shape | {"color": colours[backend]}
        look |= {"fillstyle": "none"} if (backend, dtype) in wrong else {}
        points.append(_Point(min(errors[backend, dtype], _MOST_UNITS), speed, look))
        legend[backend], dtypes[dtype] = {"color": colours[backend]}, shape | {"color": GREY}
    title = f"{'Speed-up' if relative else 'Bandwidth'} against error\n{source.title}"
    return Panel(title, partial(_draw, points, bool(relative)), legend | dtypes)


def _draw(points: Sequence[_Point], relative: bool, axes: Axes) -> None:
    for point in points:
        axes.plot(point.units, point.speed, markersize=7, alpha=0.85, **point.look)
    units = log_range([1.0, *(point.units for point in points)])
    speeds = log_range([point.speed for point in points])
    axes.set(xscale="log", yscale="log", xlim=units, ylim=speeds, xlabel="worst error in units")
    axes.set_ylabel("speed-up, geometric mean" if relative else "GB/s, geometric mean")
    log_ticks(axes.xaxis, units, lambda tick: "1e6+" if tick == _MOST_UNITS else f"{tick:g}")
    log_ticks(axes.yaxis, speeds, lambda tick: f"{tick:g}" + "x" * relative)
