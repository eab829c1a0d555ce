"""The backward kernel, for every operation and dtype.

With g = dy * (offset + gamma):  dx = (g - mean(g) - xhat * mean(g * xhat)) * rstd + dresidual.
One pass over a tile of x and dy takes four sums. A second finds the tile in the cache, writes dx,
and adds to dgamma and dbeta.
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
    prefetch,
    scratch_at,
    spread,
    store,
)
from normops.kernels.numba.simd.storage import row_makers
from normops.kernels.numba.simd.vectors import (
    Vector,
    at_most,
    choose,
    fma,
    joined,
    magnitude,
    muladd,
)
from normops.kernels.numba.source import column_sums, strips
from normops.kernels.numba.source.loops import for_tiles, peak, sum_row, sum_row_twice, sweep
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
    new_statistics,
    read,
    settle,
    standardise,
    standardiser,
    tiny,
    write,
)
from normops.runtime.compiled.memory import lowest_bit
from normops.runtime.compiled.primitives import inline, routine
from normops.runtime.records import LINE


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
        stats = new_statistics(x)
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
    _measure(job, count, skip(panel[0], done), skip(panel[1], done), shared)
    _write(job, first, count, panel, done, shared)


@inline
def _first_stage(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    _measure(job, count, skip(panel[0], done), skip(panel[1], done), shared)
    strips.save(job, first, count, shared.stats)


@inline
def _second_stage(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    strips.restore(job, first, count, shared.stats)
    _write(job, first, count, panel, done, shared)


@inline
def _measure(job: Job, count: int, x: Rows, dy: Rows, shared: Shared) -> None:
    """The statistics of x, and the means of g and g * xhat."""
    stats, gamma = shared.stats, shared.gamma
    for r in range(count):
        state = row_of(x, r), row_of(dy, r), gamma
        totals = sum_row_twice(_moments, x.start, job.width, job.depth, state)
        stats.sums[r], stats.g_mean[r], stats.squares[r], stats.slope[r] = totals
    adjusted, vanishing = settle(job, x, count, stats)
    if adjusted:
        _measure_adjusted(job, adjusted, x, dy, gamma, stats)
        leave_out(job, stats, vanishing)
    # The sum of g * xhat follows from those of g * u and g, since xhat = u * gain + bias.
    products = read(stats.slope) * read(stats.gain)
    write(stats.slope, muladd(read(stats.g_mean), read(stats.bias), products))
    small = take_means(job, count, shared.data, stats)
    if small:
        defer_underflowing(job, small, dy, gamma, stats)


@inline
def _moments(i: int, count: int, sums: Vector, products: Vector, state: Any) -> Any:
    """Add to the sums of x and g, and to those of x * x and g * x."""
    x = load(state[0], i, count)
    both = joined(x, load(state[1], i, count) * load_parameter(state[2], i, count))
    return sums + both, muladd(both, joined(x, x), products)


@routine
def _measure_adjusted(
    job: Job, rows: int, x: Rows, dy: Rows, gamma: Parameter, stats: Statistics
) -> None:
    """Sum g * u again, for the rows in which u is not x itself."""
    while rows:
        r = lowest_bit(rows)
        rows ^= 1 << r
        state = row_of(x, r), row_of(dy, r), gamma, stats.scale[r], -stats.shift[r]
        _, stats.slope[r] = sum_row(_adjusted_products, x.start, job.width, job.depth, state)


@inline
def _adjusted_products(i: int, count: int, unused: Vector, products: Vector, state: Any) -> Any:
    x, dy, gamma, scale, shift = state
    g = load(dy, i, count) * load_parameter(gamma, i, count)
    return unused, muladd(g, muladd(load(x, i, count), scale, shift), products)


@inline
def _write(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    """dx, and the sums over rows. Those are flushed after every RECENT_ROWS rows of a share."""
    dx, start = result_rows(job.dx, shared.stream, first), 0
    rows = skip(panel[0], done), skip(panel[1], done), skip(panel[2], done)
    while start < count:
        room = RECENT_ROWS - ((first + start - shared.first_row) & (RECENT_ROWS - 1))
        size, out = min(room, count - start), skip(dx, start)
        if job.fused:  # Each branch becomes a loop of its own, which is a tenth faster.
            _write_rows(job, out, size, rows, start, shared, True, job.centred != 0)
        elif job.centred:
            _write_rows(job, out, size, rows, start, shared, False, True)
        else:
            _write_rows(job, out, size, rows, start, shared, False, False)
        if size == room and job.compensated:
            column_sums.flush(job, shared.recent)
        start += size


@inline
def _write_rows(
    job: Job,
    dx: Rows,
    count: int,
    rows: Any,
    start: int,
    shared: Shared,
    fused: bool,
    centred: bool,
) -> None:
    how = fused, centred, job.lookahead, shared.recent, job.sums_width
    context = rows, start, shared.stats, shared.gamma, how
    sweep(_differentiate, _inputs, job, dx, count, job.width, context, LINE)


@inline
def _inputs(index: int, context: Any) -> Any:
    (x, dy, dresidual), start, stats, gamma, how = context
    r = start + index
    by = standardiser(stats, r, x.start)
    factors = spread(stats.g_mean, r, x.start), -spread(stats.slope, r, x.start), by[0] * by[2]
    rows = row_of(x, r), row_of(dy, r), row_of(dresidual, r)
    return rows, by, gamma, factors, how


@inline
def _differentiate(dx: Row, i: int, count: int, streaming: bool, state: Any) -> None:
    (x, dy_row, dresidual), by, gamma, (g_mean, slope, rstd), how = state
    fused, centred, lookahead, recent, dbeta_start = how
    prefetch(ahead(x, lookahead), i)
    prefetch(ahead(dy_row, lookahead), i)
    xhat, dy, full = standardise(load(x, i, count), by), load(dy_row, i, count), lanes(x)
    inner = projected(dy, load_parameter(gamma, i, count), xhat, g_mean, slope)
    if fused:
        prefetch(ahead(dresidual, lookahead), i)
        value = fma(inner, rstd, load(dresidual, i, count))
    else:
        value = inner * rstd
    store(dx, i, count, value, streaming)
    store(recent, i, full, muladd(dy, xhat, load(recent, i, full)), False)
    if centred:
        store(recent, dbeta_start + i, full, dy + load(recent, dbeta_start + i, full), False)


@inline
def projected(dy: Vector, gamma: Any, xhat: Vector, g_mean: Any, slope: Any) -> Vector:
    """dx but for the factor rstd. `slope` is minus the mean of g * xhat."""
    return muladd(xhat, slope, dy * gamma - g_mean)


@inline
def leave_out(job: Job, stats: Statistics, vanishing: int) -> None:
    """Rows whose xhat is too small get none, and so `take_means` defers them.

    They add nothing to dgamma here. `deferred.complete` sees whether that matters.
    """
    if vanishing:
        write(stats.gain, choose(vanishing, 0.0, read(stats.gain)))
        write(stats.bias, choose(vanishing, 0.0, read(stats.bias)))


@inline
def take_means(job: Job, count: int, like: Row, stats: Statistics) -> int:
    """Turn the sums of g and g * xhat into means, and defer the rows whose terms left the range.

    Returns the rows whose means are next to nothing. Only dx is deferred, not dgamma or dbeta.
    """
    g_mean, slope = average(job, stats.g_mean), average(job, stats.slope)
    write(stats.g_mean, choose(-job.centred, g_mean, 0.0))
    write(stats.slope, slope)
    size, low, gain = magnitude(g_mean) + magnitude(slope), tiny(like), read(stats.gain)
    rstd = gain * read(stats.scale)
    high = 2.0**950 if is_double(like) else 2.0**85
    every = (1 << count) - 1
    defer(job, stats.slope, every & ~((size <= high) & (low <= rstd) & (rstd <= 1 / low)))
    return every & ((size <= low) | (size <= low * gain))  # type: ignore[no-any-return]


@routine
def defer_underflowing(job: Job, rows: int, dy: Rows, gamma: Parameter, stats: Statistics) -> None:
    """Of rows whose means are almost zero, defer those where g or g * u is tiny but not zero."""
    found = 0
    while rows:
        r = lowest_bit(rows)
        rows ^= 1 << r
        state, least = (row_of(dy, r), gamma), tiny(dy.start) * max(1.0, stats.gain[r])
        if peak(_smaller_factor, dy.start, job.width, state) != 0:
            found |= (peak(_g_size, dy.start, job.width, state) < least) << r
    defer(job, stats.slope, found)


@inline
def _smaller_factor(i: int, count: int, state: Any) -> Vector:
    dy, gamma = state
    return at_most(magnitude(load(dy, i, count)), magnitude(load_parameter(gamma, i, count)))


@inline
def _g_size(i: int, count: int, state: Any) -> Vector:
    dy, gamma = state
    return magnitude(load(dy, i, count) * load_parameter(gamma, i, count))
