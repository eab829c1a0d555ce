"""Three number systems with one interface, so that the oracle's formulas are written once.

`Plain` is float64, for narrower dtypes. `Pair` has twice its precision, for float64 itself.
`Ranged` adds an exponent that cannot overflow. All are the same on every platform.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from normops.arrays import Array

_ZERO_EXPONENT = -(1 << 24)
_COMFORTABLE = 2.0**100
_LN2_REST, _SIXTH_REST = 2.3190468138462996e-17, 9.25185853854297e-18
"""What float64 leaves over of these two numbers."""


@dataclass(frozen=True)
class Plain:
    high: Array

    @classmethod
    def of(cls, values: Array) -> Plain:
        return cls(np.asarray(values, np.float64, order="C"))

    @classmethod
    def exp(cls, powers: Array) -> Plain:
        return cls(np.exp(powers))

    def __getitem__(self, index: Any) -> Plain:
        return Plain(self.high[index])

    def reshape(self, *shape: int) -> Plain:
        return Plain(self.high.reshape(shape))

    def __add__(self, other: Plain) -> Plain:
        return Plain(self.high + other.high)

    def __sub__(self, other: Plain) -> Plain:
        return Plain(self.high - other.high)

    def __mul__(self, other: Plain) -> Plain:
        return Plain(self.high * other.high)

    def inverse_root(self) -> Plain:
        return Plain(1 / np.sqrt(self.high))

    def sum(self, axis: int) -> Plain:
        return Plain(self.high.sum(axis, keepdims=True))

    def times_roughly(self, other: Plain) -> Array:
        """The magnitude of the product, as float64."""
        return np.abs(self.high * other.high)

    def floats(self) -> tuple[Array, Array]:
        """The nearest float64, and what that leaves over."""
        return self.high, None


class _Extended:
    """What follows from addition, negation and indexing."""

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*(part[index] for part in vars(self).values()))

    def reshape(self, *shape: int) -> Self:
        return type(self)(*(part.reshape(shape) for part in vars(self).values()))

    def __sub__(self: Any, other: Any) -> Any:
        return self + -other

    def sum(self: Any, axis: int) -> Any:
        def part(terms: Any, start: int, stop: int) -> Any:
            return terms[(slice(None),) * axis + (slice(start, stop),)]

        terms, odd_ones = self, []
        while (size := terms.high.shape[axis]) > 1:
            half = size // 2
            odd_ones += [part(terms, size - 1, size)] * (size % 2)
            terms = part(terms, 0, half) + part(terms, half, 2 * half)
        return sum(odd_ones, terms)


@dataclass(frozen=True)
class Pair(_Extended):
    """high + low, with Knuth's exact sum and Dekker's exact product."""

    high: Array
    low: Array

    @classmethod
    def of(cls, values: Array) -> Pair:
        high = np.asarray(values, np.float64, order="C")
        return cls(high, np.zeros_like(high))

    @classmethod
    def exp(cls, powers: Array) -> Pair:
        fraction, exponent = _exponential(powers)
        return cls(np.ldexp(fraction.high, exponent), np.ldexp(fraction.low, exponent))

    @classmethod
    def _tidy(cls, large: Array, small: Array) -> Pair:
        high = large + small
        return cls(high, small - (high - large))

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __add__(self, other: Pair) -> Pair:
        total = self.high + other.high
        taken = total - self.high
        lost = (self.high - (total - taken)) + (other.high - taken)
        return Pair._tidy(total, lost + (self.low + other.low))

    def __mul__(self, other: Pair) -> Pair:
        product = self.high * other.high
        (a, b), (c, d) = _halves(self.high), _halves(other.high)
        lost = ((a * c - product) + a * d + b * c) + b * d
        return Pair._tidy(product, lost + (self.high * other.low + self.low * other.high))

    def inverse_root(self) -> Pair:
        guess = Pair.of(1 / np.sqrt(self.high))
        shortfall = Pair.of(1.0) - self * guess * guess
        return Pair._tidy(guess.high, guess.high * shortfall.high / 2)

    def times_roughly(self, other: Pair) -> Array:
        return np.abs(self.high * other.high)

    def floats(self) -> tuple[Array, Array]:
        return self.high, self.low


def _exponential(powers: Array) -> tuple[Pair, Array]:
    """exp as a fraction near 1, good to about 60 bits, and a power of two."""
    steps = np.nan_to_num(np.rint(powers / math.log(2)))
    rest = Pair.of(powers) - Pair.of(steps) * Pair(np.float64(math.log(2)), np.float64(_LN2_REST))
    # From the fourth power on, the terms are so small that float64 does for them.
    tail = np.polyval([1 / math.factorial(n) for n in range(17, 3, -1)], rest.high)
    series = Pair(np.float64(1 / 6), np.float64(_SIXTH_REST)) + Pair.of(tail * rest.high)
    for term in (0.5, 1.0, 1.0):
        series = series * rest + Pair.of(term)
    return series, steps.astype(np.int32)


def _halves(values: Array) -> tuple[Array, Array]:
    spread = values * (2.0**27 + 1)
    upper = spread - (spread - values)
    return upper, values - upper


@dataclass(frozen=True)
class Ranged(_Extended):
    """(high + low) * 2**exponent. Infinity and NaN behave as they do in float64."""

    high: Array
    low: Array
    exponent: Array

    @classmethod
    def of(cls, values: Array) -> Ranged:
        pair = Pair.of(values)
        return cls._tidy(pair, pair.high, np.int32(0))

    @classmethod
    def exp(cls, powers: Array) -> Ranged:
        fraction, exponent = _exponential(powers)
        return cls._tidy(fraction, fraction.high, exponent)

    @classmethod
    def _tidy(cls, pair: Pair, plainly: Array, exponent: Array) -> Ranged:
        finite = np.isfinite(pair.high)
        high, shift = np.frexp(np.where(finite, pair.high, plainly))
        low = np.ldexp(np.where(finite, pair.low, 0), -shift)
        return cls(high, low, np.where(high == 0, np.int32(_ZERO_EXPONENT), exponent + shift))

    def _over(self, exponent: Array) -> Pair:
        shift = self.exponent - exponent
        return Pair(np.ldexp(self.high, shift), np.ldexp(self.low, shift))

    def __neg__(self) -> Ranged:
        return Ranged(-self.high, -self.low, self.exponent)

    def __add__(self, other: Ranged) -> Ranged:
        exponent = np.maximum(self.exponent, other.exponent)
        a, b = self._over(exponent), other._over(exponent)
        return Ranged._tidy(a + b, a.high + b.high, exponent)

    def __mul__(self, other: Ranged) -> Ranged:
        product = Pair(self.high, self.low) * Pair(other.high, other.low)
        return Ranged._tidy(product, self.high * other.high, self.exponent + other.exponent)

    def inverse_root(self) -> Ranged:
        half = self.exponent // 2
        pair = self._over(2 * half)
        return Ranged._tidy(pair.inverse_root(), 1 / np.sqrt(pair.high), -half)

    def times_roughly(self, other: Ranged) -> Array:
        return np.ldexp(np.abs(self.high * other.high), self.exponent + other.exponent)

    def floats(self) -> tuple[Array, Array]:
        return self._over(0).floats()


Number: TypeAlias = Any
"""An array in one of the three systems."""


def system_for(blocks: Iterable[Array], eps: float) -> type[Plain | Pair | Ranged]:
    """The cheapest system in which formulas on these float64 values lose nothing."""
    for block in (np.float64(eps), *blocks):
        size = np.abs(block)
        if not ((size == 0) | ((size > 1 / _COMFORTABLE) & (size < _COMFORTABLE))).all():
            return Ranged
    return Pair if eps else Ranged  # A flat row then divides by zero.
