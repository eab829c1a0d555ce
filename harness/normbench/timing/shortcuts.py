"""Catches a backend that was quick because it did not do the work."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from normbench.grading import judge_first
from normbench.worker.messages import Poke

_LEAST_POKES, _MOST_POKES = 3, 16
"""An honest call on new values is the slower one half the time, and never 16 times running."""
_SLOWER, _JITTER = 1.5, 2e-6
_FAR_UNDER = 4
"""A kernel that mostly reads can beat a copy, but not by this factor."""
_CALL_SECONDS = {"cpu": 2e-6, "cuda": 30e-6}
"""How much of a copy's time may be the cost of calling it, which a kernel may undercut."""


def cached(poke: Callable[[], Poke | None]) -> str:
    """What shows that the backend keeps its answers, or nothing. `poke` gives None if it fails.

    When one element changes, a key that skips it gives the old answer, and a key that sees it
    makes the call slow.
    """
    changed, unchanged = list[float](), list[float]()
    while len(changed) < _MOST_POKES:
        if (found := poke()) is None:
            return ""
        for step, row in found.rows:
            verdict = judge_first(step.op, step.arrays, step.eps, row)
            if verdict.grade == "wrong" and verdict.worst:
                seen = f"{verdict.worst.output} in that row is {verdict.worst.values}"
                return f"with one element of {step.op.inputs[0]} changed after it was timed, {seen}"
        changed.append(found.seconds)
        unchanged.append(found.seconds_unchanged)
        usual = statistics.median(unchanged)
        if len(changed) >= _LEAST_POKES and min(changed) <= _SLOWER * usual + _JITTER:
            return ""
    factor = statistics.median(changed) / usual
    return f"it takes {factor:.1f} times as long when one element is new, so it keeps its answers"


def unbelievable(seconds: Sequence[float], copy_seconds: Sequence[float], device: str) -> str:
    """Why a time is too short to be true, or nothing. The copy's best round is the measure."""
    own, copy = statistics.median(seconds), min(copy_seconds, default=0.0)
    if _FAR_UNDER * own + _CALL_SECONDS[device] >= copy:
        return ""
    return (
        f"its time is not believed: it is 1/{copy / own:.0f} of that of a plain copy of as many "
        "bytes, so it skips work, or uses more threads than it was given"
    )
