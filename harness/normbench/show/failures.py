"""One failure in words."""

from __future__ import annotations

from collections.abc import Sequence

from normbench.records import Finding, Subject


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
    """A heading, and what happened. `findings` tells in which other dtypes it happens."""
    same = ("backend", "device", "op", "direction", "kind")
    dtypes = [
        other.dtype
        for other in findings
        if other.cause and all(getattr(other, name) == getattr(finding, name) for name in same)
    ]
    verb = {"ok": "is not tight", "wrong": "is wrong", "timeout": "timed out"}
    heading = f"{who(finding)} {verb.get(finding.status, finding.status)} on {finding.kind}"
    shrunk = f"a reproducer of shape {finding.reproducer_shape}" if finding.reproducer else ""
    parts = {
        "in": ", ".join(filter(None, [f"{finding.op} {finding.direction}".strip(), *dtypes])),
        "case": finding.case,
        "found": finding.detail,
        "cause": finding.cause,
        "saved": shrunk,
        "replay": finding.replay,
    }
    heading += "" if finding.fails else " (extreme: fails only with --strict)"
    return heading, {label: text for label, text in parts.items() if text}
