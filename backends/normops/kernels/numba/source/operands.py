"""The job's arrays as rows that a kernel can read and write."""

from __future__ import annotations

from typing import Any, NamedTuple

from normops.kernels.numba.job import JOB
from normops.kernels.numba.simd.rows import Row, at, itemsize, load
from normops.kernels.numba.simd.vectors import Vector
from normops.runtime.compiled.memory import call_address, record_maker, stack_maker
from normops.runtime.compiled.primitives import inline

Job = Any
job_at, job_space = record_maker(JOB), stack_maker(JOB.itemsize)
NO_OFFSET = -0.0
"""Adding this changes no number, so the compiler drops the addition."""


class Rows(NamedTuple):
    """Dense rows, `stride` bytes apart."""

    start: Row
    stride: int


@inline
def row_of(rows: Rows, index: int) -> Row:
    return rows.start + index * rows.stride


@inline
def skip(rows: Rows, count: int) -> Rows:
    return Rows(row_of(rows, count), rows.stride)


@inline
def ahead(row: Row, elements: int) -> Row:
    return row + elements * itemsize(row)


class Parameter(NamedTuple):
    """Gamma or beta. An absent one is a single vector, which the mask keeps the index on."""

    row: Row
    mask: int
    offset: float


@inline
def parameter(like: Row, array: Any, offset: float) -> Parameter:
    return Parameter(at(like, array.address), array.mask, offset)


@inline
def load_parameter(values: Parameter, i: int, count: int) -> Vector:
    return load(values.row, i & values.mask, count) + values.offset


@inline
def parameter_value(values: Parameter, i: int) -> float:
    return values.row[i & values.mask] + values.offset  # type: ignore[no-any-return]


@inline
def scratch_of(job: Job, slot: int) -> int:
    """The address of one thread's working memory."""
    return job.scratch + slot * job.scratch_stride  # type: ignore[no-any-return]


@inline
def start_of(job: Job, array: Any, row: int) -> int:
    """The address of a row."""
    outer, inner = (0, row) if row < job.run else divmod(row, job.run)
    return array.address + outer * array.outer + inner * array.stride  # type: ignore[no-any-return]


@inline
def dense_rows(job: Job, array: Any, like: Row, first: int, count: int, slot: int) -> Rows:
    """`count` rows of one run of an array, gathered into scratch if they are not dense."""
    start = start_of(job, array, first)
    if array.gather == 0:
        return Rows(at(like, start), array.stride)
    dense = scratch_of(job, slot) + array.staging
    call_address(array.gather, dense, start, count, job.width, array.stride, array.step)
    return Rows(at(like, dense), job.width * itemsize(like))


@inline
def result_rows(array: Any, like: Row, first: int) -> Rows:
    """The rows of a result, from `first` on."""
    return Rows(at(like, array.address + first * array.stride), array.stride)


@inline
def columns(job: Job, array: Any, like: Row, first: int) -> Rows:
    """For rows side by side, from `first` on: the `i`th of these holds element `i` of each."""
    return Rows(at(like, start_of(job, array, first)), array.step)
