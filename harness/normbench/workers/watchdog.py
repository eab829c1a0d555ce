"""A time limit that does not count the time in which the harness itself is suspended."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Self

_TICK = 0.25


class Watchdog:
    """Calls `expire` if its `with` block lasts longer than `seconds`.

    It counts short waits and reads no clock, so Ctrl-Z or a closed laptop costs one wait.
    """

    def __init__(self, seconds: float, expire: Callable[[], None]) -> None:
        self.seconds, self.expired, self._expire = seconds, False, expire
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def _watch(self) -> None:
        ticks = max(10, math.ceil(self.seconds / _TICK))
        if not any(self._done.wait(self.seconds / ticks) for _ in range(ticks)):
            self.expired = True
            self._expire()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()
