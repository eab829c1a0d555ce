"""What a worker does on request. It runs the backend, and judges nothing."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

import threadpoolctl

import normops
from normbench.cases.inputs import Inputs
from normbench.workers import backend_file, devices, libraries, loading
from normbench.workers.buffers import Buffers, all_same, copied
from normbench.workers.graphs import Graph
from normbench.workers.loading import Choice
from normbench.workers.messages import Description, Failure, Outcome
from normbench.workers.revision import OldBackend
from normbench.workers.stacking import StackedBuffers
from normbench.workers.timer import Method, Timer
from normops import UnavailableError, UnknownBackendError, UnsupportedError, pool, registry
from normops.arrays import Framework, frameworks
from normops.errors import BuildError, OutOfBoundsError, UnknownParameterError
from normops.interface import Problem
from normops.runtime import triton_interpreter

_OUR_FOLDERS = {Path(__file__).parents[1], Path(normops.__file__).parent}


class Session:
    _timer: Timer

    def serve(self, request: str, arguments: Sequence[Any]) -> Any:
        """Call the method `request`, its own or its Timer's. Any error becomes a Failure."""
        try:
            return getattr(self if hasattr(self, request) else self._timer, request)(*arguments)
        except Failure:
            raise
        except (Exception, SystemExit) as error:
            raise failure_of(error) from error

    def runs_by_default(self, choice: Choice) -> bool:
        triton_interpreter.arrange()
        return registry.get(choice.source).by_default

    def load(self, choice: Choice, threads: int | None) -> Description:
        self._checkout, source = None, choice.source
        if isinstance(source, OldBackend):
            self._checkout, source = source.checkout, source.spec
            self._checkout.enter()
            if (place := backend_file.split(source)) and not place[0].is_file():
                file = place[0].relative_to(self._checkout.folder)
                raise UnavailableError(f"git has no {file} at that revision")
        self._backend, description = loading.load(replace(choice, source=source))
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

    def execute(
        self, steps: Sequence[Inputs], where: str, graph: bool, training: bool = False
    ) -> Outcome:
        """Make the calls in turn, holding on to their results.

        With `training`, every second forward on tensors requires gradients, if it can.
        """
        framework = self._framework(where)
        if graph and self._backend.backward_by_autograd and steps[0].op.direction == "backward":
            detail = "autograd runs on the forward's stream, which no graph can capture"
            raise Failure("unsupported", detail, declared=True)
        device, buffers = devices.get(where, framework.name), Buffers(steps[:1], framework, where)
        held, results, changed, overwrites = [], [], "", self._backend.overwrites
        pool.set_poisoned(True)
        try:
            for number, step in enumerate(steps):
                if buffers.fits([step]):
                    buffers.fill([step])
                else:
                    buffers = Buffers([step], framework, where)
                buffers.check_bounds(self._backend)
                call = buffers.bind(self._backend)
                _poison_free_memory(buffers.problems()[0])
                if graph:
                    call = Graph(device, call)
                    buffers.restore(overwrites)
                elif training and number % 2 and step.op.direction == "forward":
                    call = buffers.as_in_training(self._backend, call)
                returned = buffers.finished(call())
                device.wait()
                results += copied(buffers.fetch(returned))
                # What lies in an operand changes with the next call, by the harness's own doing.
                held.append((call, buffers.apart(returned) if overwrites else returned))
                changed = changed or buffers.changed(overwrites)
        finally:
            pool.set_poisoned(False)
        now = [buffers.fetch(returned)[0] for _, returned in held]
        return Outcome(results, changed, not all_same(now, results))

    def execute_stacked(self, step: Inputs, where: str, repeats: int) -> Outcome:
        """Make one large call, in which the middle entry of the first axis is repeated."""
        framework = self._framework(where)
        # Stacking is slow, so a refusal comes first.
        Buffers([step], framework, where).require_taken(self._backend)
        buffers = StackedBuffers(step, framework, where, repeats)
        buffers.check_bounds(self._backend)
        results = buffers.run(self._backend, devices.get(where, framework.name).wait)
        return Outcome(copied(results), buffers.changed(self._backend.overwrites))

    def open(self, calls: Sequence[Inputs], method: Method) -> None:
        self._timer = Timer(self._backend, self._framework(method.device), calls, method)

    def libraries(self) -> dict[str, str]:
        """A fingerprint of all the code that the backend has loaded so far."""
        loaded = libraries.files()
        if self._checkout and (leaks := self._checkout.leaks(loaded.values())):
            raise UnsupportedError(f"it loads {leaks[0]} from the working tree, and not from git")
        return libraries.fingerprints(loaded)

    def forget(self) -> None:
        """Free the memory of the case that was timed."""
        if hasattr(self, "_timer"):
            device = self._timer.device
            del self._timer
            device.release()

    def gpu(self) -> dict[str, Any]:
        device = devices.get("cuda", self._framework("cuda").name)
        assert isinstance(device, devices.Gpu)
        return device.record()


def _poison_free_memory(problem: Problem) -> None:
    """Leave NaN where the results are likely to be allocated."""
    for array in [allocate() for allocate in problem.allocators() * 3]:
        frameworks.poison(array)


def backend_traceback(error: BaseException) -> TracebackType | None:
    """The error's traceback, from the first frame that is not the project's own."""
    entry = error.__traceback__
    while entry and _OUR_FOLDERS & set(Path(entry.tb_frame.f_code.co_filename).parents):
        entry = entry.tb_next
    return entry


def failure_of(error: BaseException) -> Failure:
    for kind, status in [
        (UnsupportedError, "unsupported"),
        (UnavailableError, "unavailable"),
        (UnknownBackendError, "unknown"),
        (UnknownParameterError, "unknown"),
        (OutOfBoundsError, "wrong"),
        (BuildError, "crashed"),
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
