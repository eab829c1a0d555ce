"""Where times come from: which run, which machine, and under which conditions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from normbench.records.results import Finding, Row
from normbench.records.summary import conditions, grouped
from normbench.store import Run


@dataclass(frozen=True)
class Source:
    """The rows of one run on one kind of machine, all timed in the same way."""

    conditions: str
    origin: str
    """The processor, after the run's name if there are several runs."""
    rows: list[Row]
    findings: list[Finding]

    @property
    def title(self) -> str:
        return f"{self.origin} ({self.conditions})"


def named(runs: Sequence[Run]) -> dict[str, Run]:
    """By their folders' names, with as many parents as tell them apart. A repeat is dropped."""
    folders = {run.folder.resolve(): run for run in runs}
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return {Path(*folder.parts[-depth:]).as_posix(): run for folder, run in folders.items()}


def machine_text(known: Mapping[str, str]) -> str:
    cores = f"{known['cores']} cores" if "cores" in known else ""
    return ", ".join(filter(None, [known.get("cpu"), cores, known.get("gpu name")]))


def timed(runs: Mapping[str, Run]) -> list[Source]:
    """Those in which something was timed, with like conditions next to each other."""
    found = [
        Source(
            how, f"{name}: {processor}" if len(runs) > 1 else processor, rows, run.checks.findings
        )
        for name, run in runs.items()
        for (processor, how), rows in _by_processor_and_conditions(run).items()
        if any(row.status == "ok" for row in rows)
    ]
    return [source for own in grouped(found, lambda s: s.conditions).values() for source in own]


def _by_processor_and_conditions(run: Run) -> dict[tuple[str, str], list[Row]]:
    def processor(row: Row) -> str:
        host = run.environment.hosts.get(row.host)
        name = host and (host.machine.cpu if row.device == "cpu" else host.machine.gpu.name)
        return name or row.host

    return grouped(run.rows, lambda row: (processor(row), conditions(row)))
