"""The workers of one machine. For timing, each backend has several processes that take turns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath

from normbench.records.results import REUSING
from normbench.workers import allocator
from normbench.workers.backend_file import split
from normbench.workers.loading import Choice
from normbench.workers.process import Process, Worker

_THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "NUMBA")


def labelled(specs: Iterable[str]) -> dict[str, str]:
    """Each backend by its name in results. A file loses its folder, unless that tells two apart."""
    short = {s: f"{PurePath(p[0]).name}:{p[1]}" if (p := split(s)) else s for s in specs}
    labels = list(short.values())
    return {label if labels.count(label) == 1 else spec: spec for spec, label in short.items()}


@dataclass(frozen=True)
class ProcessOptions:
    """What a process must be told at its start."""

    threads: int
    allocator: str = ""
    """Empty for a process that is not timed."""
    large: bool = False

    def environment(self) -> dict[str, str]:
        found = os.environ | {
            f"{name}_NUM_THREADS": str(self.threads) for name in _THREAD_VARIABLES
        }
        found["PJRT_NPROC"] = str(self.threads)  # JAX's.
        if not self.allocator:  # Checks run side by side, so an idle OpenMP team must not spin.
            found["OMP_WAIT_POLICY"] = "PASSIVE"
        if self.allocator == REUSING:
            found = allocator.reusing(found, self.large)
        return found | {"PYTHONHASHSEED": "0"}


class WorkerPool:
    def __init__(self, places: Mapping[str, Choice], timeout: float, in_process: bool) -> None:
        self._places, self._timeout, self._in_process = places, timeout, in_process
        self._workers: dict[tuple[str, int, bool], Worker] = {}
        self._terms: ProcessOptions | None = None
        self.errors: dict[str, list[BaseException]] = {}
        """What each dismissed backend raised, if it ran in this process."""

    def workers(
        self, labels: Iterable[str], terms: ProcessOptions, number: int = 0
    ) -> dict[str, Worker]:
        """These backends' workers of that number. New ones start side by side."""
        # Small and large cases alternate in a sweep, so the workers of both are kept.
        if (shared := replace(terms, large=False)) != self._terms:
            self.stop()
            self._terms = shared
        return {label: self._worker(label, terms, number) for label in labels}

    def _worker(self, label: str, terms: ProcessOptions, number: int) -> Worker:
        if (key := (label, number, terms.large)) not in self._workers:
            place = self._places.get(label) or Choice(label)
            self._workers[key] = (
                Worker(place, terms.threads)
                if self._in_process
                else Process(place, terms.threads, self._timeout, terms.environment())
            )
        return self._workers[key]

    def stop(self, labels: Iterable[str] | None = None, from_number: int = 0) -> None:
        """Stop these backends' workers, or everyone's."""
        chosen = None if labels is None else set(labels)
        for label, number, large in list(self._workers):
            if (chosen is None or label in chosen) and number >= from_number:
                worker = self._workers.pop((label, number, large))
                self.errors.setdefault(label, []).extend(worker.errors.values())
                worker.stop()
