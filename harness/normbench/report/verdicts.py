"""What the checks say of one backend: whether it passes, and what that does not cover."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from normbench.cases.corpus import KINDS
from normbench.checking.interpreting import TOO_LARGE
from normbench.oracle.grading import percent_text
from normbench.records.results import (
    ASKED,
    GRADES,
    INCOMPLETE,
    NAN_ROWS,
    ROUNDED_SUM,
    ROUNDED_XHAT,
    UNROUNDED_SUM,
    UNROUNDED_XHAT,
    Finding,
)
from normbench.records.summary import counted, grouped, ran, who
from normbench.report.document import Text

_FOR_SOME_OPERATIONS = ("residual", "gradient-sums", "stream", *(n for n in KINDS if KINDS[n].form))
_MOST_NAMED = 6
_CONVENTIONS = {
    ROUNDED_SUM: "It rounds x + residual before it normalises it",
    UNROUNDED_SUM: "It normalises x + residual before it rounds it",
    ROUNDED_XHAT: "It rounds xhat before it applies gamma",
    UNROUNDED_XHAT: "It applies gamma before it rounds",
    NAN_ROWS: "It gives NaN for the whole of a row that holds infinity",
}
_REMEDY = "Handle those cases, declare its limits in @normops.backend, or ask for less."


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def verdicts(findings: Sequence[Finding], notes: Mapping[str, Sequence[str]]) -> Iterator[Text]:
    for backend, own in grouped(findings, who).items():
        bad = any(finding.fails or finding.status == INCOMPLETE for finding in own)
        yield Text(verdict_text(own), "fails" * bad, f"{backend}: ")
        yield from (Text(t, label="  ") for t in (*notes.get(own[0].backend, ()), *remarks(own)))


def verdict_text(findings: Sequence[Finding]) -> str:
    """On one backend's findings. Where nearly every kind fails, the others are only counted."""
    failing = list(dict.fromkeys(f.kind for f in findings if f.fails))
    if "ordinary" in failing and len(failing) > 3:
        return f"FAILS on ordinary and {len(failing) - 1} other kinds"
    if failing:
        return f"FAILS on {', '.join(failing)}"
    cases = sum(finding.cases for finding in findings)
    if not cases:
        why = next((f for f in findings if f.status == INCOMPLETE), findings[0])
        missed = f" of {why.case}" * (why.kind == ASKED)
        return f"incomplete: no case was checked{missed}: {why.detail}"
    missing = _by_what_is_missing(findings)
    if gaps := _with_reasons({name: own for name, own in missing.items() if _is_due(own)}):
        return f"incomplete: no case was checked of {'; nor of '.join(gaps)}. {_REMEDY}"
    grades = [grade for grade in GRADES[:-1] if any(f.grade == grade for f in findings)]
    text = f"{' or '.join(grades)} on {counted(cases, 'case')}"
    if excused := _listed(f.kind for f in findings if f.cause):
        core = {name for name, kind in KINDS.items() if kind.core} - {*_FOR_SOME_OPERATIONS}
        chosen = {f.kind for f in findings if f.tier == "core"}
        passed = "passes the core kinds" + " that were chosen" * (not core <= chosen)
        text = f"{passed}; " * bool(chosen) + f"wrong on the extreme {excused}"
    if coarse := [f.relative_error or 0.0 for f in findings if f.grade == "coarse"]:
        text += f"; its 16-bit gradients are coarse, up to {percent_text(max(coarse))} off"
    if biased := _listed(f.dtype for f in findings if f.bias):
        text += f"; its rounding is biased in {biased}"
    return text


def remarks(findings: Sequence[Finding]) -> Iterator[str]:
    """The conventions that one backend follows, and what its verdict leaves out."""
    for convention, sentence in _CONVENTIONS.items():
        if dtypes := _listed(f.dtype for f in findings if convention in f.conventions.split()):
            yield f"{sentence} ({dtypes})."
    if not any(map(ran, findings)):
        return
    groups = _by_what_is_missing(findings)
    if not any(finding.fails for finding in findings):  # The verdict has named these.
        groups = {name: own for name, own in groups.items() if not _is_due(own)}
    gaps = _with_reasons(groups)
    if partly := _listed(f.kind for f in findings if f.declined and ran(f)):
        gaps.append(f"the cases of {partly} that it declined")
    if partly := _listed(f.kind for f in findings if f.left_out and ran(f)):
        gaps.append(f"some cases of {partly} ({TOO_LARGE})")
    if gaps:
        yield f"Not checked: {'; '.join(gaps)}."


def _is_due(findings: Sequence[Finding]) -> bool:
    return any(finding.status == INCOMPLETE for finding in findings)


def _by_what_is_missing(findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    """The findings without a case, under few names: whole operations and dtypes where possible."""
    columns = "op", "direction", "dtype", "kind"
    tried = {(column, getattr(f, column)) for f in filter(ran, findings) for column in columns}

    def name(f: Finding) -> str:
        if f.kind == ASKED:
            return f.case
        untried = (getattr(f, c) for c in columns if (c, getattr(f, c)) not in tried)
        return next(untried, f"{f.kind} in {f.dtype}")

    return grouped((f for f in findings if not ran(f)), name)


def _with_reasons(groups: Mapping[str, Sequence[Finding]]) -> list[str]:
    def why(name: str) -> str:
        due_first = sorted(groups[name], key=lambda finding: finding.status != INCOMPLETE)
        reasons = (f.detail for f in due_first if not f.detail.startswith("does not take "))
        return next(reasons, "not declared")

    found = []
    for reason, names in grouped(groups, why).items():
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED + 1)
        found.append(f"{', '.join(names[:_MOST_NAMED] if more else names)}{more} ({reason})")
    return found
