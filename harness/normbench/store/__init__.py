"""A run's folder. docs/results.md describes its files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normbench.errors import UsageError
from normbench.records import STATUSES, Checks, Difference, Finding, Property, Row
from normbench.store import environment, tables
from normbench.store.environment import Environment

RESULTS, SAMPLES, REPORT = "results.csv", "samples.jsonl", "report.html"
CHECK_FILES: dict[str, tuple[str, type[Any]]] = {
    "properties": ("properties.csv", Property),
    "differences": ("differences.csv", Difference),
    "findings": ("checks.csv", Finding),
}


@dataclass(frozen=True)
class Run:
    """A stored `run`, or a stored `check`, which has no rows."""

    folder: Path
    environment: Environment
    rows: list[Row]
    checks: Checks


def load(path: Path) -> Run:
    """The run in a folder, given by the folder or by its results.csv."""
    folder, results = (path.parent, path) if path.is_file() else (path, path / RESULTS)
    found = environment.read(folder)
    rows = tables.read(Row, results) if found["command"] == "run" else []
    for line, row in enumerate(rows, 2):
        if row.status not in STATUSES:
            raise UsageError(f"{results}, row {line}: {row.status!r} is not a status")
        times = row.median_us, row.median_low_us, row.median_high_us
        if row.status == "ok" and not all(t and 0 < t < float("inf") for t in times):
            raise UsageError(
                f"{results}, row {line}: an ok row needs times above zero; got {times}"
            )
    return Run(folder, found, rows, load_checks(folder))


def load_checks(folder: Path) -> Checks:
    present = {part: file for part, file in CHECK_FILES.items() if (folder / file[0]).exists()}
    return Checks(
        **{part: tables.read(kind, folder / name) for part, (name, kind) in present.items()}
    )
