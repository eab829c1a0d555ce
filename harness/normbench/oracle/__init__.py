"""The right answers and their error scales, a block of rows at a time.

It shares no code with any backend. docs/accuracy.md derives the bounds.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from normbench.oracle.numbers import Number, Plain, system_for
from normops.ops import Array, Op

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


def _tight_units(dtype: Array) -> int:
    """The most units of error that the grade `tight` allows."""
    return 1 if dtype.itemsize == 2 else 4


def as_rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def expect(op: Op, operands: Mapping[str, Array], eps: float) -> Iterator[Expected]:
    """Every element of every result. The caller silences floating-point warnings."""
    arrays = {name: as_rows(a) for name, a in operands.items() if a is not None}
    count, width = arrays["x"].shape
    step = max(1, _BLOCK // max(1, width))
    blocks = [slice(start, start + step) for start in range(0, count if width else 0, step)]
    system: Number = Plain
    if any(array.dtype == np.float64 for array in arrays.values()):
        parts = (a[rows].astype(np.float64) for a in arrays.values() for rows in blocks)
        system = system_for(parts, eps)
    formulas = _forward if op.direction == "forward" else _backward
    return formulas(op, arrays, blocks, _Rows(system, op, arrays, eps))


@dataclass(frozen=True)
class _Standardised:
    xhat: Number
    rstd: Number
    rms: Number
    """Of xhat."""
    drift: Array
    """How far rounding the mean may move xhat."""


class _Rows:
    """Arithmetic along the rows of one call."""

    def __init__(self, system: Number, op: Op, arrays: Mapping[str, Array], eps: float) -> None:
        x = arrays["x"]
        self.lift, self.centred, self.eps = system.of, op.centred, system.of(eps)
        self.one, root = system.of(1.0), system.of(float(x.shape[1])).inverse_root()
        self.per_element = root * root
        self.precision = float(np.finfo(np.float64 if x.dtype == np.float64 else np.float32).eps)
        self.slack = (8 + 2 * math.sqrt(x.shape[1])) * self.precision
        narrow = op.direction == "backward" and x.itemsize == arrays.get("gamma", x).itemsize == 2
        self.saving = float(ml_dtypes.finfo(x.dtype).eps) / 2 if narrow else 0.0
        """What it costs to save the mean for backward in the 16 bits of all the operands."""

    def mean(self, values: Number) -> Number:
        return values.sum(1) * self.per_element

    def root(self, square: Number) -> Number:
        """The square root, which is zero at zero."""
        return square * (square + self.lift((square.high == 0) * 1.0)).inverse_root()

    def standardise(self, block: Array) -> _Standardised:
        x = self.lift(block)
        if self.centred:
            # Measured from the first element, no offset costs any precision.
            first = x[:, :1]
            x = x - first
            rest = self.mean(x)
            x, mean = x - rest, first + rest
        variance = self.mean(x * x)
        rstd = (variance + self.eps).inverse_root()
        xhat, drift = x * rstd, 0.0
        if self.centred:
            most = 0.25 * np.maximum(xhat.times_roughly(self.one), 1)
            drift = np.minimum((self.slack + self.saving) * mean.times_roughly(rstd), most)
        return _Standardised(xhat, rstd, self.root(variance) * rstd, drift)

    def graded(
        self, output: str, rows: slice, value: Number, scale: Array, drift: Array, dtype: Array
    ) -> Expected:
        limits = ml_dtypes.finfo(dtype)
        scale = np.fmax(scale, float(limits.smallest_normal))
        unit = float(limits.eps) * scale
        stable = 2 * unit + self.slack * scale + drift
        nearest, remainder = value.floats()
        return Expected(output, rows, nearest, remainder, unit, _tight_units(dtype) * unit, stable)


def _size(factor: Number, values: Number, rms: Number) -> Array:
    """|factor| * max(|values|, rms)."""
    return np.fmax(factor.times_roughly(values), factor.times_roughly(rms))


def _forward(
    op: Op, arrays: Mapping[str, Array], blocks: list[slice], along: _Rows
) -> Iterator[Expected]:
    dtype = arrays["x"].dtype
    gamma, beta = along.lift(arrays.get("gamma", 1.0)), along.lift(arrays.get("beta", 0.0))
    gamma_size, beta_size = gamma.times_roughly(along.one), beta.times_roughly(along.one)
    for rows in blocks:
        x = arrays["x"][rows]
        if op.fused:
            x = rounded_sum(x, arrays["residual"][rows])
            zero = np.zeros(x.shape)
            yield Expected("sum", rows, x.astype(np.float64), None, zero, zero, zero)
        row = along.standardise(x)
        scale = _size(gamma, row.xhat, row.rms) + beta_size
        yield along.graded("y", rows, gamma * row.xhat + beta, scale, gamma_size * row.drift, dtype)


def rounded_sum(x: Array, residual: Array) -> Array:
    """x + residual in their dtype. float64 is wide enough that rounding twice does no harm."""
    return (x.astype(np.float64) + residual.astype(np.float64)).astype(x.dtype)


def _backward(
    op: Op, arrays: Mapping[str, Array], blocks: list[slice], along: _Rows
) -> Iterator[Expected]:
    x, gamma = arrays["x"], along.lift(arrays.get("gamma", 1.0))
    dgamma, dbeta = _Column(along, x), _Column(along, x)
    for rows in blocks:
        row, dy = along.standardise(x[rows]), along.lift(arrays["dy"][rows])
        drift = row.drift if x.shape[1] > 1 else 0.0  # The mean of one value is exact.
        g = dy * gamma
        inner = g - row.xhat * along.mean(g * row.xhat)
        dx = (inner - along.mean(g) if op.centred else inner) * row.rstd
        h = _size(along.one, row.xhat, row.rms)
        scale = _size(row.rstd, g, along.root(along.mean(g * g))) * (1 + h)
        dx_drift = np.where(drift == 0, 0, scale * np.minimum(drift, 0.25))
        if "dresidual" in arrays:
            dresidual = along.lift(arrays["dresidual"][rows])
            dx, scale = dx + dresidual, scale + dresidual.times_roughly(along.one)
        yield along.graded("dx", rows, dx, scale, dx_drift, x.dtype)
        dy_size = dy.times_roughly(along.one)
        dgamma.add(dy * row.xhat, _size(dy, row.xhat, row.rms), dy_size * drift)
        dbeta.add(dy, dy_size, np.zeros((1, 1)))
    for output, column in zip(op.outputs[1:], (dgamma, dbeta), strict=False):
        yield column.graded(output, arrays.get("gamma", x).dtype)


class _Column:
    """A sum over all rows, with the sizes that bound its error."""

    def __init__(self, along: _Rows, x: Array) -> None:
        self.along, self.x = along, x
        self.total = along.lift(np.zeros((1, x.shape[1])))
        self.size, self.squares, self.drift = np.zeros((3, 1, x.shape[1]))

    def add(self, terms: Number, sizes: Array, drift: Array) -> None:
        self.total += terms.sum(0)
        self.size += sizes.sum(0)
        self.drift += drift.sum(0)
        if self.x.itemsize == 2:
            self.squares += (sizes * sizes).sum(0)

    def graded(self, output: str, dtype: Array) -> Expected:
        value, remainder = self.total.floats()
        limits, precision = ml_dtypes.finfo(dtype), self.along.precision
        own = float(limits.eps) * np.fmax(np.abs(value), float(limits.smallest_normal))
        tight = own + 4 * precision * np.nan_to_num(self.size, posinf=np.inf)
        slack = self.along.slack + 2 * math.sqrt(len(self.x)) * precision
        # Terms and sums may pass through x's 16 bits, until that swamps a sum of random signs.
        narrow = 3 * float(ml_dtypes.finfo(self.x.dtype).eps) * self.size
        stable = 2 * own + slack * self.size + np.fmin(narrow, np.sqrt(self.squares)) + self.drift
        unit = np.fmax(tight / _tight_units(dtype), math.ulp(0))
        return Expected(output, slice(0, 1), value, remainder, unit, tight, stable)
