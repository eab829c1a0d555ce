"""The forward kernel, for every dtype. `forward_steps` adds the steps that some operations have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from normops.kernels.numba.job import Variant
from normops.kernels.numba.simd.rows import (
    Row,
    address_of,
    at,
    itemsize,
    load,
    prefetch,
    store,
    ties_to_even,
    zeros,
)
from normops.kernels.numba.simd.storage import row_makers
from normops.kernels.numba.simd.vectors import fma
from normops.kernels.numba.source import strips
from normops.kernels.numba.source.loops import for_tiles, sweep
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
    scratch_of,
    skip,
)
from normops.kernels.numba.source.statistics import (
    Statistics,
    measure,
    new_statistics,
    standardise,
    standardiser,
)
from normops.runtime.compiled.primitives import inline


class Shared(NamedTuple):
    """What all the tiles of one thread use. `data` and `stream` tell only how rows are stored."""

    data: Row
    stream: Row
    stats: Statistics
    gamma: Parameter
    beta: Parameter
    slot: int


def runner(variant: Variant) -> Callable[..., None]:
    """A function that takes some rows through `for_tiles`, in the variant's dtypes."""
    (data_at, stream_at, parameters_at), has_offset = row_makers(variant), variant.offset

    @inline
    def run(opener: Any, process: Any, job: Job, first: int, last: int, slot: int) -> None:
        x = data_at(0)
        stats = new_statistics(x)
        gamma = parameter(parameters_at(0), job.gamma, job.offset if has_offset else NO_OFFSET)
        beta = parameter(parameters_at(0), job.beta, NO_OFFSET)
        shared = Shared(x, stream_at(0), stats, gamma, beta, slot)
        for_tiles(opener, process, job, first, last, shared)

    return run


def exports(variant: Variant) -> list[Callable[..., None]]:
    run, process = runner(variant), _first_stage if variant.in_strips else _tile

    def work(address: int, first: int, last: int, slot: int) -> None:
        run(open_panel, process, job_at(address), first, last, slot)

    def work_strips(address: int, first: int, last: int, slot: int) -> None:
        for index in range(first, last):
            job = strips.strip_of(address, job_space(), index, slot)
            run(open_panel, _second_stage, job, 0, job.items, 0)

    return [work, work_strips] if variant.in_strips else [work]


@inline
def open_panel(job: Job, first: int, count: int, shared: Shared) -> tuple[Rows, Rows]:
    x = dense_rows(job, job.x, shared.data, first, count, shared.slot)
    return x, dense_rows(job, job.residual, shared.stream, first, count, shared.slot)


@inline
def _tile(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    x, residual = skip(panel[0], done), skip(panel[1], done)
    source = measure_sum(job, first, count, x, residual, shared)
    write(job, first, count, source, x, residual, shared)


@inline
def _first_stage(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    measure_sum(job, first, count, skip(panel[0], done), skip(panel[1], done), shared)
    strips.save(job, first, count, shared.stats)


@inline
def _second_stage(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    strips.restore(job, first, count, shared.stats)
    source = _as_stream(skip(panel[0], done), shared)
    if job.fused:
        source = result_rows(job.sum, shared.stream, first)
    write(job, first, count, source, source, source, shared)


@inline
def _as_stream(x: Rows, shared: Shared) -> Rows:
    """Without a residual, the stream has the dtype of x."""
    return Rows(at(shared.stream, address_of(x.start)), x.stride)


@inline
def measure_sum(job: Job, first: int, count: int, x: Rows, residual: Rows, shared: Shared) -> Rows:
    """Add the residual, if any. Returns the rows that were measured."""
    source, width, streaming = _as_stream(x, shared), job.width, job.streaming != 0
    if job.fused:
        # A sum that is streamed to memory is also kept in the cache, to be read again.
        total = result_rows(job.sum, shared.stream, first)
        kept = at(shared.stream, scratch_of(job, shared.slot) + job.sum.staging)
        source = Rows(kept, total.stride) if streaming else total
        exact = Rows(ties_to_even(total.start), total.stride)
        sweep(
            _add, _terms, job, exact, count, width, (x, residual, source, streaming), itemsize(kept)
        )
    measure(job, source, count, shared.stats)
    return source


@inline
def write(
    job: Job, first: int, count: int, source: Rows, x: Rows, residual: Rows, shared: Shared
) -> None:
    """Normalise `source`, and fetch what follows in `x` and `residual`."""
    y, width, beta = result_rows(job.y, shared.data, first), job.width, shared.beta
    rows = source, shared.stats, shared.gamma, x, residual, job.lookahead, job.fused != 0
    if beta.mask:  # Each branch becomes a loop of its own.
        sweep(
            _normalise, _inputs, job, y, count, width, (rows, (beta.row, True)), itemsize(y.start)
        )
    else:
        sweep(
            _normalise, _inputs, job, y, count, width, (rows, (beta.row, False)), itemsize(y.start)
        )


@inline
def _terms(r: int, context: Any) -> Any:
    x, residual, kept, keeping = context
    return row_of(x, r), row_of(residual, r), row_of(kept, r), keeping


@inline
def _inputs(r: int, context: Any) -> Any:
    (source, stats, gamma, x, residual, lookahead, fused), beta = context
    upcoming = ahead(row_of(x, r), lookahead), ahead(row_of(residual, r), lookahead), fused
    return row_of(source, r), standardiser(stats, r, source.start), gamma, beta, upcoming


@inline
def _add(total: Row, i: int, count: int, streaming: bool, state: Any) -> None:
    x, residual, kept, keeping = state
    value = load(x, i, count) + load(residual, i, count)
    store(total, i, count, value, streaming)
    if keeping:
        store(ties_to_even(kept), i, count, value, False)


@inline
def _normalise(y: Row, i: int, count: int, streaming: bool, state: Any) -> None:
    x, by, gamma, (beta, shifted), (next_x, next_residual, fused) = state
    prefetch(next_x, i)
    if fused:
        prefetch(next_residual, i)
    xhat = standardise(load(x, i, count), by)
    shift = load(beta, i, count) if shifted else zeros(y)
    value = fma(xhat, load_parameter(gamma, i, count), shift)
    store(y, i, count, value, streaming)
