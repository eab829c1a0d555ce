"""What `check` and `run` show when they end."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from normbench import store
from normbench.comparison.changes import against
from normbench.comparison.verdict import gaps_under_times
from normbench.records.tuned_names import untuned
from normbench.report import changes, checks, models, timings, tuning
from normbench.report.document import Block, Group, Text
from normbench.report.failures import failures
from normbench.report.verdicts import verdicts
from normbench.store import Run
from normbench.store.reader import SHAPES


def blocks(run: Run, problem: str = "") -> list[Block]:
    printed = [Text(note, label=f"{label}: ") for label, note in run.checks.printed.items()]
    own = {"run": _of_a_run, "model": _of_a_model}.get(run.environment.command, _of_a_check)(run)
    return [*printed, *own, *[Text(problem, "warning")] * bool(problem)]


def _of_a_check(run: Run) -> Iterator[Block]:
    config, findings = run.environment.config, run.checks.findings
    yield from checks.for_a_terminal(run.checks)
    yield from failures(findings)
    devices = config.devices or {finding.device for finding in findings} or {"cpu"}
    for host in () if config.backends else run.environment.hosts.values():
        yield from (Text(why, label=f"{label}: ") for label, why in host.broken.items())
        for label, backend in host.backends.items():
            reasons = ((d, why) for d, why in backend.unavailable.items() if d in devices)
            yield from (Text(why, label=f"{label} on {device}: ") for device, why in reasons)
    applied = {"core", "extreme", *(finding.kind for finding in findings)}
    if idle := [kind for kind in config.kinds if kind not in applied]:
        yield Text(f"No case of {', '.join(idle)} applies to what was checked.")
    yield Group([*verdicts(findings, run.checks.notes), Text(f"Stored in {run.folder}", "command")])


def _of_a_model(run: Run) -> Iterator[Block]:
    yield from (block for own in models.chapters(run).values() for block in own)
    yield Group(list(models.verdict(run)))
    if run.rows:
        again = shlex.join(["normbench", "run", "--config", str(run.folder / SHAPES)])
        yield Text(f"Its shapes alone: {again}", "command")
    yield Text(f"Report: {run.folder / store.REPORT}", "command")


def _of_a_run(run: Run) -> Iterator[Block]:
    config, findings, revised = run.environment.config, run.checks.findings, against(run)
    if revised:
        yield from failures(revised.spoilt)
    elif config.kinds or any(finding.fails for finding in findings):
        yield from () if config.params else checks.for_a_terminal(run.checks)
        yield from failures([finding for finding in findings if finding.fails])
    yield from timings.tables(run.rows)
    yield from tuning.tables(run.rows)
    yield from timings.caveats(run.rows)
    yield from timings.winners(run.rows)
    yield from tuning.best_choices(run.rows)
    doubtful = {finding.backend for finding in gaps_under_times(run)}
    yield from verdicts([f for f in findings if revised or f.backend in doubtful], run.checks.notes)
    unsaid = (
        [] if revised else [item for item in run.checks.notes.items() if item[0] not in doubtful]
    )
    remarks = (Text(" ".join(notes), label=f"{untuned(label)}: ") for label, notes in unsaid)
    yield from dict.fromkeys(remarks)
    yield Text(f"Results: {run.folder / store.RESULTS}", "command")
    yield Text(f"Report: {run.folder / store.REPORT}", "command")
    if revised:
        yield Group(changes.verdict_last(revised, config.fail_above))
