"""Asks Linux to back a large, fresh block with huge pages, as NumPy does for its arrays.

The first write to each page is a page fault. With 4 KiB pages these take far longer than a kernel.
"""

from __future__ import annotations

import ctypes
import mmap
import sys

SMALLEST = 4 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def request(address: int, size: int) -> None:
    """It is only advice: where it is refused, nothing changes."""
    if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _madvise(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)
