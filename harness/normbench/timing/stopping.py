"""After each block of rounds: who runs in the next one, if anyone. Pure functions."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from normbench.timing.statistics import Estimate, ratio

LEAST, USUAL = 3, 6
"""Blocks: whatever the budget, and before a narrow interval is reason to stop."""
BLOCKS_IN_BUDGET = 10
_SHORT_BLOCK_SECONDS = 0.3
FAR_BEHIND = 3
"""A backend that is surely this many times slower than the baseline is timed no further."""
FAR_APART, _FEW_ROUNDS = 1.1, 8
"""A quick run ends once one backend surely takes this many times as long as the other."""
PATIENCE = 10
"""How many budgets a gate may spend on a case that it cannot decide."""


@dataclass(frozen=True)
class Rule:
    budget: float
    precision: float
    baselines: Sequence[str] = ()
    earlier: Mapping[str, str] = field(default_factory=dict)
    """For each backend that is held against an earlier revision: the name of that."""
    limit: float | None = None
    """The ratio of their times above which a gate fails."""
    quick: bool = False
    """Whether to stop early if the backends are far apart."""

    @property
    def block_seconds(self) -> float:
        """A small budget gets fewer blocks, since each costs a first call in every process."""
        return max(self.budget / BLOCKS_IN_BUDGET, min(_SHORT_BLOCK_SECONDS, self.budget / LEAST))

    def ends_block(self, seconds: Sequence[Sequence[float]]) -> bool:
        """Whether each backend's rounds so far are enough, though the block has time left."""
        if not self.quick or min(map(len, seconds), default=0) < _FEW_ROUNDS:
            return False
        ordered = sorted(seconds, key=min)
        return all(min(b) > FAR_APART * max(a) for a, b in itertools.pairwise(ordered))

    def next_backends(
        self, seconds: Mapping[str, Sequence[float]], blocks: Sequence[int], spent: float
    ) -> list[str]:
        """`seconds` has the rounds of those that ran in the last block."""
        if len(blocks) < LEAST:
            return list(seconds)

        def between(a: str, b: str) -> Estimate:
            return ratio(seconds[a], seconds[b], blocks)

        pairs = [pair for pair in self.earlier.items() if set(pair) <= set(seconds)]
        if self.limit is not None and pairs:
            undecided = any(
                between(*pair).low <= self.limit < between(*pair).high for pair in pairs
            )
            return list(seconds) if undecided and spent < PATIENCE * self.budget else []
        runners = list(seconds)
        if timed := [name for name in self.baselines if name in seconds]:
            pace = min(timed, key=lambda name: statistics.median(seconds[name]))
            runners = [name for name in runners if between(name, pace).low <= FAR_BEHIND]
        spreads = [between(*pair).spread for pair in itertools.combinations(runners, 2)]
        settled = len(blocks) >= USUAL and max(spreads, default=0) <= self.precision
        if self.quick and all(
            max(between(a, b).low, between(b, a).low) > FAR_APART
            for a, b in itertools.combinations(runners, 2)
        ):
            return []
        return [] if settled or spent + self.block_seconds / 2 > self.budget else runners
