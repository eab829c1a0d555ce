"""Whether a stored check or run passes. Pure functions."""

from __future__ import annotations

from collections.abc import Iterable

from normbench.comparison.changes import FAIL, PASS, Comparison, against
from normbench.records.results import FAILED, INCOMPLETE, Finding
from normbench.records.summary import bears_on, who
from normbench.store import Run

NO_VERDICT = 2
"""The exit status where something that was asked for was not done."""


def exit_status(run: Run) -> tuple[int, str]:
    """The status, and the reason if it is `NO_VERDICT`."""
    config, findings, rows = run.environment.config, run.checks.findings, run.rows
    if found := against(run):
        status, problem = _of_revisions(run, found)
    elif any(f.fails for f in findings) or any(
        row.status in FAILED or (config.strict and row.grade == "coarse") for row in rows
    ):
        status, problem = FAIL, ""
    else:
        gap = {"run": _gap_in_run, "model": _gap_in_model}.get(run.environment.command, _gap)
        status, problem = PASS, gap(run)
    if status != FAIL and not run.finished:
        problem = "the run is not finished; --resume does the rest"
    return NO_VERDICT if problem else status, problem


def gaps_under_times(run: Run) -> list[Finding]:
    """The incomplete checks of kernels that were timed."""
    timed = [row for row in run.rows if row.status == "ok"]
    incomplete = (f for f in run.checks.findings if f.status == INCOMPLETE)
    return [f for f in incomplete if any(r.backend == f.backend and bears_on(f, r) for r in timed)]


def _of_revisions(run: Run, found: Comparison) -> tuple[int, str]:
    """A fault that the earlier revision has too is no regression."""
    new = [row for row in run.rows if not row.backend.endswith(f"@{found.revision}")]
    if found.spoilt or any(row.status in FAILED for row in new):
        return FAIL, ""
    if (percent := run.environment.config.fail_above) is not None:
        return found.gate(percent), ""
    return PASS, "" if found.changes else f"no case was timed both now and at {found.revision}"


def _gap(run: Run) -> str:
    checked = {finding.backend for finding in run.checks.findings if finding.cases}
    labels = [name for h in run.environment.hosts.values() for name in (*h.backends, *h.broken)]
    unchecked = [label for label in labels if label not in checked]
    if not checked or (run.environment.config.backends and unchecked):
        return f"incomplete: no case was checked for {', '.join(unchecked)}, and that is not a pass"
    return _incomplete(run.checks.findings)


def _gap_in_model(run: Run) -> str:
    checked = {finding.backend for finding in run.checks.findings if finding.cases}
    labels = (name for host in run.environment.hosts.values() for name in host.backends)
    if not run.checks.findings:
        return "none of its norms is a LayerNorm or an RMSNorm that can be graded or swapped"
    idle = ", ".join(label for label in labels if label not in checked)
    return idle and f"{idle} took none of the model's norms, and that is not a pass"


def _gap_in_run(run: Run) -> str:
    if not any(row.status == "ok" for row in run.rows):
        return f"no case was timed: {run.rows[0].detail if run.rows else 'no backend runs here'}"
    return _incomplete(gaps_under_times(run))


def _incomplete(findings: Iterable[Finding]) -> str:
    names = ", ".join(dict.fromkeys(who(f) for f in findings if f.status == INCOMPLETE))
    return names and f"the check of {names} is incomplete, and that is not a pass"
