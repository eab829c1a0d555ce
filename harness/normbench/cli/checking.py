"""`normbench check`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from normbench import plan
from normbench.checking.coverage import Named
from normbench.cli.shared import examine, job_for, require_complete
from normbench.config import Settings
from normbench.errors import UsageError
from normbench.show.backends import print_absent
from normbench.show.checks import print_checks, print_tracebacks, print_verdicts
from normbench.show.style import console, text
from normbench.store import environment
from normbench.store.writer import claim
from normbench.venues import Local
from normbench.worker.crew import labelled


def check(options: Mapping[str, Any], out: Path | None, in_process: bool) -> int:
    settings, screen = Settings().overridden(options), console()
    if len(settings.threads) > 1:
        raise UsageError("check takes one --threads")
    if settings.input and settings.kinds:
        raise UsageError("--input is checked in place of the kinds; leave out --kind")
    job = job_for(settings, in_process)
    for file in job.given.values():
        if not file.replay and not file.arrays["x"].size:
            raise UsageError(f"{file.name} holds no values to check")
    named = Named.among(options, list(labelled(settings.backends)))
    with claim("check", out) as writer, contextlib.closing(Local(job)) as venue:
        plan.require(settings.backends, settings, venue.surveys)
        blocks = plan.blocks(settings, venue.surveys, job.given, timing=False)
        checks = examine(venue, job, plan.syllabus(settings, blocks, job.given, named), writer)
        writer.start(environment.record("check", job, venue.surveys))
    print_checks(screen, checks)
    print_tracebacks(console(stderr=True), venue.host.crew.errors)
    screen.print()
    if not settings.backends:
        print_absent(screen, venue.surveys[0], blocks[0].devices)
    applied = {"core", "extreme", *(finding.kind for finding in checks.findings)}
    if idle := [kind for kind in named.kinds if kind not in applied]:
        screen.print(text(f"No case of {', '.join(idle)} applies to what was checked."))
    print_verdicts(screen, checks.findings)
    screen.print(text(f"Stored in {writer.folder}"), soft_wrap=True)
    if any(finding.fails for finding in checks.findings):
        return 1
    checked = {finding.backend for finding in checks.findings if finding.cases}
    unchecked = [label for label in venue.surveys[0].order if label not in checked]
    if not checked or (settings.backends and unchecked):
        names = ", ".join(unchecked)
        raise UsageError(f"incomplete: no case was checked for {names}, and that is not a pass")
    require_complete(checks.findings)
    return 0
