"""Makes `os.fork` wait until no other thread is importing for us, compiling or inside LLVM.

A child has only the thread that forked. Whatever another thread had locked stays locked there,
and whatever it had half built stays half built.
"""

from __future__ import annotations

import importlib

# Fork hooks run newest first, and logging's takes a lock that a compile needs. Importing it
# here makes ours the newer one, so that the compile can finish while we wait for it.
import logging  # noqa: F401
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from operator import attrgetter
from typing import Any

MAX_WAIT_SECONDS = 30.0
"""After this a fork goes ahead, since the other thread may be waiting for the one that forks."""

_POLL_SECONDS = 0.01
_SHARED_PACKAGES = ("numba", "llvmlite.binding", "ml_dtypes")
"""What a child may need, and the program may be importing for its own use."""
_COMPILER_LOCKS = {  # In the order in which Numba takes them.
    "numba.core.compiler_lock": "global_compiler_lock._lock",
    "llvmlite.binding.ffi": "lib._lock._lock",
}

_busy: list[int] = []
"""The threads that are inside `postpone_forks`."""
_entry = threading.RLock()
"""Held across a fork, so that no thread becomes busy at the last moment."""
_held: dict[int, list[Any]] = {}
"""The locks that each forking thread has taken."""


@contextmanager
def postpone_forks() -> Iterator[None]:
    """Make forks in other threads wait for the block.

    Any number of threads may be in such blocks at once. If they excluded each other, they could
    deadlock with Python's import locks. Do not compile in one: a fork waits for Numba's lock
    anyway, and the thread that forks may be holding it.
    """
    thread = threading.get_ident()
    with _entry:
        _busy.append(thread)
    try:
        yield
    finally:
        _busy.remove(thread)


def _locks() -> list[Any]:
    """The locks that are held across a fork."""
    found = []
    for module, path in _COMPILER_LOCKS.items():
        with suppress(AttributeError):  # It is not imported yet.
            found.append(attrgetter(path)(sys.modules.get(module)))
    return [*found, _entry]


def _context_locks() -> list[Any]:
    """The locks under which Numba makes its contexts, and meanwhile waits for the compiler lock.

    A fork does not wait for them: a half-made context is not kept, so the child makes its own.
    """
    target = getattr(sys.modules.get("numba.core.registry"), "CPUTarget", object)
    contexts = [value for value in vars(target).values() if isinstance(value, cached_property)]
    return [value for c in contexts for value in vars(c).values() if type(value) is type(_entry)]


def _before_fork() -> None:
    thread, deadline = threading.get_ident(), time.monotonic() + MAX_WAIT_SECONDS
    while time.monotonic() < deadline:
        for name in filter(sys.modules.get, _SHARED_PACKAGES):
            importlib.import_module(name)  # Returns once the import under way has finished.
        locks = _locks()
        for lock in locks:
            if lock.acquire(timeout=max(0, deadline - time.monotonic())):
                _held.setdefault(thread, []).append(lock)
        if set(_busy) <= {thread} and locks == _locks():
            return
        _release()  # The busy threads may need these locks to finish.
        time.sleep(_POLL_SECONDS)


def _release() -> None:
    for lock in _held.pop(threading.get_ident(), ()):
        lock.release()


def _in_child() -> None:
    _release()
    _held.clear()
    _busy[:] = [thread for thread in _busy if thread == threading.get_ident()]
    for lock in _locks() + _context_locks():
        if lock.acquire(blocking=False):
            lock.release()
        else:  # Its owner does not exist in this process.
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_release, after_in_child=_in_child)
