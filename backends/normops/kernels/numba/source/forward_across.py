"""The forward kernel for rows that lie side by side, as in a channels-first tensor.

A vector holds the same element of each row of a tile, so every statistic is a vector too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normops.kernels.numba.job import Variant
from normops.kernels.numba.simd.rows import load, prefetch, store, ties_to_even
from normops.kernels.numba.simd.storage import row_makers
from normops.kernels.numba.simd.vectors import fma
from normops.kernels.numba.source.loops import for_tiles_across
from normops.kernels.numba.source.operands import (
    NO_OFFSET,
    Job,
    columns,
    job_at,
    parameter,
    parameter_value,
    row_of,
)
from normops.kernels.numba.source.statistics import (
    defer,
    measure_across,
    new_statistics,
    standardise,
    standardisers,
)
from normops.runtime.compiled.primitives import inline


def exports(variant: Variant) -> list[Callable[..., None]]:
    (data_at, stream_at, parameters_at), has_offset = row_makers(variant), variant.offset

    def work(address: int, first: int, last: int, slot: int) -> None:
        job, x = job_at(address), data_at(0)
        stats = new_statistics(x)
        gamma = parameter(parameters_at(0), job.gamma, job.offset if has_offset else NO_OFFSET)
        beta = parameter(parameters_at(0), job.beta, NO_OFFSET)
        for_tiles_across(_tile, job, first, last, (x, stream_at(0), stats, gamma, beta, slot))

    return [work]


@inline
def _tile(job: Job, index: int, first: int, count: int, fresh: int, state: Any) -> None:
    data, stream, stats, gamma, beta, slot = state
    if job.fused:
        x, residual = columns(job, job.x, data, first), columns(job, job.residual, stream, first)
        total = columns(job, job.sum, ties_to_even(stream), first)
        for i in range(job.width):
            prefetch(row_of(x, i), job.lookahead)
            prefetch(row_of(residual, i), job.lookahead)
            prefetch(row_of(total, i), job.lead)
            value = load(row_of(x, i), 0, count) + load(row_of(residual, i), 0, count)
            store(row_of(total, i), 0, count, value, False)
    normalised = job.sum if job.fused else job.x
    defer(job, stats.gain, measure_across(job, normalised, stream, first, count, slot, stats))
    source, y = columns(job, normalised, stream, first), columns(job, job.y, data, first)
    by = standardisers(stats, stream)
    for i in range(job.width):
        prefetch(row_of(y, i), job.lead)
        xhat = standardise(load(row_of(source, i), 0, count), by)
        value = fma(xhat, parameter_value(gamma, i), parameter_value(beta, i))
        store(row_of(y, i), 0, count, value, False)
