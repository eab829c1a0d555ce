"""The steps that `check` and `run` have in common."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from normbench import activations, corpus
from normbench.checking import Syllabus
from normbench.config import Settings
from normbench.errors import UsageError
from normbench.host import Job
from normbench.records import FAILED, INCOMPLETE, Checks, Finding
from normbench.show import progress
from normbench.show.grades import who
from normbench.show.style import console, hanging
from normbench.store.writer import Writer
from normbench.venues import Venue
from normbench.worker.backend_file import split
from normbench.worker.crew import labelled


def job_for(settings: Settings, in_process: bool = False, everything: bool = False) -> Job:
    for spec in (*settings.backends, *settings.baseline):
        if spec.endswith(".py"):
            raise UsageError(f"name the function too, as in {spec}:layer_norm")
        if (place := split(spec)) and not place[0].is_file():
            raise UsageError(f"backend {spec}: there is no file {place[0]}")
    return Job(settings, activations.read_all(settings.input), in_process, everything)


def require_complete(findings: Iterable[Finding]) -> None:
    if names := dict.fromkeys(who(f) for f in findings if f.status == INCOMPLETE):
        raise UsageError(f"the check of {', '.join(names)} is incomplete, and that is not a pass")


def examine(venue: Venue, job: Job, syllabus: Syllabus, writer: Writer) -> Checks:
    """Run the checks, and store them."""
    with progress.bar("Checking", len(syllabus), job.in_process) as advance:
        checks, reproducers, notes = venue.check(syllabus, advance)
    specs = labelled([*job.settings.backends, *job.settings.baseline])
    unloadable = [
        Finding(
            label,
            "cpu",
            "",
            "",
            "",
            "loading",
            "core",
            failure.status,
            fails=True,
            detail=failure.detail,
            cause="The backend could not be loaded.",
        )
        for label, failure in venue.surveys[0].broken.items()
        if failure.status in FAILED and label in specs
    ]
    findings = [  # An earlier revision's files are gone when the command ends.
        replace(f, replay=_replay(f, specs, job, writer.folder))
        if f.cause and f.backend not in job.earlier
        else f
        for f in checks.findings
    ]
    checks = replace(checks, findings=unloadable + findings)
    writer.save_checks(checks, reproducers)
    for label, note in notes.items():
        console(stderr=bool(job.earlier)).print(
            hanging(f"{label}: ", note)
        )  # Stdout may be Markdown.
    return checks


def _replay(finding: Finding, specs: Mapping[str, str], job: Job, folder: Path) -> str:
    settings = job.settings
    words: list[object] = ["--backend", specs.get(finding.backend, finding.backend)]
    if finding.reproducer:
        words += ["--input", folder / finding.reproducer]
        words += ["--strict"] * (finding.grade == "coarse")
    else:
        if finding.kind in corpus.KINDS:
            words += ["--kind", finding.kind]
        else:  # A lone file is the kind "input", and each of several has its own name.
            words += ["--input", job.given.get(finding.kind, next(iter(job.given.values()))).path]
        words += ["--op", finding.op, "--direction", finding.direction, "--dtype", finding.dtype]
        words += [
            "--eps",
            settings.eps,
            "--seed",
            settings.seed,
            *["--strict"] * (finding.tier != "core" or finding.grade == "coarse"),
        ]
    words += ["--device", finding.device] * (finding.device != "cpu")
    words += ["--threads", settings.threads[0]] if settings.threads else []
    words += ["--timeout", settings.timeout] * (finding.status == "timeout")
    return shlex.join(["normbench", "check", *map(str, words)])
