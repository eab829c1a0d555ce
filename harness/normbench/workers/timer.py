"""The worker's side of timing one case: its first call, its rounds, and what they returned."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from normbench.cases.inputs import LINE, Inputs
from normbench.cases.values import generator
from normbench.workers import devices, in_place
from normbench.workers.buffers import (
    PAGE,
    Buffers,
    all_same,
    checksum,
    copied,
    distinct_operands,
    flatten,
)
from normbench.workers.devices import Call
from normbench.workers.graphs import Graph
from normbench.workers.messages import FinalChecks, FirstCall, Outcome, Results, Round
from normops import Backend, UnsupportedError
from normops.arrays import Array, Framework
from normops.operations import PARAMETERS
from normops.runtime import triton_interpreter

NEVER_TIMED = "without a GPU it runs in Triton's interpreter, where it is never timed"
BATCH_SECONDS = 0.0004
BATCHES = 3
SLOW_SECONDS = 0.02
"""A longer call warms the caches up for itself."""
SETTLING_CALLS, SETTLING_SECONDS = 6, 0.3
"""The most that is spent on calls on new memory, until one of them has no page fault."""
ROUNDS_OVER_DRAWING = 3
"""Memory is drawn again once the rounds have taken this many times as long as drawing it did."""
FAR_BEYOND_CACHE = 4
ALWAYS_COMPARED = 1 << 20
"""Larger results are compared in rounds 1, 2, 4, 8 and so on."""


@dataclass(frozen=True)
class Method:
    device: str
    mode: str
    seed: int
    cache_bytes: int

    @property
    def rotates(self) -> bool:
        """Whether every call finds its operands outside the cache."""
        return self.mode not in ("warm", "out", "system")

    def copies(self, size: int) -> int:
        """How many sets of operands there are."""
        if not self.rotates:
            return 1
        return max(2, min(16 if self.device == "cpu" else 256, -(-3 * self.cache_bytes // size)))


class Timer:
    def __init__(
        self, backend: Backend, framework: Framework, calls: Sequence[Inputs], method: Method
    ) -> None:
        if method.mode == "out" and not backend.writes_out:
            raise UnsupportedError("cannot write into out=")
        if backend.overwrites:  # A forward must not spoil what it shares with the backward.
            calls = [
                replace(c, operands={n: replace(p) for n, p in c.operands.items()}) for c in calls
            ]
        self.backend, self.framework, self.calls, self.method = backend, framework, calls, method
        self._restorers: list[list[Callable[[], None]]] = []
        """For each set of buffers: what gives an in-place kernel fresh operands."""
        self.device = devices.get(method.device, framework.name)
        self._rng = generator(method.seed, "placement")
        self.buffer_sets, self.bound = [self._buffers()], list[Call]()
        self.verified: list[Results] | None = None
        self.suspect: tuple[float, list[Results]] | None = None
        self.rounds, self.each = 0, math.inf
        self._changed, self._due = "", 0.0
        """An operand that was written to; and the seconds of rounds until memory is drawn again."""
        self.converts = False
        """Whether its results may be unfinished, so that their conversion is timed too."""

    def _buffers(self) -> Buffers:
        shifts = LINE * self._rng.integers(0, PAGE // LINE, 8)
        return Buffers(self.calls, self.framework, self.method.device, shifts.tolist())

    def _bind(self, buffers: Buffers) -> Call:
        call = buffers.bind(self.backend, self.method.mode == "out")
        return (lambda: buffers.finished(call())) if self.converts else call

    def _fetch(self, returned: Any) -> list[Results]:
        buffers = self.buffer_sets[0]
        return buffers.fetch(buffers.finished(returned) if self.backend.waits else returned)

    def first(self, expected: int | None = None) -> FirstCall:
        """Make the first call. Later results are compared with it."""
        buffers, launches = self.buffer_sets[0], triton_interpreter.launches
        buffers.check_bounds(self.backend)
        start = time.perf_counter()
        returned = self._bind(buffers)()
        if triton_interpreter.launches > launches:
            raise UnsupportedError(NEVER_TIMED)
        self.converts = not (self.backend.waits or all(map(buffers.is_array, flatten(returned))))
        returned = buffers.finished(returned)
        self.device.wait()
        seconds = time.perf_counter() - start
        self.verified = copied(buffers.fetch(returned))
        outcome, total = Outcome(self.verified, self._written_operand()), checksum(self.verified)
        return FirstCall(outcome if total != expected or outcome.changed else None, total, seconds)

    def prepare(self) -> None:
        """Put the operands in new pages at new offsets, and let the results find new pages too."""
        start, old = time.perf_counter(), self.buffer_sets
        self._changed = self._written_operand()
        size = sum(placed.buffer.nbytes for placed in distinct_operands(self.calls))
        self.bound.clear()
        self._restorers.clear()
        self.device.release()
        # The first set is made before the old ones are freed, or it would get their pages.
        self.buffer_sets = [self._buffers()]
        del old
        self.buffer_sets += [self._buffers() for _ in range(self.method.copies(size) - 1)]
        self.bound = [self._bind(buffers) for buffers in self.buffer_sets]
        self._restorers = [each.restorers(self.backend.overwrites) for each in self.buffer_sets]
        for call in self.bound:
            self.each = min(self.each, self.device.timed(call)[0])
        for _ in range(min(SETTLING_CALLS, int(SETTLING_SECONDS / self.each))):
            faults = devices.page_faults()
            self.each = min(self.each, self._batch(1)[0])
            if devices.page_faults() == faults:
                break
        if self.method.rotates:
            self._prepare_rotation(size)
        # Far beyond the cache, pages matter too little to draw them more than once in a process.
        once = self.method.device != "cpu" or size > FAR_BEYOND_CACHE * self.method.cache_bytes
        self._due = math.inf if once else (time.perf_counter() - start) * ROUNDS_OVER_DRAWING

    def _prepare_rotation(self, size: int) -> None:
        words = (self.method.cache_bytes // 2,)
        self._flood = self.framework.allocator(words, "float32", self.method.device)()
        self._flood[...] = 1
        order = self.bound[1:]
        if size * len(self.bound) >= 3 * self.method.cache_bytes and not self.backend.overwrites:
            passes = int(BATCHES * BATCH_SECONDS / (self.each * len(self.bound)))
            order += self.bound * passes
        self._count, self._pass = len(order), self._replayed(partial(_in_turn, order))

    def _written_operand(self) -> str:
        found = (buffers.changed(self.backend.overwrites) for buffers in self.buffer_sets)
        return self._changed or next(filter(None, found), "")

    def _replayed(self, run: Call) -> Call:
        return Graph(self.device, run) if self.method.mode == "graph" else run

    def round(self) -> Round:
        """The time of a call, after a brief warm-up."""
        start = time.perf_counter()
        if self._due <= 0:
            self.prepare()
        self.rounds, begun = self.rounds + 1, time.perf_counter()
        seconds, faults, returned = (
            self._cold_round() if self.method.rotates else self._warm_round()
        )
        self._due -= time.perf_counter() - begun
        if self.verified is not None:
            small = self.calls[0].operands["x"].buffer.nbytes <= ALWAYS_COMPARED
            if small or self.rounds.bit_count() == 1:
                self._compare(self._fetch(returned), self.verified)
        return Round(seconds, faults, time.perf_counter() - start)

    def _warm_round(self) -> tuple[float, float, Any]:
        count = math.ceil(BATCH_SECONDS / self.each)
        times, faults = [], []
        warm_ups = 0 if self.each > SLOW_SECONDS else 1 if self.each > SLOW_SECONDS / 4 else 2
        # Of slow calls, many rounds say more than long ones: a disturbed round can be trimmed.
        timed = BATCHES if warm_ups == 2 else 1
        for _ in range(warm_ups + timed):
            returned = None  # So that the next call can reuse its memory, as it can in a loop.
            faults.append(devices.page_faults())
            seconds, returned = self._batch(count)
            times.append(seconds / count)
        self.each = min(self.each, *times)  # A disturbed round must not cost the next its warm-up.
        per_call = (devices.page_faults() - faults[warm_ups]) / (timed * count)
        return statistics.median(times[warm_ups:]), per_call, returned

    def _batch(self, count: int) -> tuple[float, Any]:
        """The seconds of that many calls, and the last one's results."""
        if self.backend.overwrites:
            return in_place.timed(self.device, self.bound[0], self._restorers[0], count)
        return self.device.timed(partial(_repeat, self.bound[0], count))

    def _cold_round(self) -> tuple[float, float, Any]:
        if isinstance(self._pass, Graph):
            self._pass.poison()
        for restore in itertools.chain.from_iterable(self._restorers):
            restore()
        self._flood.sum()  # Reading leaves no dirty lines for the kernel to write back.
        self.bound[0]()  # Its code and its threads are not what is meant to be cold.
        faults = devices.page_faults()
        seconds, returned = self.device.timed(self._pass)
        return seconds / self._count, (devices.page_faults() - faults) / self._count, returned

    def _compare(self, results: list[Results], verified: list[Results]) -> None:
        """Keep the results that are furthest from the verified ones."""
        if not all_same(results, verified):
            distance = _distance(results, verified)
            if self.suspect is None or distance > self.suspect[0]:
                self.suspect = distance, copied(results)

    def close(self, thoroughly: bool = True) -> FinalChecks:
        """`thoroughly` adds the peak memory, and a call on other values in the same buffers."""
        assert self.verified is not None
        changed = self._written_operand()
        suspects = {"while it was timed": self.suspect[1]} if self.suspect else {}
        if not thoroughly:
            return FinalChecks(suspects, changed, None)
        peak = self.device.peak_bytes(self.bound[0])
        if peak is not None:
            fresh = [r for call in self.verified for r in call[self.method.mode == "out" :]]
            peak = max(0, peak - sum(result.nbytes for result in fresh))
        buffers, by_rows = self.buffer_sets[0], math.prod(self.calls[0].x.shape[:-1]) > 1
        buffers.fill(_mirrored(self.calls, by_rows))
        call = self._replayed(self._bind(buffers))
        buffers.restore(self.backend.overwrites)
        returned = call()
        self.device.wait()
        results = [
            [_mirror(r, by_rows, negate=call.op.direction == "backward") for r in own]
            for call, own in zip(self.calls, self._fetch(returned), strict=True)
        ]
        if not all_same(results, self.verified):
            suspects["on new values after it was timed"] = results
        return FinalChecks(suspects, changed, peak)

    def new_against_known(self) -> tuple[float, float]:
        """After `close`: the seconds of a call on values that are all new, and on known ones."""
        buffers, seconds = self.buffer_sets[0], {}
        rows = {id(a): a for own in buffers.operands for n, a in own.items() if n not in PARAMETERS}
        if self.each < SLOW_SECONDS:
            self._bind(buffers)()
        for anew in self._rng.permutation([False, True]).tolist():
            buffers.restore(self.backend.overwrites)
            # Both calls find their operands just written. Values shrink, so that none overflows.
            factor, term = (
                self._rng.uniform([-0.97, 0.05], [-0.9, 0.1]).tolist() if anew else (1.0, 0.0)
            )
            for array in rows.values():
                array[...] = array * factor + term
            seconds[anew] = self.device.timed(self._bind(buffers))[0]
        return seconds[True], seconds[False]


