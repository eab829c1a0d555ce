"""The backward kernel, for every operation and dtype.

With g = dy * gamma:  dx = (g - mean(g) - xhat * mean(g * xhat)) * rstd + dresidual.
A tile of x and dy comes from memory once, and its three passes find it in the cache.
A few very wide rows go by the two stages of `strips` instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normops.numba_backend.job import RECENT_ROWS, Variant
from normops.numba_backend.kernels import column_sums, strips
from normops.numba_backend.kernels.loops import (
    Parameter,
    Rows,
    for_tiles,
    load_parameter,
    parameter,
    peak,
    result_rows,
    row_of,
    sum_row,
    sweep,
)
from normops.numba_backend.kernels.machine import Job, job_at, job_space, lowest_bit
from normops.numba_backend.kernels.primitives import inline, routine
from normops.numba_backend.kernels.rows import (
    Row,
    is_double,
    lanes,
    load,
    per_row,
    prefetch,
    scratch_at,
    store,
)
from normops.numba_backend.kernels.statistics import (
    Statistics,
    average,
    defer,
    measure,
    read,
    standardise,
    standardiser,
    tiny,
    write,
)
from normops.numba_backend.kernels.storage import row_makers
from normops.numba_backend.kernels.vectors import (
    Vector,
    at_most,
    choose,
    fma,
    keep,
    magnitude,
    muladd,
)


def exports(variant: Variant) -> list[Callable[..., None]]:
    data_at, parameters_at = row_makers(variant)
    process, summing = (_first_stage, False) if variant.in_strips else (_tile, True)

    @inline
    def run(
        process: Callable[..., None], job: Job, first: int, last: int, slot: int, summing: bool
    ) -> None:
        x = data_at(0)
        stats = Statistics(per_row(x), per_row(x), per_row(x), per_row(x), per_row(x), per_row(x))
        recent = column_sums.start(job, x, slot) if summing else scratch_at(x, 0)
        state = stats, parameter(parameters_at(0), job.c), recent, first
        for_tiles(process, job, first, last, slot, x, state)
        if summing and job.compensated:
            column_sums.flush(job, recent)

    def work(address: int, first: int, last: int, slot: int) -> None:
        run(process, job_at(address), first, last, slot, summing)

    def finish(address: int) -> None:
        column_sums.finish(job_at(address), parameters_at(0))

    def work_strips(address: int, first: int, last: int, slot: int) -> None:
        for index in range(first, last):
            job = strips.strip_of(address, job_space(), index, slot)
            run(_second_stage, job, 0, job.rows, 0, True)
            column_sums.finish(job, parameters_at(0))
            if job.deferred:
                job_at(address).deferred = 1

    return [work, work_strips if variant.in_strips else finish]


@inline
def _tile(job: Job, first: int, count: int, x: Rows, dy: Rows, dresidual: Rows, state: Any) -> None:
    _measure_both(job, first, count, x, dy, state, True)
    _write(job, first, count, x, dy, dresidual, state)


@inline
def _first_stage(job: Job, first: int, count: int, x: Rows, dy: Rows, _: Rows, state: Any) -> None:
    _measure_both(job, first, count, x, dy, state, False)
    strips.save(job, first, count, state[0])


@inline
def _second_stage(job: Job, first: int, count: int, x: Rows, dy: Rows, d: Rows, state: Any) -> None:
    strips.restore(job, first, count, state[0])
    for r in range(count):
        _project_row(job, first, r, x, dy, state, True)
    _write(job, first, count, x, dy, d, state)


@inline
def _measure_both(
    job: Job, first: int, count: int, x: Rows, dy: Rows, state: Any, summing: bool
) -> None:
    """The statistics of x, with the means of g and g * xhat in place of its sums."""
    stats, gamma, _, _ = state
    measure(job, x, count, stats)
    for r in range(count):
        stats.sums[r], stats.squares[r] = _project_row(job, first, r, x, dy, state, summing)
    _average(job, count, dy, gamma, stats)


@inline
def _project_row(job: Job, first: int, r: int, x: Rows, dy: Rows, state: Any, summing: bool) -> Any:
    """Sum g and g * xhat along the row. If `summing`, also add the row to dgamma and dbeta."""
    stats, gamma, recent, origin = state
    sums = summing, recent, job.sums_width, job.centred != 0
    row = row_of(x, r), standardiser(stats, r), row_of(dy, r), gamma, sums, job.lookahead
    totals = sum_row(_project, x.start, job.width, job.depth, row)
    if summing and job.compensated and (first + r + 1 - origin) % RECENT_ROWS == 0:
        column_sums.flush(job, recent)
    return totals


@inline
def _write(
    job: Job, first: int, count: int, x: Rows, dy: Rows, dresidual: Rows, state: Any
) -> None:
    stats, gamma, _, _ = state
    dx, width, fused = result_rows(job, job.first, x.start, first), job.width, job.fused != 0
    context = x, dy, dresidual, fused, job.lookahead, stats, gamma
    sweep(_differentiate, _inputs, job, dx, count, width, context)


@inline
def _inputs(r: int, context: Any) -> Any:
    x, dy, dresidual, fused, lookahead, stats, gamma = context
    factors = stats.sums[r], -stats.squares[r], stats.gain[r] * stats.scale[r]
    rows = row_of(x, r), row_of(dy, r), row_of(dresidual, r), fused, lookahead
    return rows, standardiser(stats, r), gamma, factors


@inline
def _project(i: int, count: int, g_sum: Vector, product_sum: Vector, state: Any) -> Any:
    x, by, dy_row, gamma, (summing, recent, dbeta_start, centred), lookahead = state
    prefetch(x + lookahead, i)
    xhat, dy = keep(standardise(load(x, i, count), by), count), load(dy_row, i, count)
    if summing:
        full = lanes(x)
        store(recent, i, full, muladd(dy, xhat, load(recent, i, full)), False)
        if centred:
            store(recent, dbeta_start + i, full, dy + load(recent, dbeta_start + i, full), False)
    g = dy * load_parameter(gamma, i, count)
    return g_sum + g, muladd(g, xhat, product_sum)


@inline
def _differentiate(dx: Row, i: int, count: int, streaming: bool, state: Any) -> None:
    (x, dy, dresidual, fused, lookahead), by, gamma, (g_mean, slope, rstd) = state
    prefetch(dy + lookahead, i)
    g = load(dy, i, count) * load_parameter(gamma, i, count)
    inner = muladd(standardise(load(x, i, count), by), slope, g - g_mean)
    if fused:
        prefetch(dresidual + lookahead, i)
        value = fma(inner, rstd, load(dresidual, i, count))
    else:
        value = inner * rstd
    store(dx, i, count, value, streaming)


@inline
def _average(job: Job, count: int, dy: Rows, gamma: Parameter, stats: Statistics) -> None:
    """Turn the two sums into means, and defer the rows whose terms left the range."""
    g_mean, slope = average(job, stats.sums), average(job, stats.squares)
    write(stats.sums, choose(-job.centred, g_mean, 0.0))
    write(stats.squares, slope)
    size, low = magnitude(g_mean) + magnitude(slope), tiny(dy.start)
    rstd = read(stats.gain) * read(stats.scale)
    high = 2.0**950 if is_double(dy.start) else 2.0**85
    every = (1 << count) - 1
    unsafe = every & ~((size <= high) & (low <= rstd) & (rstd <= 1 / low))
    small = every & (size <= low)
    if small:
        unsafe |= _underflowing(job, small, dy, gamma)
    defer(job, stats, unsafe)


@routine
def _underflowing(job: Job, rows: int, dy: Rows, gamma: Parameter) -> int:
    """Of rows whose means are next to nothing, those where g is tiny but not exactly zero."""
    found = 0
    while rows:
        r = lowest_bit(rows)
        rows ^= 1 << r
        state = row_of(dy, r), gamma
        if peak(_smaller_factor, dy.start, job.width, state) != 0:
            found |= (peak(_g_size, dy.start, job.width, state) < tiny(dy.start)) << r
    return found


@inline
def _smaller_factor(i: int, count: int, state: Any) -> Vector:
    dy, gamma = state
    return at_most(magnitude(load(dy, i, count)), magnitude(load_parameter(gamma, i, count)))


@inline
def _g_size(i: int, count: int, state: Any) -> Vector:
    dy, gamma = state
    return magnitude(load(dy, i, count) * load_parameter(gamma, i, count))
