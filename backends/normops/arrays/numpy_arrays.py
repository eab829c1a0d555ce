"""NumPy arrays, and everything that converts to one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normops import pool
from normops.arrays.dtypes import CODES, DTYPES, dtype_named
from normops.arrays.frameworks import Framework, dtype_error
from normops.arrays.layout import Array, Layout
from normops.runtime import import_module


@functools.cache
def _name(dtype: np.dtype[Any]) -> str:
    """`dtype.name` takes microseconds, and ignores the byte order."""
    return dtype.name if dtype.isnative else str(dtype)


class NumpyArrays(Framework):
    name = "numpy"

    def __init__(self) -> None:
        self.signatures = {np.ndarray: attrgetter("shape", "strides", "dtype")}

    def layout(self, array: Array) -> Layout:
        return Layout(array.shape, array.strides, _name(array.dtype), "cpu")

    def accept(self, name: str, value: Any) -> Array:
        if type(value) is not np.ndarray and import_module("numpy.ma").is_masked(value):
            raise TypeError(f"{name} must not have masked values: fill or remove them first")
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(
                f"{name} must be rectangular, but its nested lists are ragged"
            ) from error
        if _name(array.dtype) in DTYPES or (name == "out" and _name(array.dtype) in CODES):
            return array
        if array.dtype.kind in "biu":
            return array.astype(np.float64)
        if array.dtype.name in DTYPES:
            return array.astype(DTYPES[array.dtype.name])  # The other byte order.
        raise dtype_error(name, array.dtype)

    def from_numpy(self, array: NDArray[Any], device: str) -> Array:
        return array

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def view(self, buffer: Array, layout: Layout, offset: int) -> Array:
        return np.ndarray(layout.shape, buffer.dtype, buffer, offset, layout.strides)

    def allocator(self, shape: tuple[int, ...], dtype: str, device: str) -> Callable[[], Array]:
        kind = dtype_named(dtype)
        size = math.prod(shape) * kind.itemsize
        if size < pool.SMALLEST:
            return functools.partial(np.empty, shape, kind)
        return functools.partial(pool.empty, shape, kind, size)

    def dense(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype_named(dtype), order="C")

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def check_writable(self, out: Array) -> None:
        if not out.flags.writeable:
            raise ValueError("out must be writable, but is read-only")

    def overlap(self, a: Array, b: Array) -> bool:
        return np.may_share_memory(a, b) and np.shares_memory(a, b)


FRAMEWORK = NumpyArrays()
