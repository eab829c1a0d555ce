"""Times a kernel that overwrites its operands, and leaves out what it takes to restore them."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from normbench.workers.devices import Call, Device


def timed(
    device: Device, call: Call, restorers: Sequence[Callable[[], None]], count: int
) -> tuple[float, Any]:
    """The seconds of that many calls on fresh operands, and the last one's results."""
    total, returned = 0.0, None
    for _ in range(count):
        returned = None  # So that the next call can reuse its memory, as it can in a loop.
        for restore in restorers:
            restore()
        seconds, returned = device.timed(call)
        total += seconds
    # A loop reads the clock once for all its calls, and this has read it for each.
    return max(total - count * _clock_seconds(device), total / 2), returned


@functools.cache
def _clock_seconds(device: Device) -> float:
    return statistics.median(device.timed(tuple)[0] for _ in range(1001))
