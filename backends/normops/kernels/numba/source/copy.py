"""A plain copy on the kernels' own loops: the speed that memory allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normops.kernels.numba.job import Variant
from normops.kernels.numba.simd.rows import Row, itemsize, load, prefetch, store
from normops.kernels.numba.simd.storage import row_makers
from normops.kernels.numba.source.loops import for_tiles, sweep
from normops.kernels.numba.source.operands import Job, Rows, ahead, job_at, result_rows, row_of
from normops.runtime.compiled.primitives import inline


def exports(variant: Variant) -> list[Callable[..., None]]:
    data_at, _, _ = row_makers(variant)

    def work(address: int, first: int, last: int, slot: int) -> None:
        for_tiles(_panel, _tile, job_at(address), first, last, data_at(0))

    return [work]


@inline
def _panel(job: Job, first: int, count: int, like: Row) -> Rows:
    return result_rows(job.x, like, first)  # x is contiguous too.


@inline
def _tile(job: Job, first: int, count: int, x: Rows, done: int, like: Row) -> None:
    target, state = result_rows(job.y, like, first), (row_of(x, done), job.lookahead)
    sweep(_move, _as_it_is, job, target, 1, count * job.width, state, itemsize(like))


@inline
def _as_it_is(r: int, state: Any) -> Any:
    return state


@inline
def _move(target: Row, i: int, count: int, streaming: bool, state: Any) -> None:
    source, lookahead = state
    prefetch(ahead(source, lookahead), i)
    store(target, i, count, load(source, i, count), streaming)
