"""How much a backend's time changed between two runs, less the machine's drift. Pure functions.

The machine itself is faster in one run than in another. So a time is read against something that
did not change and that was timed in the same rounds: a control. The change is

    (backend / control in the new run) / (backend / control in the old run)

and the two runs' intervals add as independent errors. It is read twice: from the ratios paired by
round, and from the median times. They part if the machine changed during a run, and the interval
spans both. Without a control, the two readings are the clock and the ratio to the copy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from normbench.records import Row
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


def _paired(row: Row, control: Row) -> Estimate | None:
    """The row's time over the control's. Both speed-ups refer to one baseline."""
    own, other = (_estimate(r.speedup, r.speedup_low, r.speedup_high) for r in (row, control))
    return _over(other, own)


def _over_copy(row: Row) -> Estimate | None:
    return _over(_time(row), _estimate(row.copy_us, row.copy_low_us, row.copy_high_us))


def shift(pair: Pair, control: Pair | None) -> Shift | None:
    """None if a row has no time."""
    old, new = pair
    clock = _over(_time(new), _time(old))
    readings = [clock, _over(_over_copy(new), _over_copy(old))]
    if control:
        paired = _over(_paired(new, control[1]), _paired(old, control[0]))
        by_medians = _over(clock, _over(_time(control[1]), _time(control[0])))
        if paired and by_medians:  # The times' own intervals hold the drift that pairing removes.
            by_medians = Estimate(by_medians.value, paired.spread)
        readings = [paired, by_medians]
    if not (found := [reading for reading in readings if reading]):
        return None
    return Shift(found[0].value, min(r.low for r in found), max(r.high for r in found))