def _repeat(call: Call, count: int) -> Any:
    for _ in itertools.repeat(None, count - 1):
        call()
    return call()


def _in_turn(calls: list[Call]) -> Any:
    for call in calls[:-1]:
        call()
    return calls[-1]()


def _mirror(array: Array, by_rows: bool, negate: bool) -> Array:
    """Reverse the rows, or the one row that there is. The results then mirror too.

    Gradients are negated as well, since the order of the rows does not show in dgamma.
    """
    if not isinstance(array, np.ndarray):
        return array
    return np.flip(-array if negate else array, tuple(range(array.ndim - by_rows)))


def _mirrored(calls: Sequence[Inputs], by_rows: bool) -> list[Inputs]:
    new = {
        placed: placed
        if by_rows and name in PARAMETERS
        else placed.refilled(_mirror(placed.array, by_rows, name in ("dy", "dresidual")))
        for call in calls
        for name, placed in call.operands.items()
    }
    return [replace(c, operands={n: new[p] for n, p in c.operands.items()}) for c in calls]


@np.errstate(all="ignore")
def _distance(a: list[Results], b: list[Results]) -> float:
    try:
        gaps = [
            np.abs(np.subtract(ours, theirs, dtype=np.float32, casting="unsafe")).max()
            for calls in zip(a, b, strict=True)
            for ours, theirs in zip(*calls, strict=True)
        ]
    except (TypeError, ValueError):  # Other shapes, or not arrays at all.
        return math.inf
    return float(np.nan_to_num(np.max(gaps), nan=math.inf))
