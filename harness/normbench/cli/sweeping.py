"""`normbench run`."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from normbench import config, plan, report, store, workloads
from normbench.cli.reporting import print_path
from normbench.cli.shared import examine, job_for, require_complete
from normbench.cluster import Cluster
from normbench.config import Settings
from normbench.errors import UsageError
from normbench.host import Job
from normbench.records import FAILED, INCOMPLETE, Checks, Row
from normbench.show import progress
from normbench.show.checks import print_checks, print_verdicts
from normbench.show.style import console, text
from normbench.show.timings import print_summary, print_timings
from normbench.store import environment
from normbench.store.writer import Writer, claim, latest_run
from normbench.venues import Local, Venue


def run(
    preset: str | None,
    options: Mapping[str, Any],
    out: Path | None,
    resume: bool,
    address: str | None,
) -> int:
    out = out or latest_run() if resume else out
    earlier = environment.read(out) if resume and out else None
    if earlier and earlier["command"] != "run":
        raise UsageError(f"{out} holds a check, not a run")
    job = job_for(_settings(preset, options, earlier))
    with claim("run", out, resume) as writer:
        with contextlib.closing(Local(job) if address is None else Cluster(job, address)) as venue:
            plan.require(
                [*options.get("backends", ()), *options.get("baseline", ())],
                job.settings,
                venue.surveys,
            )
            try:
                checks, rows = _sweep(venue, job, writer, earlier)
            except KeyboardInterrupt:
                command = shlex.join(["normbench", "run", "--resume", "--out", str(writer.folder)])
                console(stderr=True).print(
                    text(f"Interrupted. To go on: {command}"), soft_wrap=True
                )
                return 130
        return _conclude(job.settings, checks, rows, writer)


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
    writer.start(earlier | {"format_version": now["format_version"]} if earlier else now)
    done = writer.recover()
    syllabus = plan.before_timing(settings, blocks)
    checks = writer.saved_checks() or examine(venue, job, syllabus, writer)
    finished = {measurement.workload for measurement in done}
    tasks = plan.tasks(
        settings, [w for w in order if w not in finished], venue.surveys, checks.findings
    )
    with progress.bar("Timing", len(tasks)) as advance:
        for measurement in venue.measure(tasks):
            writer.add(measurement)
            done.append(measurement)
            advance(str(measurement.workload))
    done.sort(key=lambda measurement: order.get(measurement.workload, len(order)))
    return checks, [row for measurement in done for row in measurement.rows()]


def _conclude(settings: Settings, checks: Checks, rows: Sequence[Row], writer: Writer) -> int:
    writer.replace(store.REPORT, report.page([store.load(writer.folder)]))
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
    screen.print(text(f"Results: {writer.folder / store.RESULTS}"), soft_wrap=True)
    print_path(writer.folder / store.REPORT)
    coarse = settings.strict and any(row.grade == "coarse" for row in timed)
    if failed or coarse or any(row.status in FAILED for row in rows):
        return 1
    if not timed:
        raise UsageError(f"no case was timed: {rows[0].detail if rows else 'no backend runs here'}")
    require_complete(gaps)
    return 0
