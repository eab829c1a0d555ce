"""Recycles the memory of large CPU results that nothing refers to any more.

A fresh block from the system costs a page fault for every page, as much as the kernel
itself. Every view of a result, and every tensor made from one, holds a reference to the
result's block. So a block is free exactly when the pool holds the only reference.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

SMALLEST = 1 << 16
SMALLEST_TENSOR = 1 << 20  # Wrapping pooled memory in a tensor costs a few microseconds.
MAX_BYTES = 512_000_000
_MAX_BLOCKS = 64
_LINE = 64

_blocks: list[tuple[NDArray[np.uint8], int]] = []
"""Each block with the offset of its first cache line; the most recently used comes first."""
_limit = MAX_BYTES
_poisoned = False
_lock = threading.RLock()  # A finalizer or signal handler may call in while it is held.


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    """An unfilled array of `size` bytes that starts on a cache line."""
    with _lock:
        block, offset = _take(size + _LINE)
    if _poisoned:
        block.fill(0xFF)
    return np.ndarray(shape, dtype, block, offset)


def aligned_allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], NDArray[Any]]:
    """A function like `empty`. For small arrays it has a block of its own, and need not search."""
    size = math.prod(shape) * dtype.itemsize
    if size >= SMALLEST:
        return functools.partial(empty, shape, dtype, size)
    block = np.empty(size + _LINE, np.uint8)
    entry = block, -block.ctypes.data % _LINE
    del block
    make: Callable[..., NDArray[Any]] = np.ndarray
    view = functools.partial(make, shape, dtype, *entry)
    unused = _references(entry)

    def allocate() -> NDArray[Any]:
        array = view()  # Before counting, so that two threads cannot both find the block free.
        if _references(entry) == unused + 1 and not _poisoned:
            return array
        return empty(shape, dtype, size)

    return allocate


def _take(size: int) -> tuple[NDArray[np.uint8], int]:
    for index, entry in enumerate(_blocks):
        if size <= entry[0].size <= size + size // 4 and _references(entry) == _UNUSED:
            # Take a reference and count again: a signal handler or a finalizer may just have
            # been given this block. Without the GIL, a single count can also be out of date.
            block, offset = entry
            if _references(entry) == _UNUSED + 1:
                if index:
                    _blocks[: index + 1] = entry, *_blocks[:index]
                return block, offset
    block = np.empty(size, np.uint8)
    offset = -block.ctypes.data % _LINE
    if size <= _limit:
        _blocks.insert(0, (block, offset))
        _trim()
    return block, offset


def _references(entry: tuple[NDArray[np.uint8], int]) -> int:
    return sys.getrefcount(entry[0])


_UNUSED = _references((np.empty(0, np.uint8), 0))


def _trim() -> None:
    while len(_blocks) > _MAX_BLOCKS or held_bytes() > _limit:
        del _blocks[-1:]


def held_bytes() -> int:
    """The size of the blocks that the pool knows, in use or not."""
    return sum(block.size for block, _ in _blocks)


def release() -> None:
    """Give all idle memory back. Results in use are not affected."""
    with _lock:
        _blocks.clear()


def set_limit(size: int) -> None:
    """Hold at most `size` bytes, up to `MAX_BYTES`. Zero turns the pool off."""
    global _limit
    if not 0 <= size <= MAX_BYTES:
        raise ValueError(f"size must be between 0 and {MAX_BYTES} bytes, got {size}")
    with _lock:
        _limit = size
        _trim()


def set_poisoned(poisoned: bool) -> None:
    """Fill each block with NaN before use, so that a check sees what was not written."""
    global _poisoned
    _poisoned = poisoned


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
if os.environ.get("NORMOPS_POOL") == "0":
    set_limit(0)
