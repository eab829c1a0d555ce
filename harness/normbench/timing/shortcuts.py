"""Catches a backend that was quick because it did not do the work."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

_SLOWER, _PAIRS, _EXCEPTIONS = 1.05, 28, 2
"""A call on new values is this much slower in nearly all of these pairs, if answers are kept.
An honest one is slower in at most half, and gets this far less than once in 600,000 times."""
_FAR_UNDER = 4
"""A kernel that mostly reads can beat a copy, but not by this factor."""
_CALL_SECONDS = {"cpu": 2e-6, "cuda": 30e-6}
"""How much of a copy's time may be the cost of calling it, which a kernel may undercut."""


def cached(time_a_pair: Callable[[], tuple[float, float] | None]) -> str:
    """What shows that the backend keeps its answers, or some of them; or nothing.

    `time_a_pair` gives the seconds of a call on values that are all new, and of one on known
    values; or None if the backend fails. No key that is made of values can skip that change.
    """
    ratios: list[float] = []
    while len(ratios) < _PAIRS:
        if (pair := time_a_pair()) is None:
            return ""
        ratios.append(pair[0] / pair[1])
        if sum(ratio <= _SLOWER for ratio in ratios) > _EXCEPTIONS:
            return ""
    factor = statistics.median(ratios)
    return f"it takes {factor:.2f} times as long on new values, so it keeps its answers"


def unbelievable(seconds: Sequence[float], copy_seconds: Sequence[float], device: str) -> str:
    """Why a time is too short to be true, or nothing. The copy's best round is the measure."""
    own, copy = statistics.median(seconds), min(copy_seconds, default=0.0)
    if _FAR_UNDER * own + _CALL_SECONDS[device] >= copy:
        return ""
    return (
        f"its time is not believed: it is 1/{copy / own:.0f} of that of a plain copy of as many "
        "bytes, so it skips work, or uses more threads than it was given"
    )
