"""A run's folder. docs/results.md describes its files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normbench.errors import UsageError
from normbench.records import Checks, Difference, Finding, Property, Row
from normbench.store import environment, tables, validation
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
    if not path.exists():
        raise UsageError(f"there is no folder {path}")
    folder, results = (path.parent, path) if path.is_file() else (path, path / RESULTS)
    found = environment.read(folder)
    validation.require_layout(found, folder / environment.FILE)
    rows = tables.read(Row, results, validation.fault) if found["command"] == "run" else []
    return Run(folder, found, rows, load_checks(folder))


def load_checks(folder: Path) -> Checks:
    return Checks(
        **{
            part: tables.read(kind, folder / name, validation.fault)
            for part, (name, kind) in CHECK_FILES.items()
            if (folder / name).exists()
        }
    )
