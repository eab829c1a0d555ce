"""A plain copy on the kernels' own loops: the speed that memory allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normops.numba_backend.job import Variant
from normops.numba_backend.kernels.loops import Rows, for_tiles, result_rows, sweep
from normops.numba_backend.kernels.machine import Job, job_at
from normops.numba_backend.kernels.primitives import inline
from normops.numba_backend.kernels.rows import Row, load, prefetch, store
from normops.numba_backend.kernels.storage import row_makers


def exports(variant: Variant) -> list[Callable[..., None]]:
    data_at, _ = row_makers(variant)

    def work(address: int, first: int, last: int, slot: int) -> None:
        for_tiles(_tile, job_at(address), first, last, slot, data_at(0), 0)

    return [work]


@inline
def _tile(job: Job, first: int, count: int, x: Rows, b: Rows, d: Rows, state: Any) -> None:
    target = result_rows(job, job.first, x.start, first)
    sweep(_move, _as_it_is, job, target, 1, count * job.width, (x.start, job.lookahead))


@inline
def _as_it_is(r: int, state: Any) -> Any:
    return state


@inline
def _move(target: Row, i: int, count: int, streaming: bool, state: Any) -> None:
    source, lookahead = state
    prefetch(source + lookahead, i)
    store(target, i, count, load(source, i, count), streaming)
