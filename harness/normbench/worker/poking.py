"""Changes single elements of a timed case, which a cache key made from a sample does not see."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from normbench.inputs import Inputs
from normbench.worker.messages import Results
from normbench.worker.stage import Stage
from normops.ops import PARAMETERS, Array


class PokedRow:
    """One row of the staged calls, chosen at random, with a copy of its values on the host."""

    def __init__(self, stage: Stage, rng: np.random.Generator) -> None:
        self.stage, self.rng = stage, rng
        *leading, self.width = stage.calls[0].x.shape
        self.index = tuple(self._inside(size) for size in leading)
        self.values = {
            name: (array if name in PARAMETERS else array[self.index]).copy()
            for call in stage.calls
            for name, array in call.arrays.items()
        }
        # x forward and dy backward, which every element of y or dx depends on.
        self.poked = {
            call.op.inputs[0]: own for call, own in zip(stage.calls, stage.operands, strict=True)
        }

    def _inside(self, size: int) -> int:
        """An index away from both ends, where samples are most often taken."""
        margin = (size + 1) // 4
        return int(self.rng.integers(margin, size - margin))

    def write(self, anew: bool) -> None:
        """Write one element: with a value far from its own, or with the one that it has."""
        column = self._inside(self.width)
        for name, operands in self.poked.items():
            row = self.values[name]
            if anew:
                finite = np.nan_to_num(row.astype(np.float64), posinf=0, neginf=0)
                size = (np.abs(finite).max() or 1) * self.rng.uniform(0.5, 1)
                row[column] = -size if row[column] > 0 else size
            operands[name][(*self.index, column)] = float(row[column])

    def among(self, results: Sequence[Results]) -> list[tuple[Inputs, Array]]:
        """For each call, the call on this row alone, and this row of its first result."""
        found = []
        for call, (first, *_) in zip(self.stage.calls, results, strict=True):
            whole = isinstance(first, np.ndarray) and first.shape == call.x.shape
            row = first[self.index].copy() if whole else np.full(self.width, np.nan)
            found.append((Inputs.of(call.op, self.values, call.eps), row))
        return found
