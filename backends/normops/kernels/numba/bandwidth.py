"""Plain copies on the kernels' own threads and stores, to measure what memory allows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from normops.arrays import DTYPES, Array, frameworks
from normops.interface import Problem
from normops.kernels.numba import planner
from normops.kernels.numba.job import Variant
from normops.kernels.numba.launcher import launcher
from normops.operations import OPS
from normops.runtime import loader
from normops.runtime.threads import MAX_THREADS


def copies(source: Array, target: Array) -> list[Callable[[], object]]:
    """Ways to copy a contiguous array: through the cache and past it, on one thread and all."""
    variant = replace(planner.choose_variant(_problem(source)), direction="copy", in_strips=False)
    return _copies(variant, loader.load(variant.module, variant, _copies_rightly), source, target)


def _problem(source: Array) -> Problem:
    """One that moves the same bytes."""
    return Problem.of(OPS["rms_norm", "forward"], frameworks.get("numpy"), {"x": source})


def _copies(
    variant: Variant, compiled: dict[str, int], source: Array, target: Array
) -> list[Callable[[], object]]:
    problem, ways = _problem(source), list[Callable[[], object]]()
    schedule = planner.schedule(problem, variant)
    for streaming_threads in (0, MAX_THREADS):
        own = replace(schedule, fields=schedule.fields | {"streaming_threads": streaming_threads})
        for threads in sorted({1, min(problem.rows, MAX_THREADS)}):
            kernel = launcher(problem, own, compiled, threads)
            ways.append(partial(kernel, {"x": source}, 0.0, target))
    return ways


def _copies_rightly(variant: Variant, compiled: dict[str, int]) -> bool:
    source = np.arange(variant.lanes).astype(DTYPES[variant.dtype])
    first, *_ = _copies(variant, compiled, source, np.zeros_like(source))
    return np.array_equal(first(), source)  # type: ignore[arg-type]
