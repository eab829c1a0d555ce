"""The page's tables: the speed-up heat maps, the check matrices and the environment."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from normbench.records import Checks, Finding, Row
from normbench.report.sources import Source
from normbench.show.grades import bias_text, error_text, grade_text, who
from normbench.show.style import duration, figure
from normbench.store import Run, facts
from normbench.summary import (
    Standing,
    baseline_text,
    by_operation,
    dtypes_that_ran,
    grouped,
    is_noisy,
    operation,
    ran,
    worst,
)

FEW_CASES = 40
"""With more, a heat map shows means, and the cases are folded away beneath it."""
Item = TypeVar("Item")


@dataclass(frozen=True)
class Cell:
    text: str = ""
    note: str = ""
    look: str = ""
    """Class names in the style sheet."""
    hint: str = ""


@dataclass(frozen=True)
class Grid:
    title: str
    columns: Sequence[str]
    rows: Sequence[tuple[Cell, Sequence[Cell]]]
    folded: Sequence[Grid] = field(default_factory=list)


def _crossed(
    items: Sequence[Item],
    label: Callable[[Item], Cell],
    column: Callable[[Item], str],
    cell: Callable[[Sequence[Item]], Cell],
    title: str,
    folded: Sequence[Grid] = (),
) -> Grid:
    columns, rows = list(grouped(items, column)), []
    for heading, own in grouped(items, label).items():
        cells = grouped(own, column)
        rows.append((heading, [cell(cells[name]) if name in cells else Cell() for name in columns]))
    return Grid(title, columns, rows, folded)


def heat_maps(sources: Sequence[Source]) -> list[Grid]:
    return [grid for source in sources for grid in _heat_maps(source)]


def _heat_maps(source: Source) -> list[Grid]:
    def backend(row: Row) -> str:
        return row.backend

    def case(row: Row) -> Cell:
        return Cell(row.shape, f"{row.dtype} {row.name}".strip())

    def kind(row: Row) -> Cell:
        return Cell(operation(row), row.dtype if by_dtype else "")

    rows = [row for row in source.rows if row.status != "unavailable"]
    by_dtype = len({(operation(row), row.dtype) for row in rows}) <= FEW_CASES
    against = f", over {baseline_text(rows)}" if baseline_text(rows) else ""
    each = [
        _crossed(own, case, backend, _case_cell, f"{name}{against}: {source.title}")
        for name, own in grouped(rows, operation).items()
    ]
    if len({row.case for row in rows}) <= FEW_CASES:
        return each
    title = f"Geometric mean{against}: {source.title}"
    return [_crossed(rows, kind, backend, _mean_cell, title, each)]


def _heat(speedup: float) -> str:
    """A shade for each half doubling, up to four times either way."""
    return f"heat{4 + max(-4, min(4, round(2 * math.log2(speedup))))}"


def _case_cell(rows: Sequence[Row]) -> Cell:
    row = rows[0]
    if row.status != "ok":
        return Cell(row.status, look=row.status, hint=row.detail[:300])
    time, place = "~" * is_noisy(row) + duration(row.median_us or 0.0), " best" * bool(row.place)
    if row.grade == "coarse" or row.bias:  # A quick time that costs accuracy says so.
        time = f"{time}, {grade_text(row)}"
    if not (row.speedup and row.speedup_low and row.speedup_high):
        return Cell(time, look=place)
    interval = f"{figure(row.speedup_low)}x to {figure(row.speedup_high)}x"
    return Cell(f"{figure(row.speedup)}x", time, _heat(row.speedup) + place, interval)


def _mean_cell(rows: Sequence[Row]) -> Cell:
    standing = Standing.of(rows)
    if not standing.timed:
        return _case_cell(rows)
    count = f"{standing.timed} of {len(rows)} timed"
    if not (standing.speedup and standing.lowest):
        return Cell(note=count)
    note = count if standing.timed < len(rows) else f"lowest {figure(standing.lowest)}x"
    return Cell(f"{figure(standing.speedup)}x", note, _heat(standing.speedup))


def check_matrices(checks: Checks) -> list[Grid]:
    """With several operations, the worst of them all comes first and each is folded beneath."""
    groups = by_operation(checks.findings)
    graded = [finding for own in groups.values() for finding in own]
    each = [_matrix(name, own, checks) for name, own in groups.items()]
    return [_matrix(f"{len(each)} operations", graded, checks, each)] if len(each) > 1 else each


def _matrix(
    name: str, findings: Sequence[Finding], checks: Checks, folded: Sequence[Grid] = ()
) -> Grid:
    def kind(finding: Finding) -> Cell:
        return Cell(finding.kind, "" if finding.tier == "core" else finding.tier)

    dtypes, present = dtypes_that_ran(findings), grouped(filter(ran, findings), who)
    ordered = sorted((f for f in findings if who(f) in present), key=lambda f: f.tier != "core")
    grid = _crossed(ordered, kind, who, _grade_cell, f"{name}, over {dtypes}")
    ops, rows = {(f.op, f.direction) for f in findings}, list(grid.rows)
    observed = grouped((p for p in checks.properties if (p.op, p.direction) in ops), who)
    for quality in ("repeatable", "batch_invariant") if observed else ():
        held = [[getattr(p, quality) for p in observed.get(name, ())] for name in grid.columns]
        cells = [Cell("yes" if all(values) else "no") if values else Cell() for values in held]
        rows.append((Cell(quality.replace("_", "-"), "property"), cells))
    if any(biases := [bias_text(present[name]) for name in grid.columns]):
        rows.append((Cell("rounding bias", "property"), list(map(Cell, biases))))
    return Grid(grid.title, grid.columns, rows, folded)


def _grade_cell(findings: Sequence[Finding]) -> Cell:
    finding = worst(findings)
    word = finding.grade or finding.status
    shown = word.upper() if finding.cause else word
    return Cell(f"{shown} {error_text(finding)}".strip(), look=word, hint=finding.case)


def environment(runs: Mapping[str, Run]) -> Grid:
    """A column for each host of each run. The facts that differ stand out."""
    columns = {}
    for name, run in runs.items():
        hosts, common = facts.by_host(run.environment), facts.settings(run.environment)
        for host, known in hosts.items():
            started = {"started": str(run.environment.get("started", ""))}
            columns[f"{name} on {host}" if len(hosts) > 1 else name] = started | known | common
    rows = []
    for fact in dict.fromkeys(fact for known in columns.values() for fact in known):
        values = [known.get(fact, "") for known in columns.values()]
        look = "fact differs" if len(set(values)) > 1 and fact != "started" else "fact"
        rows.append((Cell(fact), [Cell(value, look=look) for value in values]))
    return Grid("", list(columns), rows)
