"""Where an array's elements lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeAlias

from normops.arrays.dtypes import dtype_named

Array: TypeAlias = Any
"""A NumPy array, a torch tensor or a CuPy array."""


@dataclass(frozen=True)
class Layout:
    """Everything about an array but its address and values. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str

    @property
    def itemsize(self) -> int:
        return dtype_named(self.dtype).itemsize

    @property
    def contiguous(self) -> bool:
        """In C order, with no gaps. The stride of an axis of size 1 does not matter."""
        axes = [(n, s) for n, s in zip(self.shape, self.strides, strict=True) if n > 1]
        pairs = pairwise([*axes, (1, self.itemsize)])
        return all(outer == size * inner for (_, outer), (size, inner) in pairs)

    @property
    def broadcast(self) -> bool:
        """Whether several elements share one place."""
        return any(n > 1 and not s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def memory_order(self) -> tuple[int, ...]:
        """The axes from the outermost in memory to the innermost.

        An axis that has one element, or is broadcast, has no place in memory and comes first.
        """

        def reach(axis: int) -> float:
            return abs(self.strides[axis]) * (self.shape[axis] > 1) or math.inf

        return tuple(sorted(range(len(self.shape)), key=reach, reverse=True))

    def permuted(self, order: Sequence[int]) -> Layout:
        shape, strides = (tuple(own[axis] for axis in order) for own in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast_to(self, shape: tuple[int, ...]) -> Layout:
        """That of a view with this shape, in which axes of size 1 are repeated."""
        own = [(1, 0)] * len(shape) + [*zip(self.shape, self.strides, strict=True)]
        pairs = zip(own[-len(shape) :], shape, strict=True)
        return replace(self, shape=shape, strides=tuple(s * (n == to) for (n, s), to in pairs))

    def dense(self, dtype: str) -> Layout:
        """That of a contiguous copy in `dtype`."""
        shape, itemsize = self.shape, dtype_named(dtype).itemsize
        strides = tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Layout(shape, strides, dtype, self.device)
