"""Holds back signal handlers, such as the one that raises KeyboardInterrupt."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType


@contextmanager
def postpone_signals() -> Iterator[None]:
    """Run the Python handlers of the signals that arrive during the block after it.

    Numba and llvmlite do not survive an exception at an arbitrary line: it can leave a lock
    held or a registry half filled, and inside a finalizer it is lost.
    """
    process, postponing = os.getpid(), True
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    arrived: dict[int, FrameType | None] = {}

    def note(number: int, frame: FrameType | None) -> None:
        if postponing and os.getpid() == process:  # A forked child may never leave the block.
            arrived[number] = frame
        else:
            handlers[number](number, frame)

    try:
        with suppress(ValueError):  # Not the main thread, which alone runs handlers.
            for number in map(int, signal.valid_signals()):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, note)
        yield
    finally:
        postponing = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is note:  # Else the block has set a handler of its own.
                signal.signal(number, handler)
        with ExitStack() as calls:  # Each is called, even if another raises.
            for number, frame in reversed(arrived.items()):
                calls.callback(handlers[number], number, frame)
