"""The right answers and their error scales, a block of rows at a time.

It shares no code with any backend. docs/accuracy.md derives the bounds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from normbench.cases.inputs import signs_of_copies
from normbench.oracle.numbers import Number, Plain, system_for
from normops.arrays import Array, finfo
from normops.operations import Op

_BLOCK = 1 << 14


@dataclass(frozen=True)
class Expected:
    """Some rows of one result. dgamma and dbeta count as one row."""

    output: str
    rows: slice
    value: Array
    remainder: Array
    """What the float64 `value` leaves over, or None."""
    unit: Array
    tight: Array
    stable: Array
    """The largest error that an honest kernel makes."""
    from_mean: Array
    """The part of `stable` that allows for rounding the mean."""
    coarse: Array
    """`stable`, plus what it costs to hold sums over rows or a saved mean in 16 bits."""
    may_be_nan: Array = False
    """For each row: whether NaN throughout is right too, because an operand holds infinity."""
    first_column: int = 0
    """A very wide row of y comes in strips, so that the work stays in the cache."""

    @property
    def place(self) -> tuple[slice, slice]:
        return self.rows, slice(self.first_column, self.first_column + self.value.shape[1])


def _tight_units(dtype: Array) -> int:
    """The most units of error that the grade `tight` allows."""
    return 1 if dtype.itemsize == 2 else 4


def as_rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def expect(
    op: Op, operands: Mapping[str, Array], eps: float, round_sum: bool = True, repeats: int = 1
) -> Iterator[Expected]:
    """Every element of every result, for operands whose rows are along the last axis.

    The caller silences floating-point warnings.
    `round_sum` is whether a fused operation rounds x + residual before it normalises it.
    `repeats` is how often the middle entry of the first axis counts in dgamma and dbeta.
    """
    arrays = {name: as_rows(a) for name, a in operands.items() if a is not None}
    count, width = arrays["x"].shape
    step = max(1, _BLOCK // max(1, width))
    blocks = [slice(start, start + step) for start in range(0, count if width else 0, step)]
    system: Number = Plain
    if any(array.dtype == np.float64 for array in arrays.values()):
        parts = (a[rows].astype(np.float64) for a in arrays.values() for rows in blocks)
        system = system_for(itertools.chain([np.float64(op.offset)], parts), eps)
    along = _Rows(system, op, arrays, eps)
    if op.direction == "forward":
        return _forward(op, arrays, blocks, along, round_sum)
    return _backward(op, arrays, blocks, along, _weights(operands["x"].shape, repeats))


def _weights(shape: tuple[int, ...], repeats: int) -> Array:
    """For each row: the sum of its copies' signs, and their number."""
    weights = np.ones((2, *shape[:-1]))
    if repeats > 1:
        weights[0, shape[0] // 2], weights[1, shape[0] // 2] = (
            signs_of_copies(repeats).sum(),
            repeats,
        )
    return weights.reshape(2, math.prod(shape[:-1]), 1)


@dataclass(frozen=True)
class _Statistics:
    deviation: Number
    rstd: Number
    rms: Number
    """Of xhat."""
    mean_size: Array
    """|mean| * rstd, or None where no mean is subtracted."""


