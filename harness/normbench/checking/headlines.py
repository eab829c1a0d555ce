"""Chooses the few failures that are worth telling in full. Pure functions."""

from __future__ import annotations

from collections.abc import Sequence

from normbench.checking.causes import BY_REASON
from normbench.records.results import Finding


def headlines(findings: Sequence[Finding]) -> list[Finding]:
    """One failure for each backend, operation and kind, in float32 if it fails there.

    A backend that fails on ordinary input fails nearly every kind, for that one reason. So does
    one with a bias or with 16-bit sums. What does not fail the command is told once for all
    operations.
    """
    failures = [finding for finding in findings if finding.cause]
    hopeless = {(*_who(f), f.dtype) for f in failures if f.kind == "ordinary" and f.status != "ok"}
    chosen: dict[tuple[str, ...], Finding] = {}
    for f in failures:
        if f.kind == "ordinary" or (*_who(f), f.dtype) not in hopeless:
            fault = f.reason if f.reason in BY_REASON else f.kind
            key = (*_who(f), fault) if f.fails else (f.backend, f.device, fault)
            if key not in chosen or _prominence(f) > _prominence(chosen[key]):
                chosen[key] = f
    return list(chosen.values())


def _prominence(f: Finding) -> tuple[bool, bool, float]:
    return f.dtype == "float32", f.kind == "ordinary", f.relative_error or 0.0


def _who(f: Finding) -> tuple[str, ...]:
    return f.backend, f.device, f.op, f.direction
