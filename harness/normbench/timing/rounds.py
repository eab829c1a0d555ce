"""Who runs when, and when to stop."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from normbench.timing.statistics import ratio

LEAST, USUAL, MOST = 6, 20, 400
"""Rounds: whatever the budget, before an interval is believed, and at most."""
FAR_BEHIND, FAR_BEHIND_SPREAD = 3, 0.05
"""A backend this many times slower than the baseline stops once that is known this well,
or half the budget is spent."""


def alternate(
    take_turn: Callable[[str], float | None],
    names: Iterable[str],
    baselines: Sequence[str],
    rng: np.random.Generator,
    budget: float,
    precision: float,
) -> dict[str, list[float]]:
    """Each one's seconds per round. `take_turn` gives None for one that has failed.

    Rounds come in pairs, in a random order and its reverse, so that drift favours nobody.
    """
    samples: dict[str, list[float]] = {name: [] for name in names}
    active, count, spent = list(samples), 0, 0.0
    while active and count < MOST:
        order, start = [active[i] for i in rng.permutation(len(active))], time.monotonic()
        for name in [*order, *reversed(order)]:
            if name in active:
                if (seconds := take_turn(name)) is None:
                    active.remove(name)
                    del samples[name]
                else:
                    samples[name].append(seconds)
        spent += (time.monotonic() - start) * (count > 0)  # The first pair sets everything up.
        count += 2
        if count >= LEAST and active:
            vague = math.inf if 2 * spent >= budget else FAR_BEHIND_SPREAD
            active = _contenders({name: samples[name] for name in active}, baselines, vague)
            if spent >= budget or (count >= USUAL and _settled(samples, active, precision)):
                break
    return samples


def _contenders(
    samples: Mapping[str, list[float]], baselines: Sequence[str], vague: float
) -> list[str]:
    timed = [samples[name] for name in baselines if name in samples]
    if not timed:
        return list(samples)
    pace = min(timed, key=statistics.median)
    lags = {name: ratio(times, pace) for name, times in samples.items()}
    return [name for name, lag in lags.items() if lag.value <= FAR_BEHIND or lag.spread > vague]


def _settled(samples: Mapping[str, list[float]], active: list[str], precision: float) -> bool:
    return all(
        ratio(samples[a], samples[b]).spread <= precision
        for index, a in enumerate(active)
        for b in active[:index]
    )
