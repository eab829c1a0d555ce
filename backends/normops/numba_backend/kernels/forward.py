"""The forward kernel, for every operation and dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normops.numba_backend.job import Variant
from normops.numba_backend.kernels import strips
from normops.numba_backend.kernels.loops import (
    Rows,
    for_tiles,
    load_parameter,
    parameter,
    result_rows,
    row_of,
    sweep,
)
from normops.numba_backend.kernels.machine import Job, job_at, job_space
from normops.numba_backend.kernels.primitives import inline
from normops.numba_backend.kernels.rows import (
    Row,
    at,
    load,
    per_row,
    prefetch,
    store,
    ties_to_even,
    zeros,
)
from normops.numba_backend.kernels.statistics import (
    Statistics,
    measure,
    standardise,
    standardiser,
)
from normops.numba_backend.kernels.storage import row_makers
from normops.numba_backend.kernels.vectors import fma


def exports(variant: Variant) -> list[Callable[..., None]]:
    data_at, parameters_at = row_makers(variant)
    process = _first_stage if variant.in_strips else _tile

    @inline
    def run(process: Callable[..., None], job: Job, first: int, last: int, slot: int) -> None:
        x, weights = data_at(0), parameters_at(0)
        stats = Statistics(per_row(x), per_row(x), per_row(x), per_row(x), per_row(x), per_row(x))
        kept = at(x, job.scratch.address + slot * job.scratch.stride + job.second.staging)
        state = stats, parameter(weights, job.c), parameter(weights, job.d), kept
        for_tiles(process, job, first, last, slot, x, state)

    def work(address: int, first: int, last: int, slot: int) -> None:
        run(process, job_at(address), first, last, slot)

    def work_strips(address: int, first: int, last: int, slot: int) -> None:
        for index in range(first, last):
            job = strips.strip_of(address, job_space(), index, slot)
            run(_second_stage, job, 0, job.rows, 0)

    return [work, work_strips] if variant.in_strips else [work]


@inline
def _tile(job: Job, first: int, count: int, x: Rows, residual: Rows, _: Rows, state: Any) -> None:
    source = _measure_sum(job, first, count, x, residual, state)
    _write(job, first, count, source, x, residual, state)


@inline
def _first_stage(job: Job, first: int, count: int, x: Rows, b: Rows, _: Rows, state: Any) -> None:
    _measure_sum(job, first, count, x, b, state)
    strips.save(job, first, count, state[0])


@inline
def _second_stage(job: Job, first: int, count: int, x: Rows, b: Rows, _: Rows, state: Any) -> None:
    strips.restore(job, first, count, state[0])
    source = result_rows(job, job.second, x.start, first) if job.fused else x
    _write(job, first, count, source, source, source, state)


@inline
def _measure_sum(job: Job, first: int, count: int, x: Rows, residual: Rows, state: Any) -> Rows:
    """Add the residual, if any. Returns the rows that were measured."""
    stats, _, _, kept = state
    source, width, streaming = x, job.width, job.streaming != 0
    if job.fused:
        # A sum that is streamed to memory is also kept in the cache, to be read again.
        total = result_rows(job, job.second, x.start, first)
        source = Rows(kept, total.stride) if streaming else total
        exact = Rows(ties_to_even(total.start), total.stride)
        sweep(_add, _terms, job, exact, count, width, (x, residual, source, streaming))
    measure(job, source, count, stats)
    return source


@inline
def _write(
    job: Job, first: int, count: int, source: Rows, x: Rows, residual: Rows, state: Any
) -> None:
    """Normalise `source`, and fetch what follows in `x` and `residual`."""
    stats, gamma, beta, _ = state
    y, width, fused = result_rows(job, job.first, x.start, first), job.width, job.fused != 0
    rows = source, stats, gamma, x, residual, job.lookahead, fused
    if beta.mask:  # Each branch becomes a loop of its own.
        sweep(_normalise, _inputs, job, y, count, width, (rows, (beta.row, True)))
    else:
        sweep(_normalise, _inputs, job, y, count, width, (rows, (beta.row, False)))


@inline
def _terms(r: int, context: Any) -> Any:
    x, residual, kept, keeping = context
    return row_of(x, r), row_of(residual, r), row_of(kept, r), keeping


@inline
def _inputs(r: int, context: Any) -> Any:
    (source, stats, gamma, x, residual, lookahead, fused), beta = context
    upcoming = row_of(x, r) + lookahead, row_of(residual, r) + lookahead, fused
    return row_of(source, r), standardiser(stats, r), gamma, beta, upcoming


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
    offset = load(beta, i, count) if shifted else zeros(y)
    value = fma(xhat, load_parameter(gamma, i, count), offset)
    store(y, i, count, value, streaming)
