"""How much a backend's time changed between two runs, less the machine's drift. Pure functions.

The machine itself is faster in one run than in another. So a time is read against two things that
did not change and that were timed in the same rounds: a control, and the copy limit. They need not
drift alike. A backend is taken to drift as the one that its time is nearer to:

    w         = (control - backend) / (control - copy) in the old run, kept between 0 and 1
    yardstick = control ** (1 - w) * copy ** w
    change    = (backend / yardstick in the new run) / (backend / yardstick in the old run)

The two runs' intervals add as independent errors. Without a control, the interval spans the change
on the clock and the change against the copy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from normbench.records.results import Row
from normbench.timing.statistics import Estimate

Pair: TypeAlias = tuple[Row, Row]
"""One backend on one case, in the old run and in the new. Both rows are ok."""


@dataclass(frozen=True)
class Shift:
    """The new time over the old, with its 95% interval."""

    value: float
    low: float
    high: float


def _estimate(value: float | None, low: float | None, high: float | None) -> Estimate | None:
    return Estimate(value, math.log(high / low) / 2) if value and low and high else None


def _over(a: Estimate | None, b: Estimate | None) -> Estimate | None:
    return Estimate(a.value / b.value, math.hypot(a.spread, b.spread)) if a and b else None


def _time(row: Row) -> Estimate | None:
    return _estimate(row.median_us, row.median_low_us, row.median_high_us)


def _over_control(row: Row, control: Row) -> Estimate | None:
    """Both speed-ups refer to one baseline."""
    own, other = (_estimate(r.speedup, r.speedup_low, r.speedup_high) for r in (row, control))
    return _over(other, own)


def _over_copy(row: Row) -> Estimate | None:
    """Format 1 has no interval for the ratio, so there the two times' intervals are added."""
    share = _estimate(row.copy_share, row.copy_share_low, row.copy_share_high)
    copy = _estimate(row.copy_us, row.copy_low_us, row.copy_high_us)
    return _over(Estimate(1, 0), share) or _over(_time(row), copy)


def _copy_weight(row: Row, control: Row) -> float:
    own, controls = _over_copy(row), _over_copy(control)
    if not (own and controls and controls.value > 1):
        return 0.0
    return min(1.0, max(0.0, (controls.value - own.value) / (controls.value - 1)))


def _over_yardstick(row: Row, control: Row, w: float) -> Estimate | None:
    a, b, between = _over_control(row, control), _over_copy(row), _over_copy(control)
    if not (a and b and between):
        return a
    # The variance of (1 - w) * a + w * b. That of a - b gives their covariance.
    variance = (1 - w) * a.spread**2 + w * b.spread**2 - w * (1 - w) * between.spread**2
    return Estimate(a.value ** (1 - w) * b.value**w, math.sqrt(abs(variance)))


def shift(pair: Pair, control: Pair | None) -> Shift | None:
    """None if a row has no time."""
    old, new = pair
    readings = [_over(_time(new), _time(old)), _over(_over_copy(new), _over_copy(old))]
    if control:
        w = _copy_weight(old, control[0])
        readings = [_over(_over_yardstick(new, control[1], w), _over_yardstick(old, control[0], w))]
    if not (found := [reading for reading in readings if reading]):
        return None
    return Shift(found[0].value, min(r.low for r in found), max(r.high for r in found))