class _Rows:
    """Arithmetic along the rows of one call."""

    def __init__(self, system: Number, op: Op, arrays: Mapping[str, Array], eps: float) -> None:
        x = arrays["x"]
        self.lift, self.centred, self.eps = system.of, op.centred, system.of(eps)
        self.offset = op.offset
        self.one, root = system.of(1.0), system.of(float(x.shape[1])).inverse_root()
        self.per_element = root * root
        self.precision = float(np.finfo(np.float64 if x.dtype == np.float64 else np.float32).eps)
        self.slack = (8 + 2 * math.sqrt(x.shape[1])) * self.precision
        narrow = op.direction == "backward" and x.itemsize == arrays.get("gamma", x).itemsize == 2
        self.saving = float(finfo(x.dtype).eps) / 2 if narrow else 0.0
        """What it costs to save the mean for backward in the 16 bits of all the operands."""

    def scale(self, gamma: Array | None) -> Number:
        """offset + gamma, and 1 without gamma."""
        if gamma is None:
            return self.one
        return self.lift(gamma) + self.lift(self.offset) if self.offset else self.lift(gamma)

    def mean(self, values: Number) -> Number:
        return values.sum(1) * self.per_element

    def root(self, square: Number) -> Number:
        """The square root, which is zero at zero."""
        return square * (square + self.lift((square.high == 0) * 1.0)).inverse_root()

    def statistics(self, x: Number) -> _Statistics:
        if self.centred:
            # Measured from the first element, no offset costs any precision.
            first = x[:, :1]
            x = x - first
            rest = self.mean(x)
            x, mean = x - rest, first + rest
        variance = self.mean(x * x)
        rstd = (variance + self.eps).inverse_root()
        mean_size = mean.times_roughly(rstd) if self.centred else None
        return _Statistics(x, rstd, self.root(variance) * rstd, mean_size)

    def mean_error(self, row: _Statistics, xhat: Number, precision: float) -> Array:
        """How far a mean that is known to this precision may move xhat."""
        if row.mean_size is None:
            return 0.0
        most = 0.25 * np.maximum(xhat.times_roughly(self.one), 1)
        return np.minimum(precision * row.mean_size, most)

    def graded(
        self, output: str, rows: slice, value: Number, scale: Array, from_mean: Array, dtype: Array
    ) -> Expected:
        limits = finfo(dtype)
        scale = np.fmax(scale, float(limits.smallest_normal))
        unit = float(limits.eps) * scale
        stable = 2 * unit + self.slack * scale + from_mean
        nearest, remainder = value.floats()
        tight = _tight_units(dtype) * unit
        return Expected(output, rows, nearest, remainder, unit, tight, stable, from_mean, stable)


def _size(factor: Number, values: Number, rms: Number) -> Array:
    """|factor| * max(|values|, rms)."""
    return np.fmax(factor.times_roughly(values), factor.times_roughly(rms))


def _holds_infinity(block: Array) -> Array:
    return np.isinf(block).any(1, keepdims=True)


def _forward(
    op: Op, arrays: Mapping[str, Array], blocks: list[slice], along: _Rows, round_sum: bool
) -> Iterator[Expected]:
    dtype, width = arrays["x"].dtype, arrays["x"].shape[1]
    gammas, betas = arrays.get("gamma"), np.broadcast_to(arrays.get("beta", 0.0), (1, width))
    for rows in blocks:
        x = along.lift(arrays["x"][rows])
        if op.fused:
            residual = arrays["residual"][rows]
            total = rounded_sum(arrays["x"][rows], residual).astype(np.float64)
            zero = np.zeros(total.shape)
            yield Expected("sum", rows, total, None, zero, zero, zero, zero, zero)
            x = along.lift(total) if round_sum else x + along.lift(residual)
        row, infinite = along.statistics(x), _holds_infinity(x.high)
        for start in range(0, width, _BLOCK):
            strip = slice(None), slice(start, start + _BLOCK)
            xhat = row.deviation[strip] * row.rstd
            gamma = along.scale(None if gammas is None else gammas[strip])
            beta = along.lift(betas[strip])
            scale = _size(gamma, xhat, row.rms) + beta.times_roughly(along.one)
            from_mean = gamma.times_roughly(along.one) * along.mean_error(row, xhat, along.slack)
            y = along.graded("y", rows, gamma * xhat + beta, scale, from_mean, dtype)
            yield replace(y, may_be_nan=infinite, first_column=start)


def rounded_sum(x: Array, residual: Array) -> Array:
    """x + residual in the residual's dtype. Rounding to float64 first does no harm."""
    return (x.astype(np.float64) + residual.astype(np.float64)).astype(residual.dtype)


