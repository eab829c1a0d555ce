"""The operands of one call, with their exact place in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from normops.arrays import Array, Layout
from normops.operations import PARAMETERS, Op, find

LINE = 64


@dataclass(frozen=True, eq=False)
class Placed:
    """An array within a buffer that starts on a cache line. The rest of the buffer is NaN."""

    buffer: Array
    layout: Layout
    offset: int

    @classmethod
    def of(cls, values: Array, steps: tuple[int, ...] | None = None, skew: int = 0) -> Placed:
        """`values` with strides of `steps` elements, `skew` elements past a cache line."""
        shape, size = values.shape, values.itemsize
        steps = dense_steps(shape) if steps is None else steps
        before, after = _room(shape, steps, size)
        start = before + skew
        buffer = np.full(start + after, np.nan, values.dtype)
        layout = Layout(shape, tuple(step * size for step in steps), values.dtype.name, "cpu")
        placed = cls(buffer, layout, start * size)
        placed.array[...] = values
        return placed

    @property
    def array(self) -> Array:
        layout = self.layout
        return np.ndarray(layout.shape, self.buffer.dtype, self.buffer, self.offset, layout.strides)

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(stride // self.layout.itemsize for stride in self.layout.strides)

    @property
    def skew(self) -> int:
        size = self.layout.itemsize
        return self.offset // size - _room(self.layout.shape, self.steps, size)[0]

    def refilled(self, values: Array) -> Placed:
        """Other values in exactly the same places."""
        return Placed.of(values, self.steps, self.skew)

    def like(self, values: Array) -> Placed:
        """Values of another shape, with the same order of axes, gaps and signs in their strides."""
        return Placed.of(values, steps_like(self, values.shape), self.skew)

    def holding(self, values: Array) -> Placed:
        """Other values, or fewer, laid out in the same way."""
        return Placed.of(values, None if self.layout.contiguous else self.steps, self.skew)


def _room(shape: tuple[int, ...], steps: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The elements of a buffer before the array's first, in whole lines, and from it on."""
    spans = [max(0, n - 1) * step for n, step in zip(shape, steps, strict=True)]
    margin = LINE // itemsize
    lines = 1 + math.ceil(-sum(s for s in spans if s < 0) / margin)
    return lines * margin, sum(s for s in spans if s > 0) + 1 + margin


def dense_steps(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(1, n) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def steps_like(placed: Placed, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Strides for another shape of the same rank, with the same order of axes, gaps and signs."""
    sizes, steps = placed.layout.shape, placed.steps
    inner_first = sorted(range(len(shape)), key=lambda a: (abs(steps[a]), sizes[a] > 1, -a))
    found, old_span, new_span = [0] * len(shape), 1, 1
    for axis in inner_first:
        if step := abs(steps[axis]):  # A broadcast axis stays broadcast.
            new_step = new_span + (step - old_span)
            found[axis] = new_step if steps[axis] > 0 else -new_step
            old_span, new_span = step * max(1, sizes[axis]), new_step * max(1, shape[axis])
    return tuple(found)


@dataclass(frozen=True, eq=False)
class Inputs:
    """One call. The harness holds its rows along the last axis, whichever axis a kernel gets."""

    operation: tuple[str, str]
    """Label and direction."""
    operands: Mapping[str, Placed]
    """Those that are present."""
    eps: float

    @classmethod
    def of(cls, op: Op, operands: Mapping[str, Array | Placed], eps: float) -> Inputs:
        """Takes the operands that `op` has. Plain arrays become contiguous."""
        placed = {
            name: value if isinstance(value, Placed) else Placed.of(value)
            for name in op.inputs
            if (value := operands.get(name)) is not None
        }
        return cls((op.label, op.direction), placed, eps)

    @property
    def op(self) -> Op:
        return find(*self.operation)

    @property
    def x(self) -> Layout:
        return self.operands["x"].layout

    @property
    def dtype(self) -> str:
        """That of the data, which a backward's x may be wider than."""
        return self.operands[self.op.inputs[0]].layout.dtype

    @functools.cached_property
    def for_kernel(self) -> Inputs:
        """With the rows along the operation's axis. Gaps and the order of the strides stay."""
        if (axis := self.op.axis) is None:
            return self
        moved = {
            name: placed.like(np.moveaxis(placed.array, -1, axis))
            for name, placed in self.operands.items()
            if name not in PARAMETERS
        }
        return replace(self, operands={**self.operands, **moved})

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: placed.array for name, placed in self.operands.items()}

    def part(self, index: tuple[slice, ...]) -> Inputs:
        """The call on `x[index]`, with one slice for each axis."""

        def cut(array: Array) -> Array:
            """An axis that is broadcast stays."""
            axes = zip(array.shape[::-1], self.x.shape[::-1], index[::-1], strict=False)
            return array[(..., *[i if n == size else slice(None) for n, size, i in axes][::-1])]

        operands = {name: p.holding(cut(p.array)) for name, p in self.operands.items()}
        return replace(self, operands=operands)


def signs_of_copies(repeats: int) -> Array:
    """What each copy of a repeated entry has its dy and dresidual multiplied by.

    With one sign, dgamma and dbeta would grow as they never do on ordinary input.
    """
    return np.random.default_rng(repeats).choice([-1, 1], repeats)


def has_axis(op: Op, rank: int) -> bool:
    return op.axis is None or -rank <= op.axis < rank


def for_kernel(op: Op, per_axis: tuple[Any, ...]) -> tuple[Any, ...]:
    """A shape or an index as the kernel sees it, from one whose rows are along the last axis."""
    *others, last = per_axis
    at = len(others) if op.axis is None or not others else op.axis % len(per_axis)
    return (*others[:at], last, *others[at:])


def rows_last(op: Op, array: Array) -> Array:
    """A view of an array as the kernel has it, with the normalised axis moved to the end."""
    movable = op.axis is not None and array.ndim > 1 and has_axis(op, array.ndim)
    return np.moveaxis(array, op.axis or 0, -1) if movable else array


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
