"""The workers of one machine: one long-lived process for each backend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import PurePath

from normbench.worker.backend_file import split
from normbench.worker.process import Process, Worker


def labelled(specs: Iterable[str]) -> dict[str, str]:
    """Each backend by its name in results. A file loses its folder, unless that tells two apart."""
    short = {s: f"{PurePath(p[0]).name}:{p[1]}" if (p := split(s)) else s for s in specs}
    labels = list(short.values())
    return {label if labels.count(label) == 1 else spec: spec for spec, label in short.items()}


class Crew:
    def __init__(self, specs: Mapping[str, str], timeout: float, in_process: bool) -> None:
        self._specs, self._timeout, self._in_process = specs, timeout, in_process
        self._workers: dict[str, Worker] = {}
        self._terms = 0, False
        self.errors: dict[str, list[BaseException]] = {}
        """What each dismissed backend raised, if it ran in this process."""

    def workers(
        self, labels: Iterable[str], threads: int, timed: bool = False
    ) -> dict[str, Worker]:
        """These backends' workers. New ones start side by side."""
        labels = list(labels)
        if (threads, timed) != self._terms:
            self.dismiss()
            self._terms = threads, timed
        for label in labels:
            if label not in self._workers:
                spec = self._specs.get(label, label)
                self._workers[label] = (
                    Worker(spec, threads)
                    if self._in_process
                    else Process(spec, threads, self._timeout, timed)
                )
        return {label: self._workers[label] for label in labels}

    def dismiss(self, labels: Iterable[str] | None = None) -> None:
        """Stop these workers, or all."""
        for label in list(self._workers if labels is None else labels):
            if worker := self._workers.pop(label, None):
                self.errors.setdefault(label, []).extend(worker.errors.values())
                worker.stop()
