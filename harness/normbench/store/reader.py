"""Reads a run's folder from its JSON records. The CSV files beside them are exports."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from normbench.errors import UsageError
from normbench.records.models import ModelRecord
from normbench.records.results import Checks, Difference, Finding, Property, Row
from normbench.store import environment, format_1, typed
from normbench.store.environment import Environment
from normbench.timing.measurement import Measurement

SAMPLES, CHECKS = "samples.jsonl", "checks.json"
MODEL, SHAPES = "model.json", "shapes.toml"
RESULTS, REPORT, AGAINST = "results.csv", "report.html", "against.md"
CHECK_EXPORTS: dict[str, tuple[str, type[Any]]] = {
    "properties": ("properties.csv", Property),
    "differences": ("differences.csv", Difference),
    "findings": ("checks.csv", Finding),
}


@dataclass(frozen=True)
class TimedCase(Measurement):
    """A line of samples.jsonl: a measurement, with the rows that were reported for it."""

    results: list[Row] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    """A stored `run` or `model`, or a stored `check`, which has no rows."""

    folder: Path
    environment: Environment
    rows: list[Row]
    checks: Checks
    libraries: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    """For each host and backend, fingerprints of the code that it loaded."""
    finished: bool = True
    model: ModelRecord | None = None


def load(path: Path | str) -> Run:
    """The run in a folder, given by the folder or by its results.csv."""
    path = Path(path)
    if not path.exists():
        raise UsageError(f"there is no folder {path}")
    folder, results = (path.parent, path) if path.is_file() else (path, path / RESULTS)
    found = environment.read(folder)
    timed = found.command != "check"
    if found.format_version == 1:
        parts: dict[str, Any] = {
            part: format_1.records(kind, folder / name)
            for part, (name, kind) in CHECK_EXPORTS.items()
            if (folder / name).exists()
        }
        return Run(folder, found, format_1.rows(results) if timed else [], Checks(**parts))
    cases, _ = timed_cases(folder) if timed else ([], 0)
    libraries: dict[tuple[str, str], dict[str, str]] = {}
    for case in cases:
        for backend, own in case.libraries.items():
            libraries.setdefault((case.host, backend), {}).update(own)
    rows = [row for case in cases for row in case.results]
    checks = Checks()
    if cases or (folder / CHECKS).exists():  # Else the run was stopped before its checks ended.
        checks = typed.read(Checks, folder / CHECKS)
    model = typed.read(ModelRecord, folder / MODEL) if found.command == "model" else None
    return Run(folder, found, rows, checks, libraries, len(cases) >= found.cases, model)


def timed_cases(folder: Path) -> tuple[list[TimedCase], int]:
    """The cases whose lines are whole, and how many bytes those take. A crash can tear the last."""
    journal = typed.content(folder / SAMPLES)
    whole = journal[: journal.rfind(b"\n") + 1]
    return [
        typed.loads(TimedCase, line, f"{folder / SAMPLES}, line {number},")
        for number, line in enumerate(whole.splitlines(), 1)
    ], len(whole)
