"""The Python side of a call: allocate the results, choose the threads, launch."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from normops import dispatch, frameworks, pool
from normops.dtypes import DTYPES
from normops.numba_backend import deferred, natives, planner, team
from normops.numba_backend.job import LINE
from normops.numba_backend.launcher import launcher
from normops.ops import PARAMETERS, Array, Kernel, Problem
from normops.preparation import densifying, leading_axes, row_operands


def plan(problem: Problem) -> Kernel:
    dispatch.fingerprint = natives.fingerprinter(hasattr(sys.modules.get("torch"), "nn"))
    scattered = len(leading_axes(list(row_operands(problem).values()))) > 2
    return densifying(problem, _plan, lambda name, layout: scattered or name in PARAMETERS)


def _plan(problem: Problem) -> Kernel:
    schedule, on_torch = planner.schedule(problem), problem.framework.name == "torch"
    launch, most = launcher(schedule, on_torch), schedule.most_threads
    choose_threads = team.beside_torch if on_torch else team.own
    allocate, *others = _allocators(problem)
    scratch_for = _Scratch(schedule.scratch_bytes)

    def single(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        threads, parallel = choose_threads(most) if most > 1 else (1, 0)
        if out is None:
            out = allocate()
        if launch(threads, parallel, eps, x, b, c, d, out):
            deferred.complete(problem, (x, b, c, d), eps, (out,))
        return out

    def general(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        threads, parallel = choose_threads(most) if most > 1 else (1, 0)
        first = allocate() if out is None else out
        second, third = others[0]() if others else None, others[1]() if len(others) > 1 else None
        scratch = scratch_for[threads]()
        results = (first, second, third)[: 1 + len(others)]
        if launch(threads, parallel, eps, x, b, c, d, first, second, third, scratch):
            deferred.complete(problem, (x, b, c, d), eps, results)
        return results if others else first

    return general if others or schedule.scratch_bytes else single


def _allocators(problem: Problem) -> list[Callable[[], Array]]:
    found = problem.allocators()
    if problem.framework.name != "torch" or problem.ordinary:
        return found
    for index, (shape, dtype) in enumerate(problem.results()):
        if math.prod(shape) * DTYPES[dtype].itemsize < pool.SMALLEST_TENSOR:
            found[index] = natives.tensor_allocator(shape, dtype) or found[index]
    return found


class _Scratch(dict[int, Callable[[], Array]]):
    """For each thread count, a function that returns working memory, or None."""

    def __init__(self, bytes_each: int) -> None:
        self.bytes_each = bytes_each

    def __missing__(self, threads: int) -> Callable[[], Array]:
        words = (threads * self.bytes_each + LINE) // 8
        allocate = frameworks.get("numpy").allocator((words,), "float64", "cpu")
        self[threads] = allocate if self.bytes_each else type(None)
        return self[threads]
