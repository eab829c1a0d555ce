"""Who runs when within one block of rounds."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

import numpy as np

from normbench.workers.messages import Round

MOST = 24
"""More rounds in the same processes would say less than another block does."""


def alternate(
    take_turn: Callable[[str], Round | None],
    names: Iterable[str],
    rng: np.random.Generator,
    seconds: float,
    suffice: Callable[[dict[str, list[Round]]], bool] = lambda samples: False,
) -> dict[str, list[Round]]:
    """Each one's rounds, for about that long. `take_turn` gives None for one that has failed.

    Rounds come in pairs, in a random order and its reverse, so that drift favours nobody.
    """
    samples: dict[str, list[Round]] = {name: [] for name in names}
    deadline, done = time.monotonic() + seconds, False
    while samples and not done:
        order = [list(samples)[i] for i in rng.permutation(len(samples))]
        for name in [*order, *reversed(order)]:
            if name in samples:
                if (found := take_turn(name)) is None:
                    del samples[name]
                else:
                    samples[name].append(found)
        enough = any(len(rounds) >= MOST for rounds in samples.values())
        done = enough or suffice(samples) or time.monotonic() >= deadline
    return samples
