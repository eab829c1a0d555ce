"""What a worker does on request. It runs the backend, and judges nothing."""

from __future__ import annotations

import math
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import threadpoolctl

import normbench
import normops
from normbench.inputs import Inputs
from normbench.worker import devices, loading
from normbench.worker.graphs import Graph
from normbench.worker.messages import Closing, Description, Failure, Opening, Outcome
from normbench.worker.stage import Stage, all_same, copied, flatten
from normbench.worker.stopwatch import Method, Stopwatch
from normops import (
    UnavailableError,
    UnknownBackendError,
    UnsupportedError,
    frameworks,
    pool,
    registry,
)
from normops.frameworks import Framework
from normops.ops import PARAMETERS, Problem
from normops.registry import Source

_OUR_FOLDERS = {Path(package.__file__ or "").parent for package in (normbench, normops)}


class Session:
    _stopwatch: Stopwatch

    def serve(self, request: str, arguments: Sequence[Any]) -> Any:
        """Call the method `request`. Whatever the backend raises becomes a Failure."""
        try:
            return getattr(self, request)(*arguments)
        except Failure:
            raise
        except (Exception, SystemExit) as error:
            raise _failure(error) from error

    def runs_by_default(self, name: str) -> bool:
        return registry.get(name).by_default

    def load(self, source: Source, threads: int | None) -> Description:
        self._backend, description = loading.load(source)
        self._threads = threads
        return description

    def _framework(self, device: str) -> Framework:
        """The first kind of array that the backend takes and the device can hold."""
        if self._threads:
            self._backend.set_threads(self._threads)
            threadpoolctl.threadpool_limits(self._threads)
            self._threads = None
        for name in self._backend.frameworks:
            if not (reason := frameworks.get(name).missing(device)):
                return frameworks.get(name)
        raise UnavailableError(reason)

    def execute(self, steps: Sequence[Inputs], where: str, graph: bool) -> Outcome:
        """Make the calls in turn, holding on to their results."""
        framework = self._framework(where)
        device, stage = devices.get(where, framework.name), Stage(steps[:1], framework, where)
        held, results, changed = [], [], ""
        pool.set_poisoned(True)
        try:
            for step in steps:
                if stage.fits([step]):
                    stage.fill([step])
                else:
                    stage = Stage([step], framework, where)
                call = stage.bind(self._backend)
                _poison_free_memory(stage.problems()[0])
                call = Graph(device, call) if graph else call
                held.append((call, call()))
                device.wait()
                results += copied(stage.fetch(held[-1][1]))
                changed = changed or stage.changed()
        finally:
            pool.set_poisoned(False)
        now = [stage.fetch(returned)[0] for _, returned in held]
        return Outcome(results, changed, not all_same(now, results))

    def execute_stacked(self, step: Inputs, where: str, repeats: int) -> Outcome:
        """Make one call on `repeats` times the rows, and return the results of the last ones."""
        framework, x = self._framework(where), step.x
        stage, shape = Stage([step], framework, where), (repeats * x.shape[0], *x.shape[1:])
        operands = dict(stage.operands[0])
        stacked = [name for name in operands if name not in PARAMETERS]
        size = (len(stacked) + len(step.op.outputs)) * math.prod(shape) * x.itemsize
        if where == "cpu" and size > psutil.virtual_memory().available:
            raise MemoryError(f"needs {size / 1e9:.0f} GB")
        for name in stacked:
            whole = framework.allocator(shape, x.dtype, stage.problems()[0].x.device)()
            whole.reshape(repeats, *x.shape)[...] = operands[name]
            operands[name] = whole
        if reason := self._backend.unsupported(Problem.of(step.op, framework, operands)):
            raise UnsupportedError(reason)
        returned = self._backend.bind(step.op, operands, step.eps)()
        devices.get(where, framework.name).wait()
        return Outcome(copied(stage.fetch(tuple(r[-x.shape[0] :] for r in flatten(returned)))))

    def open(self, calls: Sequence[Inputs], method: Method) -> None:
        self._stopwatch = Stopwatch(self._backend, self._framework(method.device), calls, method)

    def first(self) -> Opening:
        return self._stopwatch.first()

    def round(self) -> float:
        return self._stopwatch.round()

    def close(self) -> Closing:
        return self._stopwatch.close()

    def forget(self) -> None:
        """Free the memory of the case that was timed."""
        if hasattr(self, "_stopwatch"):
            device = self._stopwatch.device
            del self._stopwatch
            device.release()

    def gpu(self) -> dict[str, Any]:
        device = devices.get("cuda", self._framework("cuda").name)
        assert isinstance(device, devices.Gpu)
        return device.record()


def _poison_free_memory(problem: Problem) -> None:
    """Leave NaN where the results are likely to be allocated."""
    for array in [allocate() for allocate in problem.allocators() * 3]:
        array[...] = math.nan


def _failure(error: BaseException) -> Failure:
    for kind, status in [
        (UnsupportedError, "unsupported"),
        (UnavailableError, "unavailable"),
        (UnknownBackendError, "unknown"),
    ]:
        if isinstance(error, kind):
            return Failure(status, str(error))
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or "OutOfMemory" in text or "allocate memory" in text:
        return Failure("out_of_memory", text)
    theirs = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if _OUR_FOLDERS.isdisjoint(Path(frame.filename).parents)
    ]
    place = f" ({Path(theirs[0].filename).name}, line {theirs[0].lineno})" if theirs else ""
    # After a fault on the device, every later CUDA call of the process fails too.
    return Failure("crashed", text + place, fatal="cuda" in text.lower())
