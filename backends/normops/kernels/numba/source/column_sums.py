"""dgamma and dbeta: sums over any number of rows, with the same bits on every run.

Each share of the rows has two stretches of scratch: plain sums over its most recent rows, and
the total of those sums. Each stretch holds dgamma and then dbeta.
"""

from __future__ import annotations

import math

from normops.kernels.numba.simd.rows import Row, at, lanes, load, scratch_at, store, zeros
from normops.kernels.numba.simd.vectors import magnitude
from normops.kernels.numba.source.loops import add_compensated
from normops.kernels.numba.source.operands import Job, scratch_of
from normops.kernels.numba.source.statistics import tiny
from normops.runtime.compiled.primitives import inline, routine


@inline
def _scratch(job: Job, like: Row, share: int) -> Row:
    return scratch_at(like, scratch_of(job, share) + job.sums)


@inline
def _stretch(job: Job) -> int:
    return job.sums_width << job.centred  # type: ignore[no-any-return]


@inline
def start(job: Job, like: Row, share: int) -> Row:
    """The share's sums, set to zero."""
    sums, full = _scratch(job, like, share), lanes(like)
    for i in range(0, _stretch(job) * (2 if job.compensated else 1), full):
        store(sums, i, full, zeros(sums), False)
    return sums


@routine
def flush(job: Job, sums: Row) -> None:
    """Move the recent sums into the total. What that rounds away starts the next recent sums."""
    stretch, full = _stretch(job), lanes(sums)
    for i in range(0, stretch, full):
        recent, before = load(sums, i, full), load(sums, stretch + i, full)
        total = before + recent
        store(sums, i, full, recent - (total - before), False)
        store(sums, stretch + i, full, total, False)


@inline
def finish(job: Job, like: Row) -> None:
    """Add up the shares in order. A sum that left the range is deferred."""
    full, sound = lanes(like), -1
    for which in range(1 + job.centred):
        result = at(like, job.dbeta.address if which else job.dgamma.address)
        offset = which * job.sums_width + (_stretch(job) if job.compensated else 0)
        for i in range(0, job.width, full):
            total, excess = load(_scratch(job, like, 0), offset + i, full), zeros(like)
            for share in range(1, job.threads):
                term = load(_scratch(job, like, share), offset + i, full)
                total, excess = add_compensated(total, excess, term)
            size = magnitude(total)
            sound &= ((tiny(like) <= size) & ~(size == math.inf)) | (size == 0.0)
            store(result, i, min(full, job.width - i), total, False)
    if sound != (1 << full) - 1:
        job.deferred = 1
