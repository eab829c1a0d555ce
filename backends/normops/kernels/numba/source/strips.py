"""A few rows that are too wide for the cache are done in two stages.

The first finds each row's statistics. The second writes the results a strip of columns at a
time, so that gamma and the sums over rows stay in the cache, and threads can share a row.
"""

from __future__ import annotations

from normops.kernels.numba.job import ARRAY, ARRAYS, JOB
from normops.kernels.numba.simd.rows import Row, at
from normops.kernels.numba.source.operands import Job, job_at, scratch_of
from normops.kernels.numba.source.statistics import Statistics
from normops.runtime.compiled.memory import copy_bytes, record_maker
from normops.runtime.compiled.primitives import inline
from normops.runtime.records import LINE

_JOB_BYTES, _ARRAY_BYTES, _ARRAY_COUNT = JOB.itemsize, ARRAY.itemsize, len(ARRAYS)
_FIRST_ARRAY = JOB.fields[ARRAYS[0]][1]  # type: ignore[index]
_array_at = record_maker(ARRAY)


@inline
def _saved(job: Job, stats: Statistics, row: int) -> Row:
    return at(stats.scale, job.saved + row * LINE)


@inline
def save(job: Job, first: int, count: int, stats: Statistics) -> None:
    """Keep a tile's statistics for the second stage."""
    for r in range(count):
        for index in range(len(stats)):
            _saved(job, stats, first + r)[index] = stats[index][r]


@inline
def restore(job: Job, first: int, count: int, stats: Statistics) -> None:
    for r in range(count):
        for index in range(len(stats)):
            stats[index][r] = _saved(job, stats, first + r)[index]


@inline
def strip_of(address: int, space: int, index: int, slot: int) -> Job:
    """A job for one thread, made in `space`, on the columns of one strip."""
    copy_bytes(space, address, _JOB_BYTES)
    job = job_at(space)
    start = index * job.strip
    job.width, job.threads = min(job.strip, job.width - start), 1
    job.scratch = scratch_of(job, slot)
    for number in range(_ARRAY_COUNT):
        array = _array_at(space + _FIRST_ARRAY + number * _ARRAY_BYTES)
        array.address += start * array.step
    return job
