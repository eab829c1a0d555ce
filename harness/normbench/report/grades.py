"""A grade in a table's cell, and the notes that explain it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from normbench.oracle.grading import percent_text
from normbench.records.results import Finding, Row
from normbench.records.summary import grouped, who, worst
from normbench.report.document import Text

LEGEND = (
    "A unit is the dtype's epsilon at the size of the result. tight: at most 4 units, or 1 in "
    "16 bits. stable: within what rounding costs an honest kernel."
)

_WORDS = {
    "near-zero": "near 0",
    "bias": "bias",
    "non-finite": "NaN/inf",
    "sum": "sum",
    "malformed": "form",
    "inputs-intact": "writes",
    "earlier-results": "reuses",
    "examples": "example",
    "out-of-bounds": "bounds",
    "cached": "cached",
    "too-fast": "time",
}
"""For the reasons that units would misstate: what a cell shows in their place."""

_NOTES = {
    "mean": "stable, with many units: a row's mean is far larger than its spread, and rounding "
    "it costs that much",
    "sums": "stable, with a relative error: long sums, or terms rounded to 16 bits, cost that much",
    "near-zero": "near 0: the exact value is about zero there, so units would say nothing",
    "bias": "stable bias: each error is small, but they lean one way, as in truncation",
    "16-bit": "coarse, with its relative error: it passes only by the allowance for sums over "
    "rows, or a saved mean, in 16 bits. It fails with --strict",
    "non-finite": "wrong NaN/inf: a value is finite where it must not be, or the reverse",
    "sum": "wrong sum: the second result is not x + residual",
    "malformed": "wrong form: the results' number, type, shape or dtype",
    "inputs-intact": "wrong writes: it wrote to an operand, whatever its results",
    "earlier-results": "wrong reuses: a later call changed an earlier result",
    "examples": "wrong example: it misses a documented output",
    "out-of-bounds": "wrong bounds: it reads or writes outside an array, whatever its results",
    "cached": "wrong cached: it keeps its answers, so its time is not that of the work",
    "too-fast": "wrong time: it is far under the copy limit",
}


def units_text(units: float | None) -> str:
    if units is None:
        return ""
    if units == float("inf"):
        return "inf"
    if units < 9999.5:
        return f"{units:.1f}" if units < 99.95 else f"{units:.0f}"
    return f"{units:.0e}".replace("e+0", "e").replace("e+", "e")


def error_text(record: Finding | Row) -> str:
    """What stands beside the grade: the error in units, or whatever tells more."""
    if record.relative_error is not None:
        return percent_text(record.relative_error)
    return _WORDS.get(record.reason) or units_text(record.error_units)


def grade_text(record: Finding | Row) -> str:
    return f"{record.grade or record.status} {error_text(record)}".strip()


def bias_text(findings: Sequence[Finding]) -> str:
    """The largest bias among one backend's findings, in steps of the last place."""
    measured = [finding.bias for finding in findings if finding.bias is not None]
    return f"{max(measured):.2f}" if any(measured) else "none" * bool(measured)


def shown_cells(findings: Sequence[Finding]) -> list[Finding]:
    """The findings that the matrices show, and any with a bias."""
    cells = grouped(findings, lambda f: (who(f), f.op, f.direction, f.kind))
    return [*map(worst, cells.values()), *(f for f in findings if f.reason == "bias")]


def notes(records: Sequence[Finding | Row]) -> Iterator[Text]:
    """A sentence for each reason among these grades. Those that pass get their worst example."""
    for reason, own in grouped(records, lambda record: record.reason).items():
        if reason in _NOTES:
            top = max(own, key=lambda r: (r.relative_error or 0.0, r.error_units or 0.0))
            place = f" on {top.kind if isinstance(top, Finding) else top.shape}" * (
                reason != "bias"
            )
            example = f" For {who(top)}{place} in {top.dtype}, {top.detail}."
            yield Text(f"{_NOTES[reason]}." + example * (top.status == "ok"), "aside", "- ")
