"""Intervals for times and for their ratios. Pure functions.

Rounds come in blocks, and each block has processes of its own. Rounds of one block share their
luck with code layout and memory, so an interval counts each block as one observation.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

TRIM = 0.2


@dataclass(frozen=True)
class Estimate:
    value: float
    spread: float
    """Half the width of its 95% interval, on a log scale."""

    @property
    def low(self) -> float:
        return self.value / math.exp(self.spread)

    @property
    def high(self) -> float:
        return self.value * math.exp(self.spread)


def _trimmed(values: Sequence[float]) -> tuple[float, float]:
    """Tukey and McLaughlin's trimmed mean, and its standard error."""
    ordered, cut = np.sort(values), int(TRIM * len(values))
    kept = ordered[cut : len(values) - cut]
    deviation = np.clip(ordered, kept[0], kept[-1]).std(ddof=1)
    return float(kept.mean()), float(deviation * math.sqrt(len(values)) / len(kept))


def _split(logs: Sequence[float], blocks: Sequence[int]) -> Iterator[Sequence[float]]:
    for start, stop in itertools.pairwise([0, *itertools.accumulate(blocks)]):
        if stop <= len(logs):
            yield logs[start:stop]


def _estimate(logs: Sequence[float], blocks: Sequence[int]) -> Estimate:
    """The mean over blocks of each one's trimmed mean, which disturbed rounds do not move."""
    means, errors = np.transpose([_trimmed(block) for block in _split(logs, blocks)])
    # A few blocks can agree by chance. Adding a typical block's own error guards against that.
    deviation = math.hypot(means.std(ddof=1), float(np.median(errors)))
    spread = stdtrit(len(means) - 1, 0.975) * deviation / math.sqrt(len(means))
    return Estimate(math.exp(means.mean()), float(spread))


def typical(seconds: Sequence[float], blocks: Sequence[int]) -> Estimate:
    """The median round. `blocks` gives the number of rounds in each."""
    return Estimate(float(np.median(seconds)), _estimate(np.log(seconds).tolist(), blocks).spread)


def ratio(top: Sequence[float], bottom: Sequence[float], blocks: Sequence[int]) -> Estimate:
    """Of two backends' times, paired by round, over the blocks that both took part in."""
    return _estimate([math.log(a / b) for a, b in zip(top, bottom, strict=False)], blocks)
