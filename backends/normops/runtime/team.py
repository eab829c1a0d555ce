"""The threads that share a call's rows."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable

import numpy as np

from normops.runtime import builtins, threads
from normops.runtime.c_api import python_function
from normops.runtime.records import LINE, MAILBOX
from normops.runtime.threads import QUOTA_LIMIT

_WORD = ctypes.c_ssize_t
_SIZE = threads.MAX_THREADS * MAILBOX.itemsize
# Never freed: a helper may still be looking at its mailbox while Python exits.
ADDRESS = (python_function("PyMem_RawCalloc", _WORD, _WORD, _WORD)(_SIZE + LINE, 1) + LINE) & -LINE
_mailboxes = np.frombuffer(memoryview((ctypes.c_char * _SIZE).from_address(ADDRESS)), MAILBOX)
_size = 1
_growing = threading.RLock()
_forked = False


def own(most: int) -> tuple[int, int]:
    """A thread count for the library's own helpers, and no OpenMP function."""
    count = min(most, threads.get_num_threads())
    if count > _size:
        _grow(count)
    return count, 0


def beside_torch(most: int) -> tuple[int, int]:
    """A thread count, and the function that runs torch's OpenMP team if that can be used.

    That team spins after each torch call, and would take the cores from any other.
    """
    theirs = sys.modules["torch"].get_num_threads()
    count = threads.chosen or (theirs if theirs <= QUOTA_LIMIT else QUOTA_LIMIT)
    if count == theirs <= most and not _forked and (parallel := openmp()[0]):
        return count, parallel
    count = min(most, count)
    if count > _size:
        _grow(count)
    return count, 0


class _Choices(dict[int, tuple[int, int]]):
    """What `beside_torch` gives for each of torch's thread counts."""

    def __init__(self, most: int) -> None:
        self._most = most

    def __missing__(self, theirs: int) -> tuple[int, int]:
        return self.setdefault(theirs, beside_torch(self._most))


@functools.cache
def chooser_beside_torch(most: int) -> Callable[[], tuple[int, int]]:
    """`beside_torch(most)` with no frame of Python, which takes 10 us out of the cache."""
    choices, counts = _Choices(most), iter(sys.modules["torch"].get_num_threads, None)
    threads.on_change.append(choices.clear)
    return map(choices.__getitem__, counts).__next__


@functools.cache
def openmp() -> tuple[int, int]:
    """The addresses of GOMP_parallel and omp_get_thread_num, once torch has loaded them."""
    try:
        functions = [ctypes.pythonapi[name] for name in ("GOMP_parallel", "omp_get_thread_num")]
    except AttributeError:
        return 0, 0
    parallel, number = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions)
    return parallel, number


def _grow(count: int) -> None:
    """Start helpers. If the system refuses one, the others take over its rows."""
    global _size
    serve = builtins.functions()["serve"]
    start = python_function("PyThread_start_new_thread", ctypes.c_ulong, _WORD, _WORD)
    with _growing:
        while _size < count:
            # The mailbox is claimed first. If an exception follows, it has no helper, which
            # is harmless. Two helpers on one mailbox would crash.
            number, _size = _size, _size + 1
            lock = python_function("PyThread_allocate_lock", _WORD)()
            python_function("PyThread_acquire_lock", ctypes.c_int, _WORD, ctypes.c_int)(lock, 0)
            _mailboxes["lock"][number], _mailboxes["number"][number] = lock, number
            start(serve, ADDRESS + number * MAILBOX.itemsize)


def _after_fork() -> None:
    global _size, _growing, _forked
    _mailboxes["state"] = 0
    _size, _growing, _forked = 1, threading.RLock(), True
    threads.changed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
_forked = os.getpid() != threads.IMPORTED_BY
