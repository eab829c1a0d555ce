"""Intervals for times and for their ratios. Pure functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

TRIM = 0.2
PLACEMENT = 0.03
"""Two processes that run the same code differ by up to this, however many rounds they run."""


@dataclass(frozen=True)
class Estimate:
    value: float
    spread: float
    """Half the width of its 95% interval on a log scale, from the rounds alone."""

    @property
    def low(self) -> float:
        return self.value / self._factor

    @property
    def high(self) -> float:
        return self.value * self._factor

    @property
    def _factor(self) -> float:
        return math.exp(math.hypot(self.spread, PLACEMENT))


def _trimmed(logs: Sequence[float]) -> Estimate:
    """Tukey and McLaughlin's interval for a trimmed mean, which disturbed rounds do not move."""
    values, count = np.sort(logs), len(logs)
    cut = int(TRIM * count)
    kept = values[cut : count - cut]
    deviation = np.clip(values, kept[0], kept[-1]).std(ddof=1)
    error = deviation * math.sqrt(count) / len(kept)
    return Estimate(math.exp(kept.mean()), float(stdtrit(len(kept) - 1, 0.975) * error))


def typical(seconds: Sequence[float]) -> Estimate:
    """The median round."""
    return Estimate(float(np.median(seconds)), _trimmed(list(map(math.log, seconds))).spread)


def ratio(top: Sequence[float], bottom: Sequence[float]) -> Estimate:
    """Of two backends' times, paired by round, over the rounds that both took part in."""
    return _trimmed([math.log(a / b) for a, b in zip(top, bottom, strict=False)])
