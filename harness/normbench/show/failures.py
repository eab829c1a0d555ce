"""One failure in words."""

from __future__ import annotations

from collections.abc import Sequence

from normbench.records import Finding, Subject
from normbench.show.grades import who
from normbench.summary import grouped


def failure_parts(finding: Finding, findings: Sequence[Finding]) -> tuple[str, dict[str, str]]:
    """A heading, and what happened. `findings` tells where else it happens."""
    if finding.kind == "loading":
        return f"{who(finding)} does not load", {"found": finding.detail}
    alike = [f for f in findings if f.cause and (who(f), f.kind) == (who(finding), finding.kind)]
    by_operation = grouped(alike, _operation)
    dtypes = [f.dtype for f in by_operation.pop(_operation(finding))]
    verb = {"ok": "is not tight", "wrong": "is wrong", "timeout": "timed out"}
    did = "is coarse" if finding.grade == "coarse" else verb.get(finding.status, finding.status)
    heading = f"{who(finding)} {did} on {finding.kind}"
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
