"""How many CPU threads the kernels use."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from normops.runtime import cgroups

MAX_THREADS = 256
IMPORTED_BY = os.getpid()
"""Differs from the current process in a forked child."""

chosen: int | None = None
"""The count given to `set_num_threads`."""
on_change: list[Callable[[], None]] = []
"""Each forgets what was worked out from the thread count."""


def usable_cores() -> int:
    """The cores that this process may run on, or its container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cgroups.cpu_quota() or sys.maxsize)


def _from_environment() -> int:
    """The count that a variable asks for, or zero."""
    for variable in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        with suppress(ValueError):
            # OpenMP takes a list, with a count for each level of nesting.
            if (count := int(os.environ.get(variable, "").partition(",")[0])) > 0:
                return count
    return 0


_DEFAULT = min(_from_environment() or usable_cores(), MAX_THREADS)
QUOTA_LIMIT = max(cgroups.cpu_quota() or MAX_THREADS, _from_environment())
"""Caps torch's thread count, which ignores the quota. The environment may ask for more."""


def get_num_threads() -> int:
    """The most threads that one call on NumPy arrays uses."""
    return chosen or _DEFAULT


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads a call. None restores the default."""
    global chosen
    if count is not None and not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"count must be between 1 and {MAX_THREADS}, got {count}")
    chosen = None if count is None else int(count)
    changed()


def changed() -> None:
    for forget in on_change:
        forget()
