"""Finds a rounding bias, such as truncation: errors that are each small, but all lean one way.

The operands must be random. On regular ones, such as equal rows, honest errors lean too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from normbench.cases.inputs import Inputs
from normbench.oracle.expected import Expected
from normbench.oracle.formulas import as_rows, expect
from normops.arrays import Array, finfo

LEAST_ROWS = 32
"""A row's results share its statistics, so it takes many rows to tell a bias from chance."""
_ENOUGH_ELEMENTS = 1 << 16
_LEAST_BIAS = 0.1
"""In steps between neighbouring numbers. Truncation has 0.5, and rounding to nearest has none."""
_STANDARD_ERRORS = 4
_ONE_SIDED = 0.9
"""Arithmetic in a result's own precision leans a little, but it errs on both sides."""


@dataclass(frozen=True)
class Bias:
    output: str
    way: str
    steps: float
    """The mean error, in steps between neighbouring numbers of the result's dtype."""

    def __str__(self) -> str:
        return f"{self.output} errs {self.way}, by {self.steps:.2f} of its last place on average"


@np.errstate(all="ignore")
def measure(step: Inputs, results: Sequence[Array]) -> Bias | None:
    """The largest bias in results that are otherwise right. Of many rows, the first are read."""
    op, count = step.op, math.prod(step.x.shape[:-1])
    if count < LEAST_ROWS or op.quantized:  # Any code but the nearest is wrong already.
        return None
    wanted = max(2 * LEAST_ROWS, _ENOUGH_ELEMENTS // step.x.shape[-1])
    outputs = dict(zip(op.outputs, map(as_rows, results), strict=True))
    blocks: dict[str, list[Array]] = {}
    for expected in expect(op, step.arrays, step.eps):
        if expected.rows.start >= wanted:
            break
        if expected.first_column:
            continue
        errors = _errors(outputs[expected.output][expected.place], expected)
        if op.operand(expected.output).per_column:  # Each column is a sample of its own.
            errors = errors.swapaxes(1, 2)
        blocks.setdefault(expected.output, []).append(errors)
    found = [
        bias
        for output, parts in blocks.items()
        for bias in _leanings(output, outputs[output].itemsize, *np.concatenate(parts, axis=1))
    ]
    return max(found, key=lambda bias: bias.steps, default=None)


def _errors(got: Array, expected: Expected) -> Array:
    """Each element's error in steps, and its sign. The sign is 0 where it tells nothing."""
    value, eps = expected.value, float(finfo(got.dtype).eps)
    spacing = np.ldexp(eps, np.frexp(value)[1] - 1)
    error = got.astype(np.float64) - value
    error = (error if expected.remainder is None else error - expected.remainder) / spacing
    # Where terms cancel, the result's last place is far below their rounding errors.
    telling = np.isfinite(error) & (8 * spacing >= expected.unit)
    return np.stack([np.where(telling, error.clip(-4, 4), 0), np.sign(value) * telling])


def _leanings(output: str, itemsize: int, errors: Array, signs: Array) -> Iterator[Bias]:
    """The ways in which the rows of `errors` lean by more than chance allows."""
    counts = np.count_nonzero(signs, axis=1)
    if np.count_nonzero(counts) < LEAST_ROWS:
        return
    for ways, signed in [
        (("toward zero", "away from zero"), errors * signs),
        (("downward", "upward"), errors),
    ]:
        by_row = signed.sum(1)[counts > 0] / counts[counts > 0]
        mean, chance = by_row.mean(), by_row.std(ddof=1) / math.sqrt(len(by_row))
        missed = np.sign(signed[np.abs(signed) > 0.5])  # These are not the nearest number.
        one_sided = missed.size and abs(missed.mean()) >= (_ONE_SIDED if itemsize > 2 else 0)
        if one_sided and abs(mean) > _LEAST_BIAS + _STANDARD_ERRORS * chance:
            yield Bias(output, ways[bool(mean > 0)], float(abs(mean)))
