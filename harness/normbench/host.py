"""One machine's part in a run. A local run has one host; a cluster has one on each machine."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from normbench import machine
from normbench.activations import Activations
from normbench.checking import Examiner, Syllabus
from normbench.config import Settings
from normbench.records import Checks
from normbench.timing.measurement import Entry, Measurement
from normbench.timing.race import Race
from normbench.timing.stopping import BLOCKS_IN_BUDGET, Rule
from normbench.worker.backend_file import split
from normbench.worker.copy_limit import COPY
from normbench.worker.crew import Crew, Terms, labelled
from normbench.worker.messages import Description, Failure
from normbench.worker.process import Worker
from normbench.worker.revision import OldBackend
from normbench.worker.stopwatch import Method
from normbench.workloads import Workload
from normops import registry
from normops.threads import usable_cores

_ROOM_FOR_IDLE_WORKERS = 2 << 30
"""With less memory free than this, no process is kept for a later block or case."""
_GPU_BYTES_FOR_IDLE_WORKERS = 16 << 30
"""Each idle process holds a CUDA context. One set of them is kept for this much GPU memory."""


@dataclass(frozen=True)
class Job:
    """What every host is told at the start."""

    settings: Settings
    given: Mapping[str, Activations] = field(default_factory=dict)
    """The `--input` files, by their names in results."""
    in_process: bool = False
    everything: bool = False
    """Whether to look at the backends that are not run by default, too."""
    files: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)
    """For each backend in a file, on another machine: the files to lay out for it."""
    earlier: Mapping[str, OldBackend] = field(default_factory=dict)
    """With `--against`: the backends as they were at that revision, by their names in results."""


@dataclass(frozen=True)
class Survey:
    """A host, and its backends by their names in results."""

    name: str
    machine: dict[str, Any]
    described: dict[str, Description]
    broken: dict[str, Failure]
    """Those that do not load."""
    order: list[str]

    def has(self, device: str) -> bool:
        return any(description.runs_on(device) for description in self.described.values())


@dataclass(frozen=True)
class Task:
    workload: Workload
    baselines: tuple[str, ...]
    barred: Mapping[str, Entry]
    """The backends that failed the documented examples."""
    biased: Mapping[str, tuple[float, str]]
    """Those in which the checks found a rounding bias, with its size and description."""


class Host:
    def __init__(self, job: Job) -> None:
        self.job, settings = job, job.settings
        chosen = [*(settings.backends or registry.names()), *settings.baseline]
        self.specs = labelled(chosen) | {label: old.spec for label, old in job.earlier.items()}
        self._folder = tempfile.TemporaryDirectory(prefix="normbench-") if job.files else None
        places = {label: self._laid_out(label, spec) for label, spec in self.specs.items()}
        earlier = {label: replace(old, spec=places[label]) for label, old in job.earlier.items()}
        self.crew = Crew({**places, **earlier}, settings.timeout, job.in_process)
        self._untimed = Terms(settings.threads[0] if settings.threads else usable_cores())
        self._reported: dict[str, dict[str, str]] = {}
        """The libraries that earlier measurements have told of."""
        self._survey = self._look_around()

    def _laid_out(self, label: str, spec: str) -> str:
        if not self._folder or spec not in self.job.files or not (place := split(spec)):
            return spec
        folder = Path(self._folder.name, str(list(self.specs).index(label)))
        for name, content in self.job.files[spec].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return f"{folder / next(iter(self.job.files[spec]))}:{place[1]}"

    def surveyed(self) -> Survey:
        return self._survey

    def _look_around(self) -> Survey:
        """Load each backend in its worker, and keep those that take part."""
        settings, workers = self.job.settings, self.crew.workers(self.specs, self._untimed)

        def look_at(label: str) -> Description | Failure | None:
            named = settings.backends or self.specs[label] in settings.baseline
            try:
                if self.job.everything or named or workers[label].runs_by_default():
                    return workers[label].describe()
            except Failure as failure:
                return failure
            return None

        with ThreadPoolExecutor(usable_cores()) as pool:
            looks = (map if self.job.in_process else pool.map)(look_at, workers)
            record = dict(machine.record())
            try:
                found = dict(zip(workers, looks, strict=True))
            except KeyboardInterrupt:
                self.close()  # Or the pool would wait for a backend that hangs.
                raise
        described = {label: d for label, d in found.items() if isinstance(d, Description)}
        broken = {label: f for label, f in found.items() if isinstance(f, Failure)}
        usable = [label for label, d in described.items() if "" in d.devices.values()]
        self.crew.dismiss(set(workers) - set(usable))
        if on_gpu := [label for label, d in described.items() if d.runs_on("cuda")]:
            record["gpu"] = self._gpu(on_gpu)
        order = [label for label in workers if label in described or label in broken]
        return Survey(machine.host_name(), record, described, broken, order)

    def _gpu(self, labels: Sequence[str]) -> dict[str, Any]:
        for worker in self.crew.workers(labels, self._untimed).values():
            try:
                return {**worker.ask("gpu"), "driver": machine.gpu_driver()}
            except Failure:
                continue
        return {}

    def check(
        self, syllabus: Syllabus, advance: Callable[[str], None] = lambda text: None
    ) -> tuple[Checks, dict[str, bytes], dict[str, str]]:
        """The findings, their reproducers, and notes on what backends printed."""
        described = {n: d for n, d in self._survey.described.items() if "" in d.devices.values()}
        workers = self.crew.workers(described, self._untimed)
        examiner = Examiner(workers, described, syllabus)
        checks = examiner.run(advance)
        notes = {label: note for label, worker in workers.items() if (note := worker.printed())}
        self.crew.dismiss()  # Timing starts from processes that nothing has happened to.
        return checks, examiner.files, notes

    def measure(self, task: Task) -> Measurement:
        workload, survey, settings = task.workload, self._survey, self.job.settings
        entries = {
            label: self._excuse(label, workload) or task.barred.get(label) or Entry("ok")
            for label in survey.order
            if label in survey.broken or workload.device in survey.described[label].devices
        }
        runners = [label for label, entry in entries.items() if entry.status == "ok"]
        needed = workload.memory(len(runners))
        if needed + _ROOM_FOR_IDLE_WORKERS > machine.free_bytes():
            self.crew.dismiss()
        free = machine.free_bytes()
        race = Race(partial(self._hire, workload), runners, workload, self._method(workload))
        earlier = settings.earlier_names(self.specs)
        if runners and needed > free:
            detail = f"the case needs about {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free"
            entries |= dict.fromkeys(runners, Entry("out_of_memory", detail))
        elif runners:
            limit = None if settings.fail_above is None else 1 + settings.fail_above / 100
            rule = Rule(settings.budget, settings.precision, task.baselines, earlier, limit)
            race.run(workload.calls(settings.seed, self.job.given.get(workload.input)), rule)
            entries |= {label: race.entries[label] for label in runners}
        for label, (steps, detail) in task.biased.items():
            entries[label] = entries[label].biased(steps, detail)
        return Measurement(
            survey.name,
            workload,
            task.baselines,
            entries,
            race.entries[COPY].seconds,
            race.blocks,
            workload.terms.allocator,
            earlier,
            self._unreported(race.libraries),
        )

    def _method(self, workload: Workload) -> Method:
        record = self._survey.machine
        facts = record if workload.device == "cpu" else record.get("gpu", {})
        cache = facts.get("cache_bytes", record["cache_bytes"])
        return Method(workload.device, workload.mode, self.job.settings.seed, cache)

    def _hire(self, workload: Workload, labels: Sequence[str], block: int) -> dict[str, Worker]:
        """The workers for a block. Those of the first blocks are kept for the next case."""
        kept = BLOCKS_IN_BUDGET if machine.free_bytes() > _ROOM_FOR_IDLE_WORKERS else 0
        if workload.device == "cuda":
            memory = self._survey.machine["gpu"].get("memory_bytes", 0)
            kept = min(kept, memory // _GPU_BYTES_FOR_IDLE_WORKERS)
        self.crew.dismiss(set(labels) - {COPY}, from_number=kept)
        terms, number = workload.terms, min(block, kept)
        workers, loading = self.crew.workers(labels, terms, number), []
        for worker in workers.values():
            with contextlib.suppress(Failure):  # The case's first request meets it again.
                loading.append(worker.begin_loading())
        for finish in loading:
            with contextlib.suppress(Failure):
                finish()
        return workers

    def _unreported(self, libraries: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
        found = {}
        for label, own in libraries.items():
            known = self._reported.setdefault(label, {})
            if new := {name: value for name, value in own.items() if known.get(name) != value}:
                found[label] = new
                known |= new
        return found

    def _excuse(self, label: str, workload: Workload) -> Entry | None:
        if failure := self._survey.broken.get(label):
            return Entry(
                "unavailable" if failure.status == "unknown" else failure.status, failure.detail
            )
        description = self._survey.described[label]
        if reason := description.devices[workload.device]:
            return Entry("unavailable", reason)
        for op in workload.ops:
            if not description.takes(op, workload.dtype):
                return Entry(
                    "unsupported", f"does not take {op.name} {op.direction} in {workload.dtype}"
                )
        return None

    def close(self) -> None:
        self.crew.dismiss()
