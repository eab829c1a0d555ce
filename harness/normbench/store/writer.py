"""Writes a run's folder so that whatever stops the run, the finished cases are whole."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from normbench.errors import UsageError
from normbench.records.results import Checks, Row
from normbench.store import environment, export, typed
from normbench.store.environment import Environment
from normbench.store.reader import (
    AGAINST,
    CHECK_EXPORTS,
    CHECKS,
    MODEL,
    REPORT,
    RESULTS,
    SAMPLES,
    SHAPES,
    TimedCase,
    timed_cases,
)
from normbench.timing.measurement import Measurement

DEFAULT_PARENT = Path("results")
_LOCK = ".lock"
_OURS = (
    environment.FILE,
    RESULTS,
    SAMPLES,
    CHECKS,
    REPORT,
    AGAINST,
    MODEL,
    SHAPES,
    "reproducers",
    *(f for f, _ in CHECK_EXPORTS.values()),
)


def latest_run() -> Path:
    runs = [path for path in DEFAULT_PARENT.glob("run-*") if (path / environment.FILE).exists()]
    if not runs:
        raise UsageError(
            f"there is no run in {DEFAULT_PARENT}/ to resume; name its folder with --out"
        )
    return max(runs, key=lambda path: (path / environment.FILE).stat().st_mtime)


@contextlib.contextmanager
def claim(command: str, out: Path | None, resume: bool = False) -> Iterator[Writer]:
    """Sole use of a folder: `out`, or a new one. It is not left behind empty."""
    created = out is None or not out.exists()
    try:
        if out is None:
            DEFAULT_PARENT.mkdir(exist_ok=True)
            name = Path(
                tempfile.mkdtemp("", time.strftime(f"{command}-%Y%m%d-%H%M%S-"), DEFAULT_PARENT)
            )
            out = DEFAULT_PARENT / name.name
            name.rmdir()  # Only its unique name is wanted, not its private permissions.
        out.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(out / _LOCK)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"another run is writing to {out}") from None
    except OSError as error:
        raise UsageError(f"cannot write to {out or DEFAULT_PARENT}: {error.strerror}") from None
    try:
        if not resume and (taken := [name for name in _OURS if (out / name).exists()]):
            hint = ", or add --resume" if command == "run" else ""
            raise UsageError(f"{out} already holds {taken[0]}; choose another folder{hint}")
        yield Writer(out)
    finally:
        with contextlib.suppress(OSError):
            (out / _LOCK).unlink()
        lock.release()
        if created and not any(out.iterdir()):
            out.rmdir()


class Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            yield self.folder / name
        except OSError as error:
            raise UsageError(
                f"cannot write {self.folder / name}: {error.strerror}. Finished cases are intact"
            ) from None

    def replace(self, name: str, content: bytes) -> None:
        """The file has its old content or the new, never a part."""
        with self._writing(name) as path:
            draft = path.with_name(f".{path.name}.part")
            path.parent.mkdir(exist_ok=True)
            try:
                _append(draft, content, 0)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def start(self, found: Environment) -> None:
        self.replace(environment.FILE, json.dumps(found.model_dump(), indent=1).encode() + b"\n")

    def save_checks(self, checks: Checks, reproducers: Mapping[str, bytes]) -> None:
        """checks.json comes last, and so marks the checks as complete."""
        for name, content in reproducers.items():
            self.replace(name, content)
        for part, (name, kind) in CHECK_EXPORTS.items():
            if (records := getattr(checks, part)) or part == "findings":
                self.replace(name, export.to_csv(kind, records))
        self.replace(CHECKS, typed.dumps(checks))

    def saved_checks(self) -> Checks | None:
        path = self.folder / CHECKS
        return typed.read(Checks, path) if path.exists() else None

    def recover(self) -> list[TimedCase]:
        """The finished cases. A torn last line is dropped, and results.csv is made to agree."""
        path, results = self.folder / SAMPLES, self.folder / RESULTS
        found, size = timed_cases(self.folder) if path.exists() else ([], 0)
        text = export.to_csv(Row, [row for case in found for row in case.results])
        if results.exists() and not text.startswith(edited := results.read_bytes()):
            self.replace(f"results-before-{time.strftime('%Y%m%d-%H%M%S')}.csv", edited)
        with self._writing(SAMPLES):
            _append(path, b"", size)
        self.replace(RESULTS, text)
        return found

    def add(self, measurement: Measurement) -> TimedCase:
        """The record goes first: the export can be made again from it."""
        case = TimedCase(**vars(measurement), results=measurement.rows())
        rows = export.to_csv(Row, case.results, header=False)
        for name, content in [(SAMPLES, typed.dumps(case)), (RESULTS, rows)]:
            with self._writing(name) as path:
                _append(path, content, path.stat().st_size)
        return case


def _append(path: Path, content: bytes, at: int) -> None:
    """Make the file end with all of `content` from byte `at` on, or with none of it."""
    try:
        with path.open("ab") as file:
            file.truncate(at)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with contextlib.suppress(OSError):
            os.truncate(path, at)
        raise
