"""One machine's part in a run. A local run has one host; a cluster has one on each machine."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from normbench import machine
from normbench.cases.input_files import InputFile
from normbench.cases.workloads import Workload
from normbench.checking.checker import Checker, CheckPlan
from normbench.config.settings import Settings
from normbench.machine import Gpu, Machine
from normbench.records.results import REUSING, THROUGH_ENGINE, Checks
from normbench.records.tuned_names import parameters_of, untuned
from normbench.timing.benchmark import Benchmark
from normbench.timing.measurement import Entry, Measurement
from normbench.timing.stopping import BLOCKS_IN_BUDGET, LEAST, Rule
from normbench.workers import allocator
from normbench.workers.backend_file import split
from normbench.workers.copy_limit import COPY
from normbench.workers.loading import Choice
from normbench.workers.messages import Description, Failure
from normbench.workers.pool import ProcessOptions, WorkerPool, labelled
from normbench.workers.process import Worker
from normbench.workers.revision import OldBackend
from normbench.workers.timer import NEVER_TIMED, Method
from normops import registry
from normops.arrays import DTYPES
from normops.runtime.threads import usable_cores

_ROOM_FOR_IDLE_WORKERS = 2 << 30
"""With less memory free than this, no process is kept for a later block or case."""
_FEW = 3
_GPU_BYTES_FOR_IDLE_WORKERS = 16 << 30
"""Each idle process holds a CUDA context. One set of them is kept for this much GPU memory."""


@dataclass(frozen=True)
class Setup:
    """What every host is told at the start."""

    settings: Settings
    given: Mapping[str, InputFile] = field(default_factory=dict)
    """The `--input` files, by their names in results."""
    in_process: bool = False
    everything: bool = False
    """Whether to look at the backends that are not run by default, too."""
    files: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)
    """For each backend in a file, on another machine: the files to lay out for it."""
    earlier: Mapping[str, OldBackend] = field(default_factory=dict)
    """With `--against`: the backends as they were at that revision, by their names in results."""
    objects: Mapping[str, Any] = field(default_factory=dict)
    """The backends that were given as Python objects. For a worker process, they are pickled."""
    quick: bool = False
    """Whether it is one shape, of which it is enough to know who is ahead and about how far."""

    def choice(self, place: str | OldBackend, spec: str) -> Choice:
        """`place` is where a worker on this machine finds the backend that `spec` names."""
        source = self.objects.get(untuned(spec), place)
        return Choice(source, self.settings.only_op, parameters_of(spec))


@dataclass(frozen=True)
class Inventory:
    """A host, and its backends by their names in results."""

    name: str
    machine: Machine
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


def _process_options(workload: Workload) -> ProcessOptions:
    """Cases with the same options can share their processes."""
    large = math.prod(workload.shape) * DTYPES[workload.dtype].itemsize >= allocator.LARGE_BYTES
    chosen = allocator.terms(workload.mode)
    return ProcessOptions(
        workload.threads, chosen, large and (chosen, workload.device) == (REUSING, "cpu")
    )


class Host:
    def __init__(self, setup: Setup) -> None:
        self.setup, settings = setup, setup.settings
        chosen = [*(settings.backends or registry.names()), *settings.baseline]
        self.specs = labelled(chosen) | {label: old.spec for label, old in setup.earlier.items()}
        self._folder = tempfile.TemporaryDirectory(prefix="normbench-") if setup.files else None
        places = {label: self._laid_out(label, spec) for label, spec in self.specs.items()}
        earlier = {label: replace(old, spec=places[label]) for label, old in setup.earlier.items()}
        choices = {
            label: setup.choice(place, self.specs[label])
            for label, place in (places | earlier).items()
        }
        choices |= {n + THROUGH_ENGINE: replace(c, through_engine=True) for n, c in choices.items()}
        self.pool = WorkerPool(choices, settings.timeout, setup.in_process)
        self._untimed = ProcessOptions(settings.threads[0] if settings.threads else usable_cores())
        if setup.quick:  # The processes that check the examples are likely to suit the timing too.
            (shape,) = settings.shapes.values()
            large = 4 * math.prod(shape) >= allocator.LARGE_BYTES
            self._untimed = ProcessOptions(self._untimed.threads, allocator.terms("warm"), large)
        self._reported: dict[str, dict[str, str]] = {}
        """The libraries that earlier measurements have told of."""
        self._inventory = self._take_inventory()
        self.inventories = [self._inventory]

    def _laid_out(self, label: str, spec: str) -> str:
        if not self._folder or spec not in self.setup.files or not (place := split(spec)):
            return spec
        folder = Path(self._folder.name, str(list(self.specs).index(label)))
        for name, content in self.setup.files[spec].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return f"{folder / next(iter(self.setup.files[spec]))}:{place[1]}"

    def _take_inventory(self) -> Inventory:
        """Load each backend in its worker, and keep those that take part."""
        settings, workers = self.setup.settings, self.pool.workers(self.specs, self._untimed)

        def look_at(label: str) -> Description | Failure | None:
            named = settings.backends or self.specs[label] in settings.baseline
            try:
                if self.setup.everything or named or workers[label].runs_by_default():
                    return workers[label].describe()
            except Failure as failure:
                return failure
            return None

        with ThreadPoolExecutor(usable_cores()) as pool:
            looks = (map if self.setup.in_process else pool.map)(look_at, workers)
            record = machine.record()
            try:
                found = dict(zip(workers, looks, strict=True))
            except KeyboardInterrupt:
                self.close()  # Or the pool would wait for a backend that hangs.
                raise
        described = {label: d for label, d in found.items() if isinstance(d, Description)}
        broken = {label: f for label, f in found.items() if isinstance(f, Failure)}
        usable = [label for label, d in described.items() if "" in d.devices.values()]
        self.pool.stop(set(workers) - set(usable))
        if on_gpu := [label for label, d in described.items() if d.runs_on("cuda")]:
            record = record.model_copy(update={"gpu": self._gpu(on_gpu)})
        order = [label for label in workers if label in described or label in broken]
        return Inventory(machine.host_name(), record, described, broken, order)

    def _gpu(self, labels: Sequence[str]) -> Gpu:
        for worker in self.pool.workers(labels, self._untimed).values():
            try:
                return Gpu(**worker.ask("gpu"), driver=machine.gpu_driver())
            except Failure:
                continue
        return Gpu()

    def check(
        self, plan: CheckPlan, advance: Callable[[str], None] = lambda text: None
    ) -> tuple[Checks, dict[str, bytes]]:
        """The findings, and their reproducers."""
        described = {n: d for n, d in self._inventory.described.items() if "" in d.devices.values()}
        workers = self.pool.workers(described, self._untimed)
        checker = Checker(workers, described, plan)
        checks = checker.run(advance)
        notes = {label: note for label, worker in workers.items() if (note := worker.printed())}
        if not self.setup.quick:
            self.pool.stop()  # Timing starts from processes that nothing has happened to.
        return replace(checks, printed=notes), checker.files

    def measure(self, tasks: Sequence[Task]) -> Iterator[Measurement]:
        return map(self.measure_one, tasks)

    def measure_one(self, task: Task) -> Measurement:
        workload, inventory, settings = task.workload, self._inventory, self.setup.settings
        entries = {
            label: self._excuse(label, workload) or task.barred.get(label) or Entry("ok")
            for label in inventory.order
            if label in inventory.broken or workload.device in inventory.described[label].devices
        }
        runners = [label for label, entry in entries.items() if entry.status == "ok"]
        described = {label: inventory.described[label] for label in runners}
        paying = [
            n for n, d in described.items() if d.pays_engine and workload.direction != "forward"
        ]
        for label in (n for n in task.baselines if paying and n in runners):
            if described[label].fits_engine:
                entries[label + THROUGH_ENGINE] = Entry("ok")
                runners.append(label + THROUGH_ENGINE)
        needed = workload.memory(len(runners))
        if needed + _ROOM_FOR_IDLE_WORKERS > machine.free_bytes():
            self.pool.stop()
        free = machine.free_bytes()
        benchmark = Benchmark(
            partial(self._start_workers, workload), runners, workload, self._method(workload)
        )
        earlier = settings.earlier_names(self.specs)
        if runners and needed > free:
            detail = f"the case needs about {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free"
            entries |= dict.fromkeys(runners, Entry("out_of_memory", detail))
        elif runners:
            limit = None if settings.fail_above is None else 1 + settings.fail_above / 100
            rule = Rule(
                settings.budget,
                settings.precision,
                task.baselines,
                earlier,
                limit,
                self.setup.quick,
            )
            calls = workload.calls(settings.seed, self.setup.given.get(workload.input))
            benchmark.run(calls, rule, {label: d.limits.eps for label, d in described.items()})
            entries |= {label: benchmark.entries[label] for label in runners}
        for label, (steps, detail) in task.biased.items():
            entries[label] = entries[label].biased(steps, detail)
        return Measurement(
            inventory.name,
            workload,
            task.baselines,
            entries,
            benchmark.entries[COPY].seconds,
            benchmark.blocks,
            allocator.terms(workload.mode),
            earlier,
            self._unreported(benchmark.libraries),
            paying,
        )

    def _method(self, workload: Workload) -> Method:
        record = self._inventory.machine
        cache = (workload.device == "cuda" and record.gpu.cache_bytes) or record.cache_bytes
        return Method(workload.device, workload.mode, self.setup.settings.seed, cache)

    def _start_workers(
        self, workload: Workload, labels: Sequence[str], block: int
    ) -> dict[str, Worker]:
        """The workers for a block. Those of the first blocks are kept for the next case."""
        # The first few blocks are sure to come, so a few backends load for all of them at once.
        ahead = block == 0 and len(labels) <= _FEW
        kept = BLOCKS_IN_BUDGET if machine.free_bytes() > _ROOM_FOR_IDLE_WORKERS else 0
        if workload.device == "cuda":
            memory = self._inventory.machine.gpu.memory_bytes
            kept = min(kept, memory // _GPU_BYTES_FOR_IDLE_WORKERS)
        self.pool.stop(set(labels) - {COPY}, from_number=kept)
        terms, number = _process_options(workload), min(block, kept)
        workers, loading = self.pool.workers(labels, terms, number), []
        starting = list(workers.values())
        for later in range(1, min(LEAST, kept)) if ahead else ():
            starting += self.pool.workers([n for n in labels if n != COPY], terms, later).values()
        for worker in starting:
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
        if failure := self._inventory.broken.get(label):
            status = "unavailable" if failure.status == "unknown" else failure.status
            return Entry(status, failure.detail.partition("\n")[0].removesuffix(":"))
        description = self._inventory.described[label]
        if reason := description.devices[workload.device]:
            return Entry("unavailable", reason)
        if description.interpreted:
            return Entry("unsupported", NEVER_TIMED)
        for op in workload.ops:
            if not description.takes(op, workload.dtype):
                return Entry(
                    "unsupported", f"does not take {op.label} {op.direction} in {workload.dtype}"
                )
        return None

    def close(self) -> None:
        self.pool.stop()
