"""The matrix of grades: a row for each kind of check, and a column for each backend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from normbench.records.results import INCOMPLETE, Checks, Finding
from normbench.records.summary import by_operation, dtypes_that_ran, grouped, ran, who, worst
from normbench.report.document import Block, Cell, Group, Table, Text
from normbench.report.grades import LEGEND, bias_text, error_text, notes, shown_cells, units_text

_TERMINAL_COLUMNS = 4


def for_a_terminal(checks: Checks) -> Iterator[Block]:
    for name, own in by_operation(checks.findings).items():
        backends = _backends(own)
        for start in range(0, len(backends), _TERMINAL_COLUMNS):
            yield _matrix(name, own, checks, backends[start : start + _TERMINAL_COLUMNS])
    yield _legend(checks)
    if checks.differences and checks.properties:
        pairs = grouped(checks.differences, lambda d: f"{who(d)} and {d.other}")
        rows = [
            (
                pair,
                *map(
                    units_text, (max(d.ordinary_units for d in own), max(d.core_units for d in own))
                ),
            )
            for pair, own in pairs.items()
        ]
        headers = "backends", "on ordinary input", "on any core kind"
        yield Table("How far backends differ, in units", headers, rows, range(1, 3))


def for_a_page(checks: Checks) -> Iterator[Block]:
    """With several operations, the worst of them all comes first and each is folded beneath."""
    groups = by_operation(checks.findings)
    if len(groups) > 1:
        graded = [finding for own in groups.values() for finding in own]
        yield _matrix(f"{len(groups)} operations", graded, checks, _backends(graded))
    for name, own in groups.items():
        matrix = _matrix(name, own, checks, _backends(own))
        yield Group([matrix], name, "folded") if len(groups) > 1 else matrix
    yield _legend(checks)


def _backends(findings: Sequence[Finding]) -> list[str]:
    return [name for name, own in grouped(findings, who).items() if any(map(ran, own))]


def _legend(checks: Checks) -> Group:
    shown = bool(by_operation(checks.findings))
    return Group([Text(LEGEND, "aside"), *notes(shown_cells(checks.findings))] * shown)


def _matrix(name: str, findings: Sequence[Finding], checks: Checks, backends: list[str]) -> Table:
    rows: list[list[Cell | str]] = []
    for tier in ("core", "extreme"):
        kinds = grouped((f for f in findings if f.tier == tier), lambda f: f.kind)
        rows += [[Cell(f"{tier}:", "subheading")]] * bool(kinds and tier != "core")
        for kind, own in kinds.items():
            cells = grouped(own, who)
            grades = (_cell(worst(cells[b])) if b in cells else "" for b in backends)
            rows.append(["  " * (tier != "core") + kind, *grades])
    ops, by_backend = {(f.op, f.direction) for f in findings}, grouped(findings, who)
    if observed := grouped((p for p in checks.properties if (p.op, p.direction) in ops), who):
        rows.append([Cell("properties:", "subheading")])
        for quality in ("repeatable", "batch_invariant"):
            held = [{getattr(p, quality) for p in observed.get(b, ())} for b in backends]
            answers = ["no" if False in values else "yes" if values else "" for values in held]
            rows.append(["  " + quality.replace("_", "-"), *answers])
        rows.append(["  rounding bias", *(bias_text(by_backend[b]) for b in backends)])
    title, caption = f"{name}: grade and worst error in units", f"over {dtypes_that_ran(findings)}"
    return Table(title, ["kind", *backends], rows, caption=caption)


def _cell(finding: Finding) -> Cell:
    word = finding.grade or finding.status
    shown = word.upper() if finding.cause or word == INCOMPLETE else word
    return Cell(f"{shown:6} {error_text(finding):>5}".rstrip(), word, hint=finding.case)
