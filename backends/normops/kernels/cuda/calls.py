"""The Python side of a call: allocate the results, pack the job, launch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from normops.arrays import Array
from normops.errors import NoMemoryBehindError
from normops.interface import Kernel, Operands, Problem
from normops.kernels.cuda import planner
from normops.kernels.cuda.job import CALL, INPUTS, VECTOR_BYTES
from normops.kernels.cuda.planner import Limits, Schedule
from normops.kernels.preparation import densifying, is_scattered
from normops.operations import PARAMETERS

Runner: TypeAlias = Callable[[Sequence[int], float], None]
"""Launches a schedule, given the addresses of four inputs and three outputs, and eps."""


class Gpu(Protocol):
    """Where kernels run."""

    hardware: Limits

    def runner(self, schedule: Schedule, problem: Problem) -> Runner: ...


def plan(problem: Problem, gpu: Gpu) -> Kernel:
    scattered = is_scattered(problem)
    return densifying(
        problem,
        lambda prepared: _plan(prepared, gpu),
        lambda name, layout: scattered and name not in PARAMETERS,
    )


def _plan(problem: Problem, gpu: Gpu) -> Kernel:
    address, (allocate, *others) = problem.framework.address, problem.allocators()
    absent, unused = 4 - len(problem.layouts), [0] * (2 - len(others))
    names = INPUTS[problem.op.direction]
    itemsizes = [problem.layouts.get(name, problem.x).itemsize for name in names]

    @functools.cache
    def runner(aligned: bool) -> Runner:
        return gpu.runner(planner.schedule(problem, gpu.hardware, aligned), problem)

    def kernel(operands: Operands, eps: float, out: Array) -> Any:
        results = [allocate() if out is None else out, *[other() for other in others]]
        given = *map(operands.get, names), *results
        addresses = [0 if array is None else address(array) for array in given]
        if addresses.count(0) != absent:
            raise NoMemoryBehindError
        aligned = not functools.reduce(operator.or_, addresses) % VECTOR_BYTES
        # A GPU cannot read such an element, and would fail every later call of the process.
        if not aligned and any(map(operator.mod, addresses, [*itemsizes, problem.x.itemsize])):
            raise ValueError("every array must start at a multiple of its element size")
        runner(aligned)(addresses + unused, eps)
        return tuple(results) if others else results[0]

    return kernel


def packer(schedule: Schedule) -> Callable[[Sequence[int], int, float], list[bytes]]:
    """A function from the arrays' addresses, the scratch's and eps to each launch's argument."""
    plans = [launch.job.pack() for launch in schedule.launches]

    def pack(addresses: Sequence[int], scratch: int, eps: float) -> list[bytes]:
        call = CALL.pack(*addresses, scratch, eps)
        return [call + plan for plan in plans]

    return pack
