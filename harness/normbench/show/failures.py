"""One failure in words."""

from __future__ import annotations

from collections.abc import Sequence

from normbench.records import Finding, Subject
from normbench.summary import check_verdict, grouped


def who(subject: Subject) -> str:
    """A backend, with its device unless that is the CPU."""
    return subject.backend + ("" if subject.device == "cpu" else f" ({subject.device})")


def units_text(units: float | None) -> str:
    if units is None:
        return ""
    if units == float("inf"):
        return "inf"
    if units < 9999.5:
        return f"{units:.1f}" if units < 99.95 else f"{units:.0f}"
    return f"{units:.0e}".replace("e+0", "e").replace("e+", "e")


def failure_parts(finding: Finding, findings: Sequence[Finding]) -> tuple[str, dict[str, str]]:
    """A heading, and what happened. `findings` tells where else it happens."""
    if finding.kind == "loading":
        return f"{who(finding)} does not load", {"found": finding.detail}
    alike = [f for f in findings if f.cause and (who(f), f.kind) == (who(finding), finding.kind)]
    by_operation = grouped(alike, _operation)
    dtypes = [f.dtype for f in by_operation.pop(_operation(finding))]
    verb = {"ok": "is not tight", "wrong": "is wrong", "timeout": "timed out"}
    heading = f"{who(finding)} {verb.get(finding.status, finding.status)} on {finding.kind}"
    shrunk = f"a reproducer of shape {finding.reproducer_shape}" if finding.reproducer else ""
    parts = {
        "in": f"{_operation(finding)}: {', '.join(dtypes)}",
        "also": "" if finding.fails else ", ".join(by_operation),
        "case": finding.case,
        "found": finding.detail,
        "cause": finding.cause,
        "saved": shrunk,
        "replay": finding.replay,
    }
    heading += "" if finding.fails else " (fails only with --strict)"
    return heading, {label: text for label, text in parts.items() if text}


def _operation(subject: Subject) -> str:
    return f"{subject.op} {subject.direction}"


def verdict_text(findings: Sequence[Finding]) -> str:
    """On one backend. Where ordinary input fails, the other kinds are only counted."""
    failing = {finding.kind for finding in findings if finding.fails}
    if "ordinary" in failing and len(failing) > 3:
        return f"FAILS on ordinary and {len(failing) - 1} other kinds"
    return check_verdict(findings)
