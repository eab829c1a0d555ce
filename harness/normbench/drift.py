"""How much a backend's time changed between two runs, less the machine's drift. Pure functions.

A control is something that both runs timed on the same case and that did not change. Each one
gives a reading: the change in the backend's time relative to the control's. Code bound by
arithmetic and code bound by memory drift differently, and nothing says which control a backend
resembles, so the interval spans all readings. docs/compare.md gives the method in full.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from normbench.records import Row
from normbench.timing.statistics import PLACEMENT

COPY = "the copy"
BRIEF_COPY_US = 1.0
"""A shorter copy times little but the call, and moves by tens of percent between processes."""
VAGUE = 3
"""A reading with this many times the spread of the best one is set aside."""
UNREST = 0.5
"""Rounds that spread this far count double: a busy machine moves more between runs than in one."""
SAME_CODE = 2
"""A backend whose source and libraries are the same must move this many times the noise."""
OTHER_HARDWARE, OTHER_HARDWARE_ALONE = 0.10, 0.40
"""What another processor adds to the margin, with a backend among the controls and without."""
_WIDEST = math.log(1e9)

Pair: TypeAlias = tuple[Row, Row]
"""One backend on one case, in the old run and in the new. Both rows are ok."""


@dataclass(frozen=True)
class Shift:
    """The new time over the old."""

    value: float
    low: float
    high: float
    controls: tuple[str, ...]
    has_peer: bool
    """Whether a backend is among the controls."""


@dataclass(frozen=True)
class _Log:
    """A logarithm, and the half width of its 95% interval from the rounds alone."""

    value: float
    spread: float

    @classmethod
    def of(cls, value: float | None, low: float | None, high: float | None) -> _Log | None:
        if not (value and low and high):
            return None
        half = math.log(high / low) / 2
        return cls(math.log(value), math.sqrt(max(half**2 - PLACEMENT**2, 0.0)))

    def __sub__(self, other: _Log) -> _Log:
        return _Log(self.value - other.value, math.hypot(self.spread, other.spread))


def _time(row: Row) -> _Log:
    found = _Log.of(row.median_us, row.median_low_us, row.median_high_us)
    assert found, "store.load refuses an ok row without times"
    return found


def _over_peer(row: Row, peer: Row) -> _Log:
    """Speed-ups are paired by round, so they are the better measure if the machine wavered."""
    apart = _time(row) - _time(peer)
    own, other = (_Log.of(r.speedup, r.speedup_low, r.speedup_high) for r in (row, peer))
    paired = other - own if own and other else apart
    agrees = abs(paired.value - apart.value) <= apart.spread + PLACEMENT
    return paired if agrees and paired.spread < apart.spread else apart


def _over_copy(row: Row) -> _Log | None:
    copy = _Log.of(row.copy_us, row.copy_low_us, row.copy_high_us)
    return copy and _time(row) - copy


def shift(
    pair: Pair, peers: Mapping[str, Pair], among: int, same_code: bool, same_hardware: bool
) -> Shift:
    """The interval holds for `among` results at once, so that a large sweep is no more alarming."""
    old, new = pair
    clock = _time(new) - _time(old)
    readings = {name: _over_peer(new, b) - _over_peer(old, a) for name, (a, b) in peers.items()}
    eligible = list(readings)
    if (before := _over_copy(old)) and (after := _over_copy(new)):
        readings[COPY] = after - before
        if not peers or min(old.copy_us or 0, new.copy_us or 0) >= BRIEF_COPY_US:
            eligible.append(COPY)
    best = min((readings[name].spread for name in eligible), default=clock.spread)
    controls = tuple(n for n in eligible if readings[n].spread <= VAGUE * max(best, PLACEMENT))
    values = [readings[name].value for name in controls] or [clock.value]
    if len(controls) == 1 or COPY not in controls:
        # Controls of one sort may have drifted alone, so the closest other opinion counts too.
        others = [clock, *(reading for name, reading in readings.items() if name not in controls)]
        values.append(min((other.value for other in others), key=lambda v: abs(v - values[0])))
    of_peers = [readings[name].value for name in controls if name in peers]
    alike = of_peers if len(of_peers) > 1 else values
    margin = math.hypot(
        _noise(best, max(alike) - min(alike), among) * (SAME_CODE if same_code else 1),
        PLACEMENT * math.sqrt(2),
        0 if same_hardware else OTHER_HARDWARE if of_peers else OTHER_HARDWARE_ALONE,
    )
    logs = statistics.median(values), min(values) - margin, max(values) + margin
    value, low, high = (math.exp(min(max(log, -_WIDEST), _WIDEST)) for log in logs)
    return Shift(value, low, high, controls, bool(of_peers))


def _noise(spread: float, disagreement: float, among: int) -> float:
    """A backend can stray as far beyond the controls as they do from one another."""
    widening = statistics.NormalDist().inv_cdf(1 - 0.025 / among) / 1.96
    return math.hypot(widening * spread * (1 + spread / UNREST), disagreement)
