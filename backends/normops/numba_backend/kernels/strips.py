"""A few rows that are too wide for the cache are done in two stages.

The first finds each row's statistics. The second writes the results a strip of columns at a
time, so that gamma and the sums over rows stay in the cache, and threads can share a row.
"""

from __future__ import annotations

from normops.numba_backend.job import JOB, LINE
from normops.numba_backend.kernels.machine import Job, copy_bytes, job_at
from normops.numba_backend.kernels.primitives import inline
from normops.numba_backend.kernels.rows import Row, at
from normops.numba_backend.kernels.statistics import Statistics

_JOB_BYTES = JOB.itemsize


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
    job.scratch.address += slot * job.scratch.stride
    for array in (job.x, job.b, job.c, job.d, job.first, job.second, job.third):
        array.address += start * array.step
    return job
