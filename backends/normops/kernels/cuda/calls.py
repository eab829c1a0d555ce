"""The Python side of a call: allocate the results, pack the job, launch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from math import gcd
from operator import call
from typing import Any, Protocol, TypeAlias

from normops.arrays import Array
from normops.errors import NoMemoryBehindError
from normops.interface import Kernel, Operands, Problem
from normops.kernels import composed
from normops.kernels.cuda import job, planner
from normops.kernels.cuda.job import VECTOR_BYTES
from normops.kernels.cuda.planner import Limits, Schedule
from normops.kernels.preparation import all_layouts, densifying, is_scattered
from normops.operations import PARAMETERS

Runner: TypeAlias = Callable[[Sequence[int], float], None]
"""Launches a schedule, given the addresses of the present inputs and of the results, and eps."""


class Gpu(Protocol):
    """Where kernels run."""

    hardware: Limits

    def runner(self, schedule: Schedule, problem: Problem) -> Runner: ...


def plan(problem: Problem, gpu: Gpu) -> Kernel:
    if problem.op.has_step and problem.op.direction == "backward":
        return composed.plan(problem, functools.partial(plan, gpu=gpu))
    scattered = is_scattered(problem)
    return densifying(
        problem,
        lambda prepared: _plan(prepared, gpu),
        lambda name, layout: scattered and name not in PARAMETERS,
    )


def _plan(problem: Problem, gpu: Gpu) -> Kernel:
    address, (allocate, *others) = problem.framework.address, problem.allocators()
    names = [name for name in job.inputs(problem.op) if name in problem.layouts]
    pick = operator.itemgetter(*names) if names[1:] else lambda operands: (operands["x"],)
    itemsizes = [all_layouts(problem)[name].itemsize for name in (*names, *problem.op.outputs)]

    @functools.cache
    def runner(aligned: bool) -> Runner:
        return gpu.runner(planner.schedule(problem, gpu.hardware, aligned), problem)

    def kernel(operands: Operands, eps: float, out: Array) -> Any:
        first = allocate() if out is None else out
        results = (first, *map(call, others)) if others else (first,)
        addresses = [*map(address, pick(operands) + results)]
        if 0 in addresses:
            raise NoMemoryBehindError
        aligned = gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
        # A GPU cannot read such an element, and would fail every later call of the process.
        if not aligned and any(map(operator.mod, addresses, itemsizes)):
            raise ValueError("every array must start at a multiple of its element size")
        runner(aligned)(addresses, eps)
        return results if others else first

    return kernel
