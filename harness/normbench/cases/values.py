"""Seeded operands: the named kinds of value and of layout that checks and sweeps share."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from normbench.cases.inputs import Placed, dense_steps
from normops.arrays import DTYPES, Array
from normops.operations import Op
from normops.operations.options import LARGEST_CODES

Shape: TypeAlias = tuple[int, ...]


def generator(seed: int, *names: object) -> np.random.Generator:
    """A stream that depends on the seed and the names, and not on what was drawn before."""
    return np.random.default_rng([seed, zlib.crc32(repr(names).encode())])


def normal(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    """Standard normal values that use every bit of `dtype`, in a type that NumPy computes in."""
    return rng.standard_normal(shape, np.float64 if dtype == "float64" else np.float32)


def cast(values: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(DTYPES[dtype], copy=False)


def companions(op: Op, shape: Shape, dtype: str, rng: np.random.Generator) -> dict[str, Array]:
    """Ordinary values for every operand but x. The scale has both signs, and beta is not zero."""
    found = {}
    for name in op.inputs:
        if name != "x":
            values = normal(rng, op.shape_of(name, shape), dtype)
            if name == "gamma":
                values = op.neutral(name) + values / 2
            elif name == "scale" and op.quantized:  # A few values saturate.
                values = (3 + np.abs(values) / 2) / LARGEST_CODES[op.dtype_of("q", dtype)]
            elif name in ("scale", "gate"):
                values = values * (2 if name == "gate" else 0.5)
            found[name] = cast(values, op.dtype_of(name, dtype))
    return found


def _outliers(x: Array) -> Array:
    """A few channels far above the rest, as in a transformer's residual stream."""
    width = x.shape[-1]
    x[..., width // 5 :: 311] *= 60
    x[..., 0] += 300
    return x


def _padded(x: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    rows[np.arange(len(rows)) % 64 >= 32] = 0
    return x


INPUTS: dict[str, Callable[[Array], Array]] = {
    "normal": lambda x: x,
    "outliers": _outliers,
    "offset": lambda x: x + 30,
    "constant": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "padded": _padded,
}
"""What a sweep can time, each made from normal values."""


def _permuted(shape: Shape, order: list[int]) -> Shape:
    steps = dense_steps(tuple(shape[axis] for axis in order))
    return tuple(steps[order.index(axis)] for axis in range(len(shape)))


def _transposed(shape: Shape) -> Shape:
    *outer, last = range(len(shape))
    return _permuted(shape, [*outer[:-1], last, *outer[-1:]])


def _swapped(shape: Shape) -> Shape:
    *outer, last = range(len(shape))
    return _permuted(shape, [*reversed(outer), last])


LAYOUTS: dict[str, Callable[[Shape], Shape]] = {
    "contiguous": dense_steps,
    "sliced": lambda shape: dense_steps((*shape[:-1], shape[-1] + 16)),
    "stepped": lambda shape: tuple(2 * step for step in dense_steps(shape)),
    "transposed": _transposed,
    "swapped": _swapped,
}
"""Strides in elements: of `a[..., :d]`, `a[..., ::2]`, the last two axes or the others swapped."""


def laid_out(values: Array, layout: str) -> Placed:
    return Placed.of(values, LAYOUTS[layout](values.shape))


def footprint(shape: Shape, layout: str) -> int:
    """The elements from the first to the last of an array with that layout."""
    steps = LAYOUTS[layout](shape)
    return max(math.prod(shape), *(n * step for n, step in zip(shape, steps, strict=True)))
