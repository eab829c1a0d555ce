"""The page's heat maps of speed-ups."""

from __future__ import annotations

import math
from collections.abc import Sequence

from normbench.records.results import Row
from normbench.records.summary import Score, baseline_text, grouped, is_noisy, operation
from normbench.report.document import Block, Cell, Group, crossed, duration, figure
from normbench.report.grades import grade_text
from normbench.report.sources import Source

FEW_CASES = 40
"""With more, a heat map shows means, and the cases are folded away beneath it."""


def heat_maps(source: Source) -> list[Block]:
    def backend(row: Row) -> str:
        return row.backend

    def case(row: Row) -> Cell:
        return Cell(row.shape, note=f"{row.dtype} {row.name}".strip())

    def kind(row: Row) -> Cell:
        return Cell(operation(row), note=row.dtype if by_dtype else "")

    rows = [row for row in source.rows if row.status != "unavailable"]
    by_dtype = len({(operation(row), row.dtype) for row in rows}) <= FEW_CASES
    against = f", over {baseline_text(rows)}" if baseline_text(rows) else ""
    each = [
        crossed(f"{name}{against}: {source.title}", own, case, backend, _case_cell)
        for name, own in grouped(rows, operation).items()
    ]
    if len({row.case for row in rows}) <= FEW_CASES:
        return [*each]
    title = f"Geometric mean{against}: {source.title}"
    folded = (Group([table], table.title, "folded") for table in each)
    return [crossed(title, rows, kind, backend, _mean_cell), *folded]


def _heat(speedup: float) -> str:
    """A shade for each half doubling, up to four times either way."""
    return f"heat{4 + max(-4, min(4, round(2 * math.log2(speedup))))}"


def _case_cell(rows: Sequence[Row]) -> Cell:
    row = rows[0]
    if row.status != "ok":
        return Cell(row.status, style=row.status, hint=row.detail[:300])
    time, place = "~" * is_noisy(row) + duration(row.median_us or 0.0), " strong" * bool(row.place)
    if row.grade == "coarse" or row.bias:  # A quick time that costs accuracy says so.
        time = f"{time}, {grade_text(row)}"
    if not (row.speedup and row.speedup_low and row.speedup_high):
        return Cell(time, style=place)
    interval = f"{figure(row.speedup_low)}x to {figure(row.speedup_high)}x"
    return Cell(f"{figure(row.speedup)}x", _heat(row.speedup) + place, time, interval)


def _mean_cell(rows: Sequence[Row]) -> Cell:
    score = Score.of(rows)
    if not score.timed:
        return _case_cell(rows)
    count = f"{score.timed} of {len(rows)} timed"
    if not (score.speedup and score.lowest):
        return Cell(note=count)
    note = count if score.timed < len(rows) else f"lowest {figure(score.lowest)}x"
    return Cell(f"{figure(score.speedup)}x", _heat(score.speedup), note)
