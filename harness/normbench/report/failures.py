"""Each failure in words."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping, Sequence

from normbench.checking.headlines import headlines
from normbench.records.results import Finding, Subject
from normbench.records.summary import grouped, who
from normbench.report.document import Group, Text
from normbench.workers.session import backend_traceback


def failures(findings: Sequence[Finding], gravest_first: bool = False) -> Iterator[Group]:
    """Those that fail the command come last, where the eye rests in a terminal, or else first."""
    for finding in sorted(headlines(findings), key=lambda f: (f.fails != gravest_first, who(f))):
        heading, parts = _parts(finding, findings)
        lines = [
            Text(text, "command" * (label == "replay" or "\n" in text), f"  {label + ':':8}")
            for label, text in parts.items()
            if text
        ]
        yield Group(lines, heading, "fails" if finding.fails else "warning folded")


def _parts(finding: Finding, findings: Sequence[Finding]) -> tuple[str, dict[str, str]]:
    """A heading, and what happened. `findings` tells where else it happens."""
    if finding.kind == "loading":
        return f"{who(finding)} does not load", {"found": finding.detail or finding.cause}
    alike = [f for f in findings if f.cause and (who(f), f.kind) == (who(finding), finding.kind)]
    by_operation = grouped(alike, _operation)
    dtypes = [f.dtype for f in by_operation.pop(_operation(finding))]
    verb = {"ok": "is not tight", "wrong": "is wrong", "timeout": "timed out"}
    did = "is coarse" if finding.grade == "coarse" else verb.get(finding.status, finding.status)
    excuse = "" if finding.fails else " (fails only with --strict)"
    return f"{who(finding)} {did} on {finding.kind}{excuse}", {
        "in": f"{_operation(finding)}: {', '.join(dtypes)}",
        "also": "" if finding.fails else ", ".join(by_operation),
        "case": finding.case,
        "found": finding.detail,
        "cause": finding.cause,
        "saved": finding.reproducer and f"a reproducer of shape {finding.reproducer_shape}",
        "replay": finding.replay,
    }


def _operation(subject: Subject) -> str:
    return f"{subject.op} {subject.direction}"


def tracebacks(errors: Mapping[str, Sequence[BaseException]]) -> Iterator[Group]:
    for backend, own in errors.items():
        for error in own:
            lines = traceback.format_exception(type(error), error, backend_traceback(error))
            yield Group([Text("".join(lines).rstrip(), "command")], f"{backend} raised:", "fails")
