"""`normbench run`."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from normbench import comparison, config, plan, report, revisions, store, workloads
from normbench.cli.reporting import print_path
from normbench.cli.shared import examine, job_for, require_complete
from normbench.cluster import Cluster
from normbench.comparison import Comparison
from normbench.config import Settings
from normbench.errors import UsageError
from normbench.host import Job
from normbench.records import FAILED, INCOMPLETE, Checks, Row
from normbench.show import changes, progress
from normbench.show.checks import print_checks, print_failures, print_verdicts
from normbench.show.document import markdown, print_document
from normbench.show.style import console, text
from normbench.show.timings import print_summary, print_timings
from normbench.store import environment
from normbench.store.reader import AGAINST
from normbench.store.writer import Writer, claim, latest_run
from normbench.venues import Local, Venue
from normbench.worker.crew import labelled


def run(
    preset: str | None,
    options: Mapping[str, Any],
    out: Path | None,
    resume: bool,
    address: str | None,
    as_markdown: bool,
) -> int:
    out = out or latest_run() if resume else out
    earlier = environment.read(out) if resume and out else None
    if earlier and earlier["command"] != "run":
        raise UsageError(f"{out} holds a check, not a run")
    settings = _settings(preset, options, earlier)
    if not settings.against and (as_markdown or settings.fail_above is not None):
        raise UsageError("--fail-above and --markdown need a revision; add --against")
    job = job_for(settings)
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(revisions.earlier(labelled(settings.backends), settings.against))
        job, writer = replace(job, earlier=old), stack.enter_context(claim("run", out, resume))
        with contextlib.closing(Local(job) if address is None else Cluster(job, address)) as venue:
            named = [*options.get("backends", ()), *options.get("baseline", ())]
            plan.require(named, settings, venue.surveys)
            try:
                checks, rows = _sweep(venue, job, writer, earlier)
            except KeyboardInterrupt:
                command = shlex.join(["normbench", "run", "--resume", "--out", str(writer.folder)])
                console(stderr=True).print(
                    text(f"Interrupted. To go on: {command}"), soft_wrap=True
                )
                return 130
        stored = store.load(writer.folder)
        writer.replace(store.REPORT, report.page([stored]))
        if found := comparison.against(stored):
            return _conclude_against(job, checks, rows, found, writer, as_markdown)
        return _conclude(settings, checks, rows, writer)


def _settings(
    preset: str | None, options: Mapping[str, Any], earlier: environment.Environment | None
) -> Settings:
    if earlier and not preset:
        return config.validated(earlier["config"], environment.FILE).overridden(options)
    if "shapes" in options and "input" in options:
        raise UsageError("--input has a shape of its own; leave out --shape")
    bare = not preset and ("shapes" in options or "input" in options)
    settings = (Settings() if bare else config.load(preset or "quick")).overridden(options)
    if not settings.input and not all(block.shapes for block in settings.blocks):
        raise UsageError(f'in {preset}: there are no shapes to time; add shapes = ["8x512x768"]')
    return settings


def _sweep(
    venue: Venue, job: Job, writer: Writer, earlier: environment.Environment | None
) -> tuple[Checks, list[Row]]:
    settings, now = job.settings, environment.record("run", job, venue.surveys)
    blocks = plan.blocks(settings, venue.surveys, job.given, timing=True)
    order = {w: index for index, w in enumerate(workloads.expand(blocks, settings.eps))}
    if earlier:
        environment.require_same(earlier, now)
    else:
        writer.start(now)
    done = writer.recover()
    syllabus = plan.before_timing(settings, blocks)
    checks = writer.saved_checks() or examine(venue, job, syllabus, writer)
    finished = {measurement.workload for measurement in done}
    tasks = plan.tasks(
        settings, [w for w in order if w not in finished], venue.surveys, checks.findings
    )
    with progress.bar("Timing", len(tasks)) as advance:
        for measurement in venue.measure(tasks):
            done.append(writer.add(measurement))
            advance(str(measurement.workload))
    done.sort(key=lambda measurement: order.get(measurement.workload, len(order)))
    return checks, [row for measurement in done for row in measurement.results]


def _conclude(settings: Settings, checks: Checks, rows: Sequence[Row], writer: Writer) -> int:
    screen, failed = console(), any(finding.fails for finding in checks.findings)
    timed = [row for row in rows if row.status == "ok"]
    gaps = [
        f
        for f in checks.findings
        if f.status == INCOMPLETE
        and any(r.backend == f.backend and plan.bears_on(f, r) for r in timed)
    ]
    if settings.kinds or failed:
        print_checks(screen, checks, excused=False)
    print_timings(screen, rows)
    print_summary(screen, rows)
    print_verdicts(screen, [f for f in checks.findings if f.backend in {g.backend for g in gaps}])
    _print_paths(screen, writer)
    coarse = settings.strict and any(row.grade == "coarse" for row in timed)
    if failed or coarse or any(row.status in FAILED for row in rows):
        return 1
    if not timed:
        raise UsageError(f"no case was timed: {rows[0].detail if rows else 'no backend runs here'}")
    require_complete(gaps)
    return 0


def _conclude_against(
    job: Job,
    checks: Checks,
    rows: Sequence[Row],
    found: Comparison,
    writer: Writer,
    as_markdown: bool,
) -> int:
    """A fault that the earlier revision has too is listed, and is no regression."""
    percent, screen = job.settings.fail_above, console()
    document = changes.document(found, percent)
    writer.replace(AGAINST, f"{markdown(document)}\n".encode(errors="backslashreplace"))
    if as_markdown:
        screen.out(markdown(document))
    else:
        print_failures(screen, found.spoilt)
        print_timings(screen, rows)
        print_summary(screen, rows)
        print_verdicts(screen, checks.findings)
        _print_paths(screen, writer)
        screen.print()
        print_document(screen, document, changes.STYLES)
    if found.spoilt or any(row.status in FAILED and row.backend not in job.earlier for row in rows):
        return comparison.FAIL
    if percent is not None:
        return found.gate(percent)
    if not found.changes:
        raise UsageError(f"no case was timed both now and at {found.revision}")
    return comparison.PASS


def _print_paths(screen: Console, writer: Writer) -> None:
    screen.print(text(f"Results: {writer.folder / store.RESULTS}"), soft_wrap=True)
    print_path(writer.folder / store.REPORT)
