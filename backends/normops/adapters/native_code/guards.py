"""Runs a kernel on arrays with guards around them, to name an access that is out of bounds."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from normops.adapters.native_code.build import Build
from normops.arrays import Array, Framework, frameworks
from normops.errors import OutOfBoundsError

Run: TypeAlias = Callable[[Mapping[str, Array]], Any]

_LEAST_GUARD = 1 << 20
_MARGIN = 1024
"""Elements on each side of an array on a GPU."""
_NO_ACCESS = 0


def with_guard_pages(run: Run, arrays: Mapping[str, Array]) -> None:
    """Run on copies that end just before a forbidden page, and on copies that start after one."""
    for at_end in (True, False):
        if found := _first_fault(run, arrays, at_end, _NO_ACCESS):
            written = _first_fault(run, arrays, at_end, mmap.PROT_READ)
            raise _error("writes" if written else "reads", *(written or found), arrays)


def _error(verb: str, name: str, after: bool, arrays: Mapping[str, Array]) -> OutOfBoundsError:
    side, count = "past the end" if after else "before the start", math.prod(arrays[name].shape)
    return OutOfBoundsError(f"it {verb} {side} of {name}, which has {count:,} elements")


def _first_fault(
    run: Run, arrays: Mapping[str, Array], at_end: bool, protection: int
) -> tuple[str, bool] | None:
    """The array in whose guard the kernel first faults, and whether in the one after it."""
    sizes = {name: -(-a.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE for name, a in arrays.items()}
    guard = max(_LEAST_GUARD, *sizes.values())
    memory = np.frombuffer(mmap.mmap(-1, sum(sizes.values()) + 2 * guard * len(sizes)), np.uint8)
    base, start, copies, ends = memory.ctypes.data, guard, {}, {}
    for name, array in arrays.items():
        offset = start + (sizes[name] - array.nbytes) * at_end
        copies[name] = np.ndarray(array.shape, array.dtype, memory, offset)
        copies[name][...] = array
        for address in (base + start - guard, base + start + sizes[name]):
            if _libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(guard), protection):
                raise OSError(ctypes.get_errno(), "guard pages cannot be set")
        start += sizes[name] + 2 * guard
        ends[name] = base + start - guard
    watcher = _watcher()
    watcher.normops_watch(ctypes.c_size_t(base), ctypes.c_size_t(base + memory.size))
    try:
        run(copies)
    finally:
        fault = watcher.normops_unwatch()
    if not fault:
        return None
    name = next(name for name, end in ends.items() if fault < end)
    return name, fault >= ends[name] - guard - sizes[name]


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@functools.cache
def _watcher() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c")
    library = Build([source], "", source.parent).load()
    library.normops_unwatch.restype = ctypes.c_size_t
    return library


def with_margins(run: Run, arrays: Mapping[str, Array], framework: Framework) -> None:
    """For a GPU, which has no guard pages. Writes are named, and a read gets NaN."""
    padded, copies = {}, {}
    for name, array in arrays.items():
        layout = framework.layout(array)
        length = (math.prod(layout.shape) + 2 * _MARGIN,)
        padded[name] = framework.allocator(length, layout.dtype, layout.device)()
        frameworks.poison(padded[name])
        copies[name] = padded[name][_MARGIN:-_MARGIN].reshape(layout.shape)
        copies[name][...] = array
    run(copies)
    for name, whole in padded.items():
        for after, margin in enumerate((whole[:_MARGIN], whole[-_MARGIN:])):
            values = framework.to_numpy(margin).astype(np.float32)
            if not (np.isnan(values) | ((values == -128) & (margin.itemsize == 1))).all():
                raise _error("writes", name, bool(after), arrays)
