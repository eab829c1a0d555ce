"""Arrays held as value * 2**exponent, so that float64 work neither overflows nor underflows.

Narrower dtypes have room enough in float64. Their exponent is None, and costs nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from normops.arrays import Array

LOWEST = -(1 << 20)
"""The exponent of zero."""


@dataclass(frozen=True)
class Scaled:
    value: Array
    exponent: Array = None

    @classmethod
    def of(cls, array: Array, split: bool) -> Scaled:
        array = array.astype(np.float64, order="C", copy=False)
        return cls(*np.frexp(array)) if split else cls(array)

    def __mul__(self, other: Scaled) -> Scaled:
        exponent = None if self.exponent is None else self.exponent + other.exponent
        return Scaled(self.value * other.value, exponent)

    def __add__(self, other: Scaled) -> Scaled:
        if self.exponent is None:
            return Scaled(self.value + other.value)
        a, b = self.aligned(axis=()), other.aligned(axis=())
        top = np.maximum(a.exponent, b.exponent)
        return Scaled(
            np.ldexp(a.value, a.exponent - top) + np.ldexp(b.value, b.exponent - top), top
        )

    def aligned(self, axis: int | tuple[int, ...]) -> Scaled:
        """The same numbers with one exponent along `axis`, ready to be summed."""
        if self.exponent is None:
            return self
        exponents = np.where(self.value == 0, LOWEST, self.exponent + np.frexp(self.value)[1])
        top = exponents.max(axis, keepdims=True)
        return Scaled(np.ldexp(self.value, self.exponent - top), top)

    def plus(self, addend: Array = None) -> Array:
        """As plain numbers, with `addend` added. Only a sum that is too large overflows."""
        plain = self.value if self.exponent is None else np.ldexp(self.value, self.exponent)
        if addend is None:
            return plain
        addend = addend.astype(np.float64, copy=False)
        if self.exponent is None:
            return plain + addend
        halved = np.ldexp(self.value, self.exponent - 1) + addend / 2
        return np.where(np.isinf(plain), 2 * halved, plain + addend)


def fold(terms: Array) -> Array:
    """The sum over the last axis as a balanced tree, which `sum` is not. The axis is kept."""
    terms = terms.T
    while (size := len(terms)) > 1:
        half = size // 2
        # Once rows are short, NumPy's inner loop had better run across them.
        folded = np.add(terms[:half], terms[size - half :], order="K" if half > 32 else "C")
        terms = np.concatenate([folded, terms[half : half + 1]]) if size % 2 else folded
    return terms.T


class ColumnSums:
    """Sums blocks of rows. With exponents, the rounding error is carried along too."""

    def __init__(self, width: int) -> None:
        self.high, self.low = np.zeros((2, width))
        self.exponent: Array = None

    def add(self, block: Scaled) -> None:
        if block.exponent is None:
            self.high += block.value.sum(axis=0)
            return
        block = block.aligned(axis=0)
        old = block.exponent[0] if self.exponent is None else self.exponent
        self.exponent = np.maximum(old, block.exponent[0])
        high, low = np.ldexp([self.high, self.low], old - self.exponent)
        term = np.ldexp(fold(block.value.T)[:, 0], block.exponent[0] - self.exponent)
        self.high = high + term
        taken = self.high - high
        self.low = low + np.nan_to_num((high - (self.high - taken)) + (term - taken))

    def total(self) -> Array:
        return Scaled(self.high + self.low, self.exponent).plus()
