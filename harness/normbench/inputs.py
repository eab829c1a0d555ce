"""The operands of one call, with their exact place in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from normops.ops import OPS, PARAMETERS, Array, Layout, Op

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
    operation: tuple[str, str]
    """Name and direction."""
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
        return cls((op.name, op.direction), placed, eps)

    @property
    def op(self) -> Op:
        return OPS[self.operation]

    @property
    def x(self) -> Layout:
        return self.operands["x"].layout

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: placed.array for name, placed in self.operands.items()}

    def part(self, index: tuple[slice, ...]) -> Inputs:
        """The call on `x[index]`, with one slice for each axis."""
        operands = {
            name: placed.holding(placed.array[index[-1:] if name in PARAMETERS else index])
            for name, placed in self.operands.items()
        }
        return replace(self, operands=operands)


def signs_of_copies(repeats: int) -> Array:
    """What each copy of a repeated entry has its dy and dresidual multiplied by.

    With one sign, dgamma and dbeta would grow as they never do on ordinary input.
    """
    return np.random.default_rng(repeats).choice([-1, 1], repeats)


def bytes_moved(op: Op, shape: tuple[int, ...], itemsize: int) -> int:
    """The least traffic of a call: every operand read once, every result written once."""
    per_column = sum(name.removeprefix("d") in PARAMETERS for name in (*op.inputs, *op.outputs))
    like_x = len(op.inputs) + len(op.outputs) - per_column
    return (like_x * math.prod(shape) + per_column * shape[-1]) * itemsize


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
