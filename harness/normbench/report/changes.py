"""A comparison of two runs in words and tables."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from normbench.comparison.changes import (
    FAIL,
    OTHER_ALLOCATOR,
    OTHER_HARDWARE,
    UNDECIDED,
    VERDICTS,
    Change,
    Comparison,
)
from normbench.records.results import Finding, Row
from normbench.records.summary import conditions, counted, grouped, operation, who
from normbench.report.document import Block, Cell, Table, Text, duration
from normbench.report.grades import grade_text, units_text

ALL_SHOWN = 60
"""Of more results than this, only the slower and the faster are listed."""
_MISSING_SHOWN = 12
_OBSTACLES = {
    OTHER_HARDWARE: "The machines differ in {}. Code ranks differently on other hardware.",
    OTHER_ALLOCATOR: "The runs got their memory on different terms in {}: in one of them, freed "
    "memory went back to the system.",
}


def verdict_last(found: Comparison, percent: float | None) -> list[Block]:
    """For a terminal, where the eye rests at the end."""
    verdict, notes, tables = account(found, percent)
    return [*tables, *notes, verdict]


def account(found: Comparison, percent: float | None) -> tuple[Text, list[Text], list[Table]]:
    """The verdict, the notes on it, and the tables."""
    tables = [
        _statuses(found.statuses),
        _backends(found.judged),
        *_times(found.changes),
        _accuracy(found.accuracy),
        _findings(found.findings),
        _missing("Only in the old run", found.only_old),
        _missing("Only in the new run", found.only_new),
        Table(
            "Environment",
            ("fact", "old", "new"),
            [(fact, old or "none", new or "none") for fact, old, new in found.environment],
        ),
    ]
    notes = list(map(Text, _notes(found, percent)))
    return Text(_verdict(found, percent), "strong"), notes, [t for t in tables if t.rows]


def _setting(row: Row) -> str:
    return f"{operation(row)}, {row.dtype} ({conditions(row)})"


def _case(row: Row) -> str:
    return f"{row.shape} {_setting(row)}"


def _percent(ratio: float) -> str:
    gain = 100 * (ratio - 1)
    if abs(gain) < 9.95:
        return f"{gain:+.1f}"
    return f"{gain:+.0f}" if gain < 9999.5 else f"+{units_text(gain)}"


def _backends(changes: Sequence[Change]) -> Table:
    rows = []
    for backend, own in grouped(changes, lambda change: who(change.new)).items():
        mean = statistics.geometric_mean(change.shift.value for change in own)
        counts = map([change.verdict for change in own].count, VERDICTS)
        rows.append((backend, f"{_percent(mean)}%", *map(str, counts)))
    headers = ("backend", "mean change", *VERDICTS)
    return Table("Time by backend", headers, rows, range(1, len(headers)))


def _times(changes: Sequence[Change]) -> Iterator[Table]:
    if len(changes) > ALL_SHOWN:
        moved = [change for change in changes if change.verdict in ("slower", "faster")]
        changes = sorted(moved, key=lambda change: -change.shift.low)
    for title, group in grouped(changes, lambda change: _setting(change.new)).items():
        rows: list[Sequence[Cell | str]] = [
            (
                c.new.shape,
                c.new.backend,
                *(duration(row.median_us or 0.0) for row in (c.old, c.new)),
                f"{_percent(c.shift.value)}% ({_percent(c.shift.low)} to {_percent(c.shift.high)})",
                Cell(c.verdict, c.verdict),
            )
            for c in group
        ]
        yield Table(
            title, ("shape", "backend", "old", "new", "change", "verdict"), rows, range(2, 5)
        )


def _statuses(pairs: Sequence[tuple[Row, Row]]) -> Table:
    ordered = sorted(pairs, key=lambda pair: pair[0].status != "ok")
    rows = []
    for (backend, was, now), own in grouped(
        ordered, lambda pair: (who(pair[1]), pair[0].status, pair[1].status)
    ).items():
        first = own[0][1]
        where = _case(first) + f" and {len(own) - 1} more" * (len(own) > 1)
        detail = (own[0][0] if first.status == "ok" else first).detail[:300]
        rows.append(
            (backend, Cell(was, was), Cell(now, now), ": ".join(filter(None, [where, detail])))
        )
    return Table("Status", ("backend", "old", "new", "on"), rows)


def _accuracy(pairs: Sequence[tuple[Row, Row]]) -> Table:
    rows = [(new.backend, grade_text(old), grade_text(new), _case(new)) for old, new in pairs]
    return Table("Accuracy: grade and worst error in units", ("backend", "old", "new", "on"), rows)


def _findings(pairs: Sequence[tuple[Finding, Finding]]) -> Table:
    rows = [
        (
            who(new),
            grade_text(old),
            grade_text(new),
            f"{new.kind}: {new.op} {new.direction}, {new.dtype}",
        )
        for old, new in pairs
    ]
    return Table("Checks: grade and worst error in units", ("backend", "old", "new", "on"), rows)


def _missing(title: str, rows: Sequence[Row]) -> Table:
    cases = [
        (_case(own[0]), ", ".join(row.backend for row in own))
        for own in grouped(rows, lambda row: row.case).values()
    ]
    if len(cases) > _MISSING_SHOWN:
        cases[_MISSING_SHOWN:] = [(f"and {len(cases) - _MISSING_SHOWN:,} more", "")]
    return Table(f"{title}: {counted(len(rows), 'result')}", ("case", "backends"), cases)


def _notes(found: Comparison, percent: float | None) -> Iterator[str]:
    changes = found.judged
    if changes and found.revision:
        yield (
            f"Change: in time, since {found.revision}, with both timed in the same rounds. "
            "Brackets hold the 95% interval."
        )
    elif changes:
        yield "Change: in time, less the machine's drift. Brackets hold the 95% interval."
    if controls := dict.fromkeys(c.control for c in found.changes if c.is_control):
        yield f"Drift is read from the copy limit and {', '.join(controls)}, which is unchanged."
    if len(found.changes) > ALL_SHOWN:
        yield f"Of {len(found.changes):,} results, only the slower and the faster are listed."
    for obstacle, own in grouped(changes, lambda change: change.obstacle).items():
        if obstacle:
            yield _OBSTACLES[obstacle].format(counted(len(own), "result"))
    if any(c.old.host != c.new.host and not c.obstacle for c in changes):
        yield "The host names differ, but the hardware is the same."
    if not found.revision and (alone := sum(not change.control for change in changes)):
        yield (
            f"No unchanged backend shows the drift in {counted(alone, 'result')}, so the interval "
            "spans the change on the clock and against the copy. For a surer answer, time one in "
            "both runs, such as --backend torch."
        )


def _open_ends(found: Comparison, percent: float) -> Iterator[str]:
    """What keeps a gate from passing, each with its remedy."""
    vague = [change for change in found.undecided_at(percent) if not change.obstacle]
    if vague:
        remedy = "Stop other programs, or raise --budget"
        remedy += "" if found.revision else "; or time both revisions in one run, with --against"
        yield (
            f"A slowdown of {percent:g}% is neither shown nor ruled out in "
            f"{counted(len(vague), 'result')}. {remedy}."
        )
    if unlike := [change for change in found.judged if change.obstacle]:
        yield f"{counted(len(unlike), 'result')} timed on unlike terms. Time both with --against."
    if found.unmatched or not found.judged:
        remedy = "Give both runs the same backends, under the same names, and the same cases"
        if found.revision:
            remedy = "Choose a revision at which git has this backend, and it is right"
        count = counted(len(found.unmatched), "result")
        yield f"{count} had no time to be compared with. {remedy}."
    if found.unchecked:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in found.unchecked))
        yield f"No case of {kinds} was checked. Handle those cases, or declare the limit in both."


def _verdict(found: Comparison, percent: float | None) -> str:
    verdicts = [change.verdict for change in found.judged]
    tally = ", ".join(f"{verdicts.count(word):,} {word}" for word in VERDICTS)
    faults = [f"{counted(len(found.broken), 'result')} no longer ok"] if found.broken else []
    if found.spoilt:
        faults.append(f"newly failing on {', '.join(dict.fromkeys(f.kind for f in found.spoilt))}")
    if percent is None:
        unmatched = "no cases match" + " that both runs timed" * bool(found.statuses)
        sentence = "; ".join([tally if verdicts else unmatched, *faults])
        return f"{sentence[0].upper()}{sentence[1:]}."
    if slower := found.slower_than(percent):
        faults.append(f"{counted(len(slower), 'result')} slower by more than {percent:g}%")
    in_all = f" In all: {tally}." * bool(verdicts)
    if found.gate(percent) == FAIL:
        return f"FAIL: {'; '.join(faults)}.{in_all}"
    if found.gate(percent) == UNDECIDED:
        return f"UNDECIDED: {' '.join(_open_ends(found, percent))}{in_all}"
    return f"Pass: nothing is slower by more than {percent:g}%.{in_all}"
