"""`normbench check`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from normbench import plan
from normbench.cli.shared import examine, job_for
from normbench.config import Settings
from normbench.errors import UsageError
from normbench.show.backends import print_absent
from normbench.show.checks import print_checks, print_verdicts
from normbench.show.style import console, text
from normbench.store import environment
from normbench.store.writer import claim
from normbench.venues import Local


def check(options: Mapping[str, Any], out: Path | None, in_process: bool) -> int:
    settings, screen = Settings().overridden(options), console()
    if len(settings.threads) > 1:
        raise UsageError("check takes one --threads")
    if settings.input and settings.kinds:
        raise UsageError("--input is checked in place of the kinds; leave out --kind")
    job = job_for(settings, in_process)
    if job.given and not job.given.replay and not job.given.arrays["x"].size:
        raise UsageError(f"{job.given.name} holds no values to check")
    with claim("check", out) as writer, contextlib.closing(Local(job)) as venue:
        plan.require(settings.backends, settings, venue.surveys)
        blocks = plan.blocks(settings, venue.surveys, job.given, timing=False)
        checks = examine(venue, job, plan.syllabus(settings, blocks, job.given, False), writer)
        writer.start(environment.record("check", job, venue.surveys))
    print_checks(screen, checks)
    screen.print()
    if not settings.backends:
        print_absent(screen, venue.surveys[0], blocks[0].devices)
    print_verdicts(screen, checks.findings)
    screen.print(text(f"Stored in {writer.folder}"), soft_wrap=True)
    if any(finding.fails for finding in checks.findings):
        return 1
    checked = {finding.backend for finding in checks.findings if finding.cases}
    unchecked = [label for label in venue.surveys[0].order if label not in checked]
    if not checked or (settings.backends and unchecked):
        raise UsageError(f"no case was checked for {', '.join(unchecked)}, and that is not a pass")
    return 0
