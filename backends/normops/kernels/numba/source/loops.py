"""The loops that the kernels are made of: over tiles, along a row, and reducing a row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normops.kernels.numba.simd.rows import (
    Row,
    address_of,
    is_short,
    itemsize,
    lanes,
    prefetch,
    prefetch_line,
    zeros,
)
from normops.kernels.numba.simd.vectors import Vector, half_sums, joined, lane_sums, larger, largest
from normops.kernels.numba.source.operands import Job, Rows, ahead, row_of
from normops.runtime.compiled.memory import finish_streaming
from normops.runtime.compiled.primitives import inline
from normops.runtime.records import LINE


@inline
def for_tiles(
    open_panel: Callable[..., Any],
    process: Callable[..., None],
    job: Job,
    first: int,
    last: int,
    state: Any,
) -> None:
    """Call `process(job, first_row, count, panel, rows_before, state)` on tiles of rows.

    A panel is `open_panel(job, first_row, count, state)`: the operands' rows for several tiles.
    """
    while first < last:
        run_left = job.run - (first if first < job.run else first % job.run)
        size = min(last - first, run_left, job.panel)
        panel, done = open_panel(job, first, size, state), 0
        while done < size:
            count = min(job.tile, size - done)
            process(job, first + done, count, panel, done, state)
            done += count
        first += size
    if job.streaming:
        finish_streaming()


@inline
def for_tiles_across(
    process: Callable[..., None], job: Job, first: int, last: int, state: Any
) -> None:
    """Call `process(job, tiles_before, first_row, count, fresh, state)` on rows side by side.

    A run's last tile overlaps the one before, since a masked load is slow on most CPUs. `fresh`
    has a bit for each row that no earlier tile had. `state` starts with a row of the tiles' kind.
    """
    full = lanes(state[0])
    tiles_in_run = (job.run + full - 1) // full
    for tile in range(first, last):
        outer, inner = divmod(tile, tiles_in_run)
        start = inner * full
        if job.run >= full:  # Each branch becomes code of its own, and this one needs no masks.
            back = max(0, start + full - job.run)
            process(job, tile - first, outer * job.run + start - back, full, -1 << back, state)
        else:
            process(job, tile - first, outer * job.run, job.run, (1 << job.run) - 1, state)


@inline
def sweep(
    step: Callable[..., None],
    state_of: Callable[..., Any],
    job: Job,
    out: Rows,
    count: int,
    width: int,
    context: Any,
    alignment: int,
) -> None:
    """Call `step(row, i, count, streaming, state_of(r, context))` for each vector of `out`.

    Results bypass the cache only if they start at a multiple of `alignment` bytes.

    A plain store that misses the cache holds up all later ones, so its line is fetched early.
    """
    lead = job.lead
    if not is_short(out.start) and job.streaming and address_of(out.start) % alignment == 0:
        for r in range(count):
            _stream_row(step, row_of(out, r), width, lead, state_of(r, context))
    else:
        for r in range(count):
            _store_row(step, row_of(out, r), width, lead, state_of(r, context))


@inline
def _store_row(step: Callable[..., None], out: Row, width: int, lead: int, state: Any) -> None:
    full = lanes(out)
    whole = 0 if is_short(out) else width & -full
    i = 0
    while i < whole:
        prefetch(ahead(out, lead), i)
        step(out, i, full, False, state)
        i += full
    if is_short(out) or whole < width:
        prefetch(ahead(out, lead), whole)
        step(out, whole, width - whole, False, state)


@inline
def _stream_row(step: Callable[..., None], out: Row, width: int, lead: int, state: Any) -> None:
    full, later = lanes(out), ahead(out, lead)
    i, part = 0, min(width, _before_line(out))
    rest = (width - _before_line(later)) & (full - 1)
    if rest:
        prefetch_line(later, width - rest)
        prefetch_line(later, width - 1)
    while True:  # The part before the first cache line, whole vectors, and the part left over.
        if part:
            step(out, i, part, False, state)
            i += part
        while i + full <= width:
            step(out, i, full, True, state)
            i += full
        part = width - i
        if part == 0:
            return


@inline
def _before_line(row: Row) -> int:
    """How many elements precede the row's first cache line, or its first vector if that is less."""
    size = min(LINE, lanes(row) * itemsize(row))
    return (-address_of(row) & (size - 1)) // itemsize(row)  # type: ignore[no-any-return]


@inline
def add_compensated(total: Vector, excess: Vector, term: Vector) -> tuple[Vector, Vector]:
    """Kahan's step: the new total, and by how much it exceeds the exact one."""
    term = term - excess
    new = total + term
    return new, (new - total) - term


@inline
def sum_row(
    accumulate: Callable[..., tuple[Vector, Vector]], like: Row, width: int, depth: int, state: Any
) -> Any:
    """Two sums over a row, from `accumulate(i, count, first_sum, second_sum, state)`."""
    a, b = _sum_lanes(accumulate, like, zeros(like), width, depth, state)
    return lane_sums(a, b)


@inline
def sum_row_twice(
    accumulate: Callable[..., tuple[Vector, Vector]], like: Row, width: int, depth: int, state: Any
) -> Any:
    """Four sums over a row. Each of the two vectors that `accumulate` adds to is `joined`."""
    a, b = _sum_lanes(accumulate, like, joined(zeros(like), zeros(like)), width, depth, state)
    return half_sums(a, b)


@inline
def sum_across(accumulate: Callable[..., Any], job: Job, like: Row, state: Any) -> Any:
    """Two sums over each row of a tile, from `accumulate(place, lanes, first, second, state)`.

    That adds the element `place // lanes` of every row.
    """
    return _sum_lanes(accumulate, like, zeros(like), job.width * lanes(like), job.depth, state)


@inline
def _sum_lanes(
    accumulate: Callable[..., Any], like: Row, zero: Vector, width: int, depth: int, state: Any
) -> Any:
    """Two sums in each lane, over the vectors that `width` elements fill.

    Each lane adds `depth` terms plainly and those subtotals with compensation, so the
    error does not grow with the width.
    """
    full = lanes(like)
    a = b = zero
    whole = 0 if is_short(like) else width & -full
    if is_short(like) or whole < width:
        a, b = accumulate(whole, width - whole, a, b, state)
    i = 0
    while i < min(whole, depth * full):
        a, b = accumulate(i, full, a, b, state)
        i += full
    a_excess = b_excess = zero
    while i < whole:
        stop = min(whole, i + depth * full)
        a_part = b_part = zero
        while i < stop:
            a_part, b_part = accumulate(i, full, a_part, b_part, state)
            i += full
        a, a_excess = add_compensated(a, a_excess, a_part)
        b, b_excess = add_compensated(b, b_excess, b_part)
    return a, b


@inline
def peak(size: Callable[..., Vector], like: Row, width: int, state: Any) -> Any:
    """The largest of the magnitudes `size(i, count, state)` along a row, or else NaN."""
    full, top, i = lanes(like), zeros(like), 0
    while i + full <= width:
        top = larger(top, size(i, full, state))
        i += full
    return largest(larger(top, size(i, width - i, state)) if i < width else top)
