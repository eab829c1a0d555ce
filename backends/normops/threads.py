"""How many CPU threads the kernels use."""

from __future__ import annotations

import operator
import os

MAX_THREADS = 256
IMPORTED_BY = os.getpid()
"""Differs from the current process in a forked child."""

chosen: int | None = None
"""The count given to `set_num_threads`."""


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _default() -> int:
    for variable in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        text = os.environ.get(variable, "")
        if text.isdecimal() and int(text) > 0:
            return min(int(text), MAX_THREADS)
    return min(usable_cores(), MAX_THREADS)


_DEFAULT = _default()


def get_num_threads() -> int:
    """The most threads that one call on NumPy arrays uses."""
    return chosen or _DEFAULT


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads a call. None restores the default."""
    global chosen
    if count is not None and not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"count must be between 1 and {MAX_THREADS}, got {count}")
    chosen = None if count is None else int(count)
