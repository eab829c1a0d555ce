"""What a worker does on request. It runs the backend, and judges nothing."""

from __future__ import annotations

import math
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import threadpoolctl

import normbench
import normops
from normbench.inputs import Inputs
from normbench.worker import backend_file, devices, libraries, loading
from normbench.worker.graphs import Graph
from normbench.worker.messages import Closing, Description, Failure, Opening, Outcome, Round
from normbench.worker.revision import OldBackend
from normbench.worker.stacking import StackedStage
from normbench.worker.stage import Stage, all_same, copied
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
from normops.ops import Problem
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

    def load(self, source: Source | OldBackend, threads: int | None) -> Description:
        self._checkout = None
        if isinstance(source, OldBackend):
            self._checkout, source = source.checkout, source.spec
            self._checkout.enter()
            if (place := backend_file.split(source)) and not place[0].is_file():
                file = place[0].relative_to(self._checkout.folder)
                raise UnavailableError(f"git has no {file} at that revision")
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
        if graph and self._backend.backward_by_autograd and steps[0].op.direction == "backward":
            detail = "autograd runs on the forward's stream, which no graph can capture"
            raise Failure("unsupported", detail, declared=True)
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
                held.append((call, stage.finished(call())))
                device.wait()
                results += copied(stage.fetch(held[-1][1]))
                changed = changed or stage.changed()
        finally:
            pool.set_poisoned(False)
        now = [stage.fetch(returned)[0] for _, returned in held]
        return Outcome(results, changed, not all_same(now, results))

    def execute_stacked(self, step: Inputs, where: str, repeats: int) -> Outcome:
        """Make one large call, in which the middle entry of the first axis is repeated."""
        framework = self._framework(where)
        Stage([step], framework, where).require_taken(self._backend)  # Before the work of stacking.
        stage = StackedStage(step, framework, where, repeats)
        results = stage.run(self._backend, devices.get(where, framework.name).wait)
        return Outcome(copied(results), stage.changed())

    def open(self, calls: Sequence[Inputs], method: Method) -> None:
        self._stopwatch = Stopwatch(self._backend, self._framework(method.device), calls, method)

    def first(self, expected: int | None) -> Opening:
        return self._stopwatch.first(expected)

    def prepare(self) -> None:
        self._stopwatch.prepare()

    def round(self) -> Round:
        return self._stopwatch.round()

    def close(self, thoroughly: bool) -> Closing:
        return self._stopwatch.close(thoroughly)

    def libraries(self) -> dict[str, str]:
        """A fingerprint of all the code that the backend has loaded so far."""
        loaded = libraries.files()
        if self._checkout and (leaks := self._checkout.leaks(loaded.values())):
            raise UnsupportedError(f"it loads {leaks[0]} from the working tree, and not from git")
        return libraries.fingerprints(loaded)

    def new_against_known(self) -> tuple[float, float]:
        return self._stopwatch.new_against_known()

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


def backend_traceback(error: BaseException) -> TracebackType | None:
    """The error's traceback, from the first frame that is not the project's own."""
    entry = error.__traceback__
    while entry and _OUR_FOLDERS & set(Path(entry.tb_frame.f_code.co_filename).parents):
        entry = entry.tb_next
    return entry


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
    frames = traceback.extract_tb(backend_traceback(error))
    theirs = sorted(frames, key=lambda frame: "site-packages" in frame.filename)
    place = f" ({Path(theirs[0].filename).name}, line {theirs[0].lineno})" if theirs else ""
    # After a fault on the device, every later CUDA call of the process fails too.
    return Failure("crashed", text + place, fatal="cuda" in text.lower())