def _backward(
    op: Op, arrays: Mapping[str, Array], blocks: list[slice], along: _Rows, weights: Array
) -> Iterator[Expected]:
    x, gamma = arrays["x"], along.scale(arrays.get("gamma"))
    dgamma, dbeta = _Column(along, x), _Column(along, x)
    for rows in blocks:
        values, dy = along.lift(x[rows]), along.lift(arrays["dy"][rows])
        row, infinite = along.statistics(values), _holds_infinity(values.high)
        xhat, from_means = row.deviation * row.rstd, [0.0, 0.0]
        if x.shape[1] > 1:  # The mean of one value is exact.
            from_means = [
                along.mean_error(row, xhat, along.slack + saved) for saved in (0, along.saving)
            ]
        g = dy * gamma
        inner = g - xhat * along.mean(g * xhat)
        dx = (inner - along.mean(g) if op.centred else inner) * row.rstd
        h = _size(along.one, xhat, row.rms)
        scale = _size(row.rstd, g, along.root(along.mean(g * g))) * (1 + h)
        from_mean, coarse_from_mean = (
            np.where(d == 0, 0, scale * np.minimum(d, 0.25)) for d in from_means
        )
        if "dresidual" in arrays:
            dresidual = along.lift(arrays["dresidual"][rows])
            dx, scale = dx + dresidual, scale + dresidual.times_roughly(along.one)
        found = along.graded("dx", rows, dx, scale, from_mean, x.dtype)
        coarse = np.fmax(found.stable, found.stable + (coarse_from_mean - from_mean))
        yield replace(found, coarse=coarse, may_be_nan=infinite | _holds_infinity(dy.high))
        dy_size = dy.times_roughly(along.one)
        net, copies = weights[:, rows]
        summed = dy * along.lift(net) if (copies > 1).any() else dy
        dgamma.add(summed * xhat, _size(dy, xhat, row.rms), copies)
        dgamma.from_mean += (copies * dy_size * from_means[0]).sum(0)
        dgamma.coarse_from_mean += (copies * dy_size * from_means[1]).sum(0)
        dgamma.may_be_nan |= bool(infinite.any())  # A row of NaN in xhat reaches every column.
        dbeta.add(summed, dy_size, copies)
    for output, column in zip(op.outputs[1:], (dgamma, dbeta), strict=False):
        yield column.graded(output, arrays.get("gamma", x).dtype)


class _Column:
    """A sum over all rows, with the sizes that bound its error."""

    def __init__(self, along: _Rows, x: Array) -> None:
        self.along, self.x, self.may_be_nan, self.count = along, x, False, 0.0
        self.total = along.lift(np.zeros((1, x.shape[1])))
        self.size, self.squares, self.from_mean, self.coarse_from_mean = np.zeros(
            (4, 1, x.shape[1])
        )

    def add(self, terms: Number, sizes: Array, copies: Array) -> None:
        self.total += terms.sum(0)
        self.size += (copies * sizes).sum(0)
        self.count += float(copies.sum())
        if self.x.itemsize == 2:
            self.squares += (copies * sizes * sizes).sum(0)

    def graded(self, output: str, dtype: Array) -> Expected:
        value, remainder = self.total.floats()
        limits, precision = finfo(dtype), self.along.precision
        own = float(limits.eps) * np.fmax(np.abs(value), float(limits.smallest_normal))
        tight = own + 4 * precision * np.nan_to_num(self.size, posinf=np.inf)
        slack = self.along.slack + 2 * math.sqrt(self.count) * precision
        wide = 2 * own + slack * self.size
        # `typical` is the size of a sum of random signs. It is zero unless x has 16 bits.
        narrow, typical = float(finfo(self.x.dtype).eps), np.sqrt(self.squares)
        # Rounding each term to 16 bits is harmless. A running sum in 16 bits can swamp the result.
        stable = wide + 2 * narrow * typical + self.from_mean
        coarse = wide + np.fmin(3 * narrow * self.size, typical) + self.coarse_from_mean
        unit = np.fmax(tight / _tight_units(dtype), math.ulp(0))
        bounds = unit, tight, stable, self.from_mean, coarse
        return Expected(output, slice(0, 1), value, remainder, *bounds, self.may_be_nan)
