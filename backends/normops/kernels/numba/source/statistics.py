"""The mean and variance of each row of a tile, accurate on any input.

A row is measured as u = x * scale - shift, in one pass. That is accurate if the mean of u
is small beside its spread and its squares are in range. Nearly every row is so with scale
1 and shift 0; the others are measured again with better ones.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from normops.kernels.numba.simd.rows import (
    Row,
    address_of,
    is_double,
    lanes,
    load,
    per_row,
    prefetch,
    scratch_at,
    spread,
    store,
    zeros,
)
from normops.kernels.numba.simd.vectors import (
    Vector,
    at_most,
    choose,
    keep,
    magnitude,
    muladd,
    sqrt,
    unit_scale,
)
from normops.kernels.numba.source.loops import peak, sum_across, sum_row
from normops.kernels.numba.source.operands import Job, Rows, columns, dense_rows, row_of
from normops.runtime.compiled.memory import lowest_bit
from normops.runtime.compiled.primitives import inline, routine

_ATTEMPTS = 8


class Statistics(NamedTuple):
    """One value of each for every row of a tile. xhat = u * gain + bias."""

    scale: Row
    shift: Row
    sums: Row
    squares: Row
    gain: Row
    bias: Row
    g_mean: Row
    slope: Row
    """In a backward: the means of g and of g * xhat."""


@inline
def new_statistics(like: Row) -> Statistics:
    scale, shift, sums, squares = per_row(like), per_row(like), per_row(like), per_row(like)
    gain, bias, g_mean, slope = per_row(like), per_row(like), per_row(like), per_row(like)
    return Statistics(scale, shift, sums, squares, gain, bias, g_mean, slope)


@inline
def read(values: Row) -> Vector:
    """One of the statistics, for all rows of the tile."""
    return load(values, 0, lanes(values))


@inline
def write(values: Row, vector: Vector) -> None:
    store(values, 0, lanes(values), vector, False)


@inline
def standardiser(stats: Statistics, r: int, like: Row) -> tuple[Vector, Vector, Vector, Vector]:
    """What `standardise` needs for row `r`."""
    scale, shift = spread(stats.scale, r, like), spread(stats.shift, r, like)
    return scale, -shift, spread(stats.gain, r, like), spread(stats.bias, r, like)


@inline
def read_across(values: Row, like: Row) -> Vector:
    """`read`, as a vector of the same kind as those of rows that lie side by side."""
    return read(scratch_at(like, address_of(values)))


@inline
def write_across(values: Row, like: Row, vector: Vector) -> None:
    write(scratch_at(like, address_of(values)), vector)


@inline
def standardisers(stats: Statistics, like: Row) -> tuple[Vector, Vector, Vector, Vector]:
    """`standardiser` for all rows of the tile, one in each lane."""
    scale, shift = read_across(stats.scale, like), read_across(stats.shift, like)
    return scale, -shift, read_across(stats.gain, like), read_across(stats.bias, like)


@inline
def standardise(x: Vector, by: Any) -> Vector:
    return muladd(muladd(x, by[0], by[1]), by[2], by[3])


@inline
def tiny(like: Row) -> float:
    """Below this, sums of products have lost bits to underflow."""
    return 2.0**-960 if is_double(like) else 2.0**-100


@inline
def measure(job: Job, x: Rows, count: int, stats: Statistics) -> None:
    """Fill `stats` for `count` rows. A row beyond the range of the arithmetic is deferred."""
    for r in range(count):
        row = row_of(x, r)
        stats.sums[r], stats.squares[r] = sum_row(_moments, row, job.width, job.depth, row)
    _, vanishing = settle(job, x, count, stats)
    defer(job, stats.gain, vanishing)


@inline
def settle(job: Job, x: Rows, count: int, stats: Statistics) -> tuple[int, int]:
    """Fill `stats` from the plain sums of x and its square.

    Returns the rows that got a scale or a shift, and those whose xhat is too small to compute.
    """
    _reset(stats)
    pending, in_range = _unsettled(job, count, stats)
    return pending, _repair(job, x, pending, in_range, stats) if pending else 0


@inline
def measure_across(
    job: Job, array: Any, like: Row, first: int, count: int, slot: int, stats: Statistics
) -> int:
    """`measure` for rows that lie side by side. Returns the rows whose xhat is too small.

    Rows that are off centre get a shift in their lanes. A tile with a harder row is gathered.
    """
    x, pending, in_range = columns(job, array, like, first), 0, 0
    _reset(stats)
    for attempt in range(2):
        state = x, count, read_across(stats.shift, like), job.lookahead
        sums, squares = sum_across(_moments_across, job, like, state)
        write_across(stats.sums, like, sums)
        write_across(stats.squares, like, squares)
        pending, in_range = _unsettled(job, count, stats)
        if not pending & in_range or attempt == 1:
            break
        write(stats.shift, choose(pending & in_range, average(job, stats.sums), 0.0))
    if not pending:
        return 0
    return _repair(job, dense_rows(job, array, like, first, count, slot), pending, in_range, stats)


@inline
def _reset(stats: Statistics) -> None:
    write(stats.scale, zeros(stats.scale) + 1.0)
    write(stats.shift, zeros(stats.shift))


@inline
def _unsettled(job: Job, count: int, stats: Statistics) -> tuple[int, int]:
    """`_finish`. Returns which rows must be measured again, and which are in range."""
    centred, in_range = _finish(job, stats)
    return ((1 << count) - 1) & ~(centred & in_range), in_range


@inline
def _moments_across(place: int, full: int, sums: Vector, squares: Vector, state: Any) -> Any:
    (x, count, shift, lookahead), i = state, place // full
    prefetch(row_of(x, i), lookahead)
    u = load(row_of(x, i), 0, count) - shift
    return sums + u, muladd(u, u, squares)


@inline
def _moments(i: int, count: int, sums: Vector, squares: Vector, row: Row) -> Any:
    x = load(row, i, count)
    return sums + x, muladd(x, x, squares)


@inline
def _adjusted_moments(i: int, count: int, sums: Vector, squares: Vector, state: Any) -> Any:
    row, scale, shift = state
    u = keep(muladd(load(row, i, count), scale, -shift), count)
    return sums + u, muladd(u, u, squares)


@inline
def _distance(i: int, count: int, state: Any) -> Vector:
    row, centre = state
    return keep(magnitude(load(row, i, count) - centre), count)


@inline
def average(job: Job, totals: Row) -> Vector:
    """Each row's total over the width. Only float64 needs the slow division."""
    values, width = read(totals), float(job.width)
    return values / width if is_double(totals) else values * (1 / width)


