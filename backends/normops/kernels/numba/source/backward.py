"""The backward kernel, for every operation and dtype.

With g = dy * (offset + gamma):  dx = (g - mean(g) - xhat * mean(g * xhat)) * rstd + dresidual.
A tile of x and dy comes from memory once, and its three passes find it in the cache.
A few very wide rows go by the two stages of `strips` instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from normops.kernels.numba.job import RECENT_ROWS, Variant
from normops.kernels.numba.simd.rows import (
    Row,
    is_double,
    lanes,
    load,
    per_row,
    prefetch,
    scratch_at,
    store,
)
from normops.kernels.numba.simd.storage import row_makers
from normops.kernels.numba.simd.vectors import Vector, at_most, choose, fma, keep, magnitude, muladd
from normops.kernels.numba.source import column_sums, strips
from normops.kernels.numba.source.loops import for_tiles, peak, sum_row, sweep
from normops.kernels.numba.source.operands import (
    NO_OFFSET,
    Job,
    Parameter,
    Rows,
    ahead,
    dense_rows,
    job_at,
    job_space,
    load_parameter,
    parameter,
    result_rows,
    row_of,
    skip,
)
from normops.kernels.numba.source.statistics import (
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
from normops.runtime.compiled.memory import lowest_bit
from normops.runtime.compiled.primitives import inline, routine


class Shared(NamedTuple):
    """What all the tiles of one thread use. `data` and `stream` tell only how rows are stored."""

    data: Row
    stream: Row
    stats: Statistics
    gamma: Parameter
    recent: Row
    """The sums of dgamma and dbeta over the latest rows."""
    first_row: int
    slot: int


def exports(variant: Variant) -> list[Callable[..., None]]:
    (data_at, stream_at, parameters_at), has_offset = row_makers(variant), variant.offset
    process, summing = (_first_stage, False) if variant.in_strips else (_tile, True)

    @inline
    def run(
        process: Callable[..., None], job: Job, first: int, last: int, slot: int, summing: bool
    ) -> None:
        x = stream_at(0)
        stats = Statistics(per_row(x), per_row(x), per_row(x), per_row(x), per_row(x), per_row(x))
        gamma = parameter(parameters_at(0), job.gamma, job.offset if has_offset else NO_OFFSET)
        recent = column_sums.start(job, x, slot) if summing else scratch_at(x, 0)
        shared = Shared(data_at(0), x, stats, gamma, recent, first, slot)
        for_tiles(_panel, process, job, first, last, shared)
        if summing and job.compensated:
            column_sums.flush(job, recent)

    def work(address: int, first: int, last: int, slot: int) -> None:
        run(process, job_at(address), first, last, slot, summing)

    def finish(address: int) -> None:
        column_sums.finish(job_at(address), parameters_at(0))

    def work_strips(address: int, first: int, last: int, slot: int) -> None:
        for index in range(first, last):
            job = strips.strip_of(address, job_space(), index, slot)
            run(_second_stage, job, 0, job.items, 0, True)
            column_sums.finish(job, parameters_at(0))
            if job.deferred:
                job_at(address).deferred = 1

    return [work, work_strips if variant.in_strips else finish]


@inline
def _panel(job: Job, first: int, count: int, shared: Shared) -> tuple[Rows, Rows, Rows]:
    x = dense_rows(job, job.x, shared.stream, first, count, shared.slot)
    dy = dense_rows(job, job.dy, shared.data, first, count, shared.slot)
    return x, dy, dense_rows(job, job.dresidual, shared.stream, first, count, shared.slot)


@inline
def _tile(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    x, dy = skip(panel[0], done), skip(panel[1], done)
    _measure_both(job, first, count, x, dy, shared, True)
    _write(job, first, count, x, dy, skip(panel[2], done), shared)


@inline
def _first_stage(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    _measure_both(job, first, count, skip(panel[0], done), skip(panel[1], done), shared, False)
    strips.save(job, first, count, shared.stats)


@inline
def _second_stage(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    x, dy = skip(panel[0], done), skip(panel[1], done)
    strips.restore(job, first, count, shared.stats)
    for r in range(count):
        _project_row(job, first, r, x, dy, shared, True)
    _write(job, first, count, x, dy, skip(panel[2], done), shared)


@inline
def _measure_both(
    job: Job, first: int, count: int, x: Rows, dy: Rows, shared: Shared, summing: bool
) -> None:
    """The statistics of x, with the means of g and g * xhat in place of its sums."""
    stats = shared.stats
    measure(job, x, count, stats)
    for r in range(count):
        stats.sums[r], stats.squares[r] = _project_row(job, first, r, x, dy, shared, summing)
    small = take_means(job, count, shared.data, stats)
    if small:
        defer_underflowing(job, small, dy, shared.gamma, stats)


@inline
def _project_row(
    job: Job, first: int, r: int, x: Rows, dy: Rows, shared: Shared, summing: bool
) -> Any:
    """Sum g and g * xhat along the row. If `summing`, also add the row to dgamma and dbeta."""
    sums, by = (
        (summing, shared.recent, job.sums_width, job.centred != 0),
        standardiser(shared.stats, r),
    )
    row = row_of(x, r), by, row_of(dy, r), shared.gamma, sums, job.lookahead
    totals = sum_row(_project, x.start, job.width, job.depth, row)
    if summing and job.compensated and (first + r + 1 - shared.first_row) % RECENT_ROWS == 0:
        column_sums.flush(job, shared.recent)
    return totals


@inline
def _write(
    job: Job, first: int, count: int, x: Rows, dy: Rows, dresidual: Rows, shared: Shared
) -> None:
    dx = result_rows(job.dx, shared.stream, first)
    context = x, dy, dresidual, job.fused != 0, job.lookahead, shared.stats, shared.gamma
    sweep(_differentiate, _inputs, job, dx, count, job.width, context)


@inline
def _inputs(r: int, context: Any) -> Any:
    x, dy, dresidual, fused, lookahead, stats, gamma = context
    factors = stats.sums[r], -stats.squares[r], stats.gain[r] * stats.scale[r]
    rows = row_of(x, r), row_of(dy, r), row_of(dresidual, r), fused, lookahead
    return rows, standardiser(stats, r), gamma, factors


@inline
def _project(i: int, count: int, g_sum: Vector, product_sum: Vector, state: Any) -> Any:
    x, by, dy_row, gamma, (summing, recent, dbeta_start, centred), lookahead = state
    prefetch(ahead(x, lookahead), i)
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
    prefetch(ahead(dy, lookahead), i)
    g = load(dy, i, count) * load_parameter(gamma, i, count)
    inner = projected(g, standardise(load(x, i, count), by), g_mean, slope)
    if fused:
        prefetch(ahead(dresidual, lookahead), i)
        value = fma(inner, rstd, load(dresidual, i, count))
    else:
        value = inner * rstd
    store(dx, i, count, value, streaming)


@inline
def projected(g: Vector, xhat: Vector, g_mean: Any, slope: Any) -> Vector:
    """dx but for the factor rstd. `slope` is minus the mean of g * xhat."""
    return muladd(xhat, slope, g - g_mean)


@inline
def take_means(job: Job, count: int, like: Row, stats: Statistics) -> int:
    """Turn the two sums into means, and defer the rows whose terms left the range.

    Returns the rows whose means are next to nothing.
    """
    g_mean, slope = average(job, stats.sums), average(job, stats.squares)
    write(stats.sums, choose(-job.centred, g_mean, 0.0))
    write(stats.squares, slope)
    size, low = magnitude(g_mean) + magnitude(slope), tiny(like)
    rstd = read(stats.gain) * read(stats.scale)
    high = 2.0**950 if is_double(like) else 2.0**85
    every = (1 << count) - 1
    defer(job, stats, every & ~((size <= high) & (low <= rstd) & (rstd <= 1 / low)))
    return every & (size <= low)  # type: ignore[no-any-return]


@routine
def defer_underflowing(job: Job, rows: int, dy: Rows, gamma: Parameter, stats: Statistics) -> None:
    """Of rows whose means are next to nothing, defer those where g is tiny but not exactly zero."""
    found = 0
    while rows:
        r = lowest_bit(rows)
        rows ^= 1 << r
        state = row_of(dy, r), gamma
        if peak(_smaller_factor, dy.start, job.width, state) != 0:
            found |= (peak(_g_size, dy.start, job.width, state) < tiny(dy.start)) << r
    defer(job, stats, found)


@inline
def _smaller_factor(i: int, count: int, state: Any) -> Vector:
    dy, gamma = state
    return at_most(magnitude(load(dy, i, count)), magnitude(load_parameter(gamma, i, count)))


@inline
def _g_size(i: int, count: int, state: Any) -> Vector:
    dy, gamma = state
    return magnitude(load(dy, i, count) * load_parameter(gamma, i, count))
