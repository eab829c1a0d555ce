"""The loops that the kernels are made of: over tiles, along a row, and reducing a row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from normops.numba_backend.job import LINE
from normops.numba_backend.kernels.machine import Job, call_address, finish_streaming
from normops.numba_backend.kernels.primitives import inline
from normops.numba_backend.kernels.rows import (
    Row,
    address_of,
    at,
    is_short,
    itemsize,
    lanes,
    load,
    prefetch,
    prefetch_line,
    zeros,
)
from normops.numba_backend.kernels.vectors import Vector, lane_sums, larger, largest


class Rows(NamedTuple):
    """Dense rows, `stride` bytes apart."""

    start: Row
    stride: int


@inline
def row_of(rows: Rows, index: int) -> Row:
    return rows.start + index * rows.stride


class Parameter(NamedTuple):
    """Gamma or beta. An absent one is a single vector, which the mask keeps the index on."""

    row: Row
    mask: int


@inline
def parameter(like: Row, array: Any) -> Parameter:
    return Parameter(at(like, array.address), array.mask)


@inline
def load_parameter(values: Parameter, i: int, count: int) -> Vector:
    return load(values.row, i & values.mask, count)


@inline
def _panel(job: Job, array: Any, like: Row, first: int, count: int, scratch: int) -> Rows:
    """`count` rows of one run of an operand, gathered into scratch if they are not dense."""
    outer, inner = (0, first) if first < job.run else divmod(first, job.run)
    start = array.address + outer * array.outer + inner * array.stride
    if array.staging < 0:
        return Rows(at(like, start), array.stride)
    dense = scratch + array.staging
    call_address(job.gather, dense, start, count, job.width, array.stride, array.step)
    return Rows(at(like, dense), job.width * itemsize(like))


@inline
def _skip(rows: Rows, count: int) -> Rows:
    return Rows(row_of(rows, count), rows.stride)


@inline
def for_tiles(
    process: Callable[..., None], job: Job, first: int, last: int, slot: int, like: Row, state: Any
) -> None:
    """Call `process(job, first_row, count, x, b, d, state)` on tiles of consecutive rows."""
    scratch = job.scratch.address + slot * job.scratch.stride
    while first < last:
        run_left = job.run - (first if first < job.run else first % job.run)
        size = min(last - first, run_left, job.panel)
        x = _panel(job, job.x, like, first, size, scratch)
        b = _panel(job, job.b, like, first, size, scratch)
        d = _panel(job, job.d, like, first, size, scratch)
        done = 0
        while done < size:
            count = min(job.tile, size - done)
            process(job, first + done, count, _skip(x, done), _skip(b, done), _skip(d, done), state)
            done += count
        first += size
    if job.streaming:
        finish_streaming()


@inline
def sweep(
    step: Callable[..., None],
    state_of: Callable[..., Any],
    job: Job,
    out: Rows,
    count: int,
    width: int,
    context: Any,
) -> None:
    """Call `step(row, i, count, streaming, state_of(r, context))` for each vector of `out`.

    A plain store that misses the cache holds up all later ones, so its line is fetched early.
    """
    lead = job.lead
    if (
        not is_short(out.start)
        and job.streaming
        and address_of(out.start) % itemsize(out.start) == 0
    ):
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
        prefetch(out + lead, i)
        step(out, i, full, False, state)
        i += full
    if is_short(out) or whole < width:
        prefetch(out + lead, whole)
        step(out, whole, width - whole, False, state)


@inline
def _stream_row(step: Callable[..., None], out: Row, width: int, lead: int, state: Any) -> None:
    full, later = lanes(out), out + lead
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
    """How many elements precede the row's first cache line."""
    return (-address_of(row) & (LINE - 1)) // itemsize(row)  # type: ignore[no-any-return]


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
    """Two sums over a row, from `accumulate(i, count, first_sum, second_sum, state)`.

    Each lane adds `depth` terms plainly and those subtotals with compensation, so the
    error does not grow with the width.
    """
    full = lanes(like)
    a = b = zeros(like)
    whole = 0 if is_short(like) else width & -full
    if is_short(like) or whole < width:
        a, b = accumulate(whole, width - whole, a, b, state)
    i = 0
    while i < min(whole, depth * full):
        a, b = accumulate(i, full, a, b, state)
        i += full
    a_excess = b_excess = zeros(like)
    while i < whole:
        stop = min(whole, i + depth * full)
        a_part = b_part = zeros(like)
        while i < stop:
            a_part, b_part = accumulate(i, full, a_part, b_part, state)
            i += full
        a, a_excess = add_compensated(a, a_excess, a_part)
        b, b_excess = add_compensated(b, b_excess, b_part)
    return lane_sums(a, b)


@inline
def peak(size: Callable[..., Vector], like: Row, width: int, state: Any) -> Any:
    """The largest of the magnitudes `size(i, count, state)` along a row, or else NaN."""
    full, top, i = lanes(like), zeros(like), 0
    while i + full <= width:
        top = larger(top, size(i, full, state))
        i += full
    return largest(larger(top, size(i, width - i, state)))


@inline
def result_rows(job: Job, array: Any, like: Row, first: int) -> Rows:
    """The rows of a result, from `first` on."""
    return Rows(at(like, array.address + first * array.stride), array.stride)