@inline
def _finish(job: Job, stats: Statistics) -> tuple[int, int]:
    """Derive gain and bias. Returns which rows are well centred, and which are in range."""
    scale, mean_square = read(stats.scale), average(job, stats.squares)
    mean = choose(-job.centred, average(job, stats.sums), 0.0)
    variance = mean_square - mean * mean
    total = variance + job.eps * scale * scale
    # A flat row has u = 0, and xhat = 0 for any eps but zero.
    gain = at_most(
        1.0 / sqrt(total), 2.0**127 if job.eps and not is_double(stats.gain) else math.inf
    )
    write(stats.gain, gain)
    write(stats.bias, (0.0 - mean) * gain)
    span = 2.0**1020 if is_double(stats.gain) else 2.0**220
    in_range = (tiny(stats.gain) <= mean_square) & (total <= span * at_most(mean_square, 1.0))
    return mean * mean <= job.leeway * variance, in_range


@routine
def _repair(job: Job, x: Rows, pending: int, in_range: int, stats: Statistics) -> int:
    """Measure the `pending` rows again, until each is centred and in range.

    Returns those that eps dwarfs, whatever their scale.
    """
    scaled = vanishing = 0
    for attempt in range(_ATTEMPTS):
        rows = pending
        while rows:
            r = lowest_bit(rows)
            bit, row = 1 << r, row_of(x, r)
            rows ^= bit
            if attempt == 0 and _settle_flat(job, row, stats, r):
                again = False
            elif in_range & bit:
                previous = stats.shift[r]
                stats.shift[r] = previous + stats.sums[r] / job.width
                again = stats.shift[r] != previous  # If not, u is a few units in the last place.
            elif scaled & bit:
                again = False
                vanishing |= bit
            else:
                again = _rescale(job, row, stats, r)
                scaled |= bit
            if again:
                state = row, stats.scale[r], stats.shift[r]
                stats.sums[r], stats.squares[r] = sum_row(
                    _adjusted_moments, row, job.width, job.depth, state
                )
            else:
                pending ^= bit
        centred, in_range = _finish(job, stats)
        pending &= ~(centred & in_range)
        if not pending:
            break
    defer(job, stats.gain, pending)
    return vanishing


@inline
def _settle_flat(job: Job, row: Row, stats: Statistics, r: int) -> bool:
    """Whether the row is constant (for RMSNorm, zero). Then its statistics are known."""
    centre = row[0] if job.centred else 0.0
    if row[job.width - 1] != centre or peak(_distance, row, job.width, (row, centre)) != 0:
        return False
    stats.shift[r], stats.sums[r], stats.squares[r] = centre, 0.0, 0.0
    return True


@inline
def _rescale(job: Job, row: Row, stats: Statistics, r: int) -> bool:
    """Scale the row's largest value to about 1. False if that value is not finite."""
    top = peak(_distance, row, job.width, (row, 0.0))
    stats.shift[r] = 0.0
    if top < math.inf:
        stats.scale[r] = unit_scale(top)
        return True
    stats.sums[r], stats.squares[r] = 0.0, math.nan if job.centred else top
    return False


@inline
def defer(job: Job, factor: Row, rows: int) -> None:
    """Make a factor of these rows NaN, and ask the caller to compute them with a wider range."""
    if rows:
        job.deferred = 1
        write(factor, choose(rows, math.nan, read(factor)))
