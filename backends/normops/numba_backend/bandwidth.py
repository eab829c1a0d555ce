"""Plain copies on the kernels' own threads and stores, to measure what memory allows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from normops import frameworks
from normops.numba_backend import planner, team
from normops.numba_backend.launcher import launcher
from normops.ops import OPS, Array, Problem
from normops.threads import MAX_THREADS


def copies(source: Array, target: Array) -> list[Callable[[], object]]:
    """Ways to copy a contiguous array: through the cache and past it, on one thread and all."""
    problem = Problem.of(OPS["rms_norm", "forward"], frameworks.get("numpy"), {"x": source})
    schedule = planner.schedule(problem)
    variant = replace(schedule.variant, direction="copy", in_strips=False)
    ways: list[Callable[[], object]] = []
    for streaming_threads in (0, MAX_THREADS):
        fields = schedule.fields | {"streaming_threads": streaming_threads}
        launch = launcher(replace(schedule, variant=variant, fields=fields), False)
        for threads in sorted({1, team.own(problem.rows)[0]}):
            ways.append(partial(launch, threads, 0, 0.0, source, None, None, None, target))
    return ways
