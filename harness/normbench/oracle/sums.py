"""The sums that a norm takes along its rows and down its columns, with their errors' bounds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from normbench.oracle.expected import Expected, tight_units
from normbench.oracle.numbers import Number
from normops.arrays import Array, accumulator, finfo
from normops.operations import Op


@dataclass(frozen=True)
class Statistics:
    deviation: Number
    rstd: Number
    rms: Number
    """Of xhat."""
    mean_size: Array
    """|mean| * rstd, or None where no mean is subtracted."""


class Rows:
    """Arithmetic along the rows of one call."""

    def __init__(self, system: Number, op: Op, arrays: Mapping[str, Array], eps: float) -> None:
        x = arrays["x"]
        self.lift, self.centred, self.eps = system.of, op.centred, system.of(eps)
        self.offset, self.exp = op.offset, system.exp
        self.one, root = system.of(1.0), system.of(float(x.shape[1])).inverse_root()
        self.per_element = root * root
        self.precision = float(np.finfo(np.float64 if x.dtype == np.float64 else np.float32).eps)
        self.slack = (8 + 2 * math.sqrt(x.shape[1])) * self.precision
        narrow = op.direction == "backward" and x.itemsize == arrays.get("gamma", x).itemsize == 2
        self.saving = float(finfo(x.dtype).eps) / 2 if narrow else 0.0
        """What it costs to save the mean for backward in the 16 bits of all the operands."""

        self.rounding, self.has_float64 = (
            float(finfo(x.dtype).eps),
            any(array.dtype == np.float64 for array in arrays.values()),
        )
        self.least_normal = float(finfo(accumulator(x.dtype.name)).smallest_normal)
        self.flushed = max(self.least_normal, float(finfo(x.dtype).smallest_subnormal))
        """What a step may lose near zero: in a subnormal of x's dtype, or by flushing its own."""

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

    def statistics(self, x: Number) -> Statistics:
        if self.centred:
            # Measured from the first element, no offset costs any precision.
            first = x[:, :1]
            x = x - first
            rest = self.mean(x)
            x, mean = x - rest, first + rest
        variance = self.mean(x * x)
        rstd = (variance + self.eps).inverse_root()
        mean_size = mean.times_roughly(rstd) if self.centred else None
        return Statistics(x, rstd, self.root(variance) * rstd, mean_size)

    def mean_error(self, row: Statistics, xhat: Number, precision: float) -> Array:
        """How far a mean that is known to this precision may move xhat."""
        if row.mean_size is None:
            return 0.0
        most = 0.25 * np.maximum(xhat.times_roughly(self.one), 1)
        return np.minimum(precision * row.mean_size, most)

    def graded(
        self,
        output: str,
        rows: slice,
        value: Number,
        scale: Array,
        from_mean: Array,
        dtype: Array,
        spare: Array = 0.0,
    ) -> Expected:
        """`spare` is what the roundings of a gate or a modulation add to an honest error."""
        limits = finfo(dtype)
        scale = np.fmax(scale, float(limits.smallest_normal))
        unit = float(limits.eps) * scale
        stable = 2 * unit + self.slack * scale + from_mean + spare
        nearest, remainder = value.floats()
        tight = tight_units(dtype) * unit
        return Expected(output, rows, nearest, remainder, unit, tight, stable, from_mean, stable)


def size(factor: Number, values: Number, rms: Number) -> Array:
    """|factor| * max(|values|, rms)."""
    return np.fmax(factor.times_roughly(values), factor.times_roughly(rms))


def holds_infinity(block: Array) -> Array:
    return np.isinf(block).any(1, keepdims=True)


class Column:
    """A sum over all rows, with the sizes that bound its error."""

    def __init__(self, along: Rows, x: Array, width: int) -> None:
        self.along, self.x, self.may_be_nan, self.count = along, x, False, 0.0
        self.total = along.lift(np.zeros((1, width)))
        self.size, self.squares, self.from_mean, self.coarse_from_mean = np.zeros((4, 1, width))
        self.spare = np.zeros((1, width))

    def allow(self, errors: Array, copies: Array) -> None:
        """For errors of these sizes in the terms, with random signs."""
        self.spare = np.hypot(self.spare, np.hypot.reduce(np.sqrt(copies) * errors, axis=0))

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
        wide = 2 * own + slack * self.size + 2 * self.spare
        # `typical` is the size of a sum of random signs. It is zero unless x has 16 bits.
        narrow, typical = float(finfo(self.x.dtype).eps), np.sqrt(self.squares)
        # Rounding each term to 16 bits is harmless. A running sum in 16 bits can swamp the result.
        stable = wide + 2 * narrow * typical + self.from_mean
        coarse = wide + np.fmin(3 * narrow * self.size, typical) + self.coarse_from_mean
        unit = np.fmax(tight / tight_units(dtype), math.ulp(0))
        bounds = unit, tight, stable, self.from_mean, coarse
        return Expected(output, slice(0, 1), value, remainder, *bounds, self.may_be_nan)
