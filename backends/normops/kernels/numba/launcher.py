"""Makes a kernel of a schedule and the compiled code for it."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from normops import pool
from normops.arrays import DTYPES, Array, dtype_named, frameworks
from normops.interface import Kernel, Problem
from normops.kernels.numba import deferred
from normops.kernels.numba.job import JOB, VECTOR_BYTES
from normops.kernels.numba.planner import Schedule
from normops.operations import PARAMETERS
from normops.runtime import builtins, loader, team
from normops.runtime.records import LINE


def launcher(
    problem: Problem, schedule: Schedule, compiled: dict[str, int], threads: int | None = None
) -> Kernel:
    """`compiled` has the addresses of the variant's functions. `threads` fixes their number."""
    op, job = problem.op, np.zeros((), JOB)
    for name, value in schedule.fields.items():
        job[name] = value
    for name, fields in schedule.arrays.items():
        for field, value in fields.items():
            job[name][field] = value
    for name, itemsize in schedule.gathered.items():
        gather = loader.load(f"{__package__}.source.gather", itemsize, _gathers_rightly)
        job[name]["gather"] = gather["gather"]
    neutral = _neutral(problem.parameter_dtype)
    for name, values in zip(PARAMETERS, neutral, strict=True):
        job[name]["address"] = values.ctypes.data
    for name in ("work", "work_strips", "finish"):
        job[name] = compiled.get(name, 0)
    job["team"] = team.ADDRESS
    if problem.framework.name == "torch":
        job["member"], job["thread_number"] = builtins.functions()["member"], team.openmp()[1]
    return builtins.launcher(
        job,
        list(problem.layouts),
        dict(zip(op.outputs, _allocators(problem), strict=True)),
        _preparer(problem, schedule, threads),
        functools.partial(deferred.complete, problem),
        neutral,
    )


def _neutral(dtype: str) -> Array:
    """For an absent gamma and an absent beta, one vector of this is read again and again."""
    return np.repeat(np.array([[1], [0]], DTYPES[dtype]), VECTOR_BYTES, 1)


def _allocators(problem: Problem) -> list[Callable[[], Array]]:
    """Results that are too small for the pool are made by compiled code."""
    found, on_torch = problem.allocators(), problem.framework.name == "torch"
    quicker = builtins.tensor_allocator if on_torch else builtins.array_allocator
    smallest_pooled = pool.SMALLEST_TENSOR if on_torch else pool.SMALLEST
    for index, (shape, dtype) in enumerate(problem.results().values()):
        kind = dtype_named(dtype)
        if math.prod(shape) * kind.itemsize < smallest_pooled and not problem.ordinary:
            found[index] = quicker(shape, kind) or found[index]
    return found


def _preparer(
    problem: Problem, schedule: Schedule, fixed: int | None
) -> Callable[[], tuple[Any, ...]] | None:
    """What each call asks for its threads and its scratch, unless it needs neither."""
    most, bytes_each = fixed or schedule.most_threads, schedule.scratch_bytes
    on_torch = problem.framework.name == "torch"
    choose = team.chooser_beside_torch(most) if on_torch else functools.partial(team.own, most)
    if not bytes_each:
        return choose if most > 1 else None

    @functools.cache
    def allocator(threads: int) -> Callable[[], Array]:
        shape = ((threads * bytes_each + LINE) // 8,)
        small = 8 * shape[0] < pool.SMALLEST and builtins.array_allocator(shape, DTYPES["float64"])
        return small or frameworks.get("numpy").allocator(shape, "float64", "cpu")

    def prepare() -> tuple[int, int, Array]:
        threads, parallel = choose() if most > 1 else (1, 0)
        return threads, parallel, allocator(threads)()

    return prepare


def _gathers_rightly(itemsize: int, compiled: dict[str, int]) -> bool:
    gather = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(compiled["gather"])
    source = np.arange(19 * 37, dtype=f"u{itemsize}").reshape(19, 37).T
    target = np.zeros(source.shape, source.dtype)
    gather(target.ctypes.data, source.ctypes.data, *source.shape, *source.strides)
    return np.array_equal(target, source)
