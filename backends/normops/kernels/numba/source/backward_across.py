"""The backward kernel for rows that lie side by side. `backward` has the formula."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normops.kernels.numba.job import RECENT_ROWS, Variant
from normops.kernels.numba.simd.rows import load, prefetch, store
from normops.kernels.numba.simd.storage import row_makers
from normops.kernels.numba.simd.vectors import Vector, choose, fma, lane_sums, muladd
from normops.kernels.numba.source import column_sums
from normops.kernels.numba.source.backward import (
    defer_underflowing,
    leave_out,
    projected,
    take_means,
)
from normops.kernels.numba.source.loops import for_tiles_across, sum_across
from normops.kernels.numba.source.operands import (
    NO_OFFSET,
    Job,
    columns,
    dense_rows,
    job_at,
    parameter,
    parameter_value,
    row_of,
)
from normops.kernels.numba.source.statistics import (
    measure_across,
    new_statistics,
    read_across,
    standardise,
    standardisers,
    write_across,
)
from normops.runtime.compiled.primitives import inline


def exports(variant: Variant) -> list[Callable[..., None]]:
    (data_at, stream_at, parameters_at), has_offset = row_makers(variant), variant.offset

    def work(address: int, first: int, last: int, slot: int) -> None:
        job, x = job_at(address), stream_at(0)
        stats = new_statistics(x)
        gamma = parameter(parameters_at(0), job.gamma, job.offset if has_offset else NO_OFFSET)
        recent = column_sums.start(job, x, slot)
        for_tiles_across(_tile, job, first, last, (data_at(0), x, stats, gamma, recent, slot))
        if job.compensated:
            column_sums.flush(job, recent)

    def finish(address: int) -> None:
        column_sums.finish(job_at(address), parameters_at(0))

    return [work, finish]


@inline
def _tile(job: Job, index: int, first: int, count: int, fresh: int, state: Any) -> None:
    data, stream, stats, gamma, recent, slot = state
    vanishing = measure_across(job, job.x, stream, first, count, slot, stats)
    leave_out(job, stats, vanishing)
    x, dy = columns(job, job.x, stream, first), columns(job, job.dy, data, first)
    by = standardisers(stats, stream)
    sums = recent, fresh, job.sums_width, job.centred != 0
    g_sum, product_sum = sum_across(
        _project, job, stream, (x, dy, count, by, gamma, sums, job.lookahead)
    )
    if job.compensated and (index + 1) % RECENT_ROWS == 0:
        column_sums.flush(job, recent)
    write_across(stats.g_mean, stream, g_sum)
    write_across(stats.slope, stream, product_sum)
    small = take_means(job, count, data, stats)
    if small:
        defer_underflowing(
            job, small, dense_rows(job, job.dy, data, first, count, slot), gamma, stats
        )

    dx, dresidual = columns(job, job.dx, stream, first), columns(job, job.dresidual, stream, first)
    g_mean, slope = read_across(stats.g_mean, stream), 0.0 - read_across(stats.slope, stream)
    rstd, fused = read_across(stats.gain, stream) * by[0], job.fused != 0
    for i in range(job.width):
        prefetch(row_of(dx, i), job.lead)
        xhat, upstream = (
            standardise(load(row_of(x, i), 0, count), by),
            load(row_of(dy, i), 0, count),
        )
        inner = projected(upstream, parameter_value(gamma, i), xhat, g_mean, slope)
        if fused:
            prefetch(row_of(dresidual, i), job.lookahead)
            value = fma(inner, rstd, load(row_of(dresidual, i), 0, count))
        else:
            value = inner * rstd
        store(row_of(dx, i), 0, count, value, False)


@inline
def _project(place: int, full: int, g_sum: Vector, product_sum: Vector, state: Any) -> Any:
    """Add element `i` of each row to its sums of g and g * xhat, and to dgamma and dbeta."""
    x, dy_columns, count, by, gamma, (recent, fresh, dbeta_start, centred), lookahead = state
    i = place // full
    prefetch(row_of(dy_columns, i), lookahead)
    xhat = standardise(load(row_of(x, i), 0, count), by)
    dy = load(row_of(dy_columns, i), 0, count)
    to_dgamma, to_dbeta = lane_sums(choose(fresh, dy * xhat, 0.0), choose(fresh, dy, 0.0))
    recent[i] = recent[i] + to_dgamma
    if centred:
        recent[dbeta_start + i] = recent[dbeta_start + i] + to_dbeta
    g = dy * parameter_value(gamma, i)
    return g_sum + g, muladd(g, xhat, product_sum)
