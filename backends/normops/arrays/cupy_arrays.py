"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from normops.arrays.dtypes import CODES, DTYPES, dtype_named
from normops.arrays.frameworks import Framework, dtype_error
from normops.arrays.layout import Array, Layout

# CuPy compiles its own conversions so that they flush subnormal numbers to zero.
WIDEN = cupy.ElementwiseKernel(
    "float32 x", "float64 y", 'asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x))', "normops_widen"
)
NARROW = cupy.ElementwiseKernel(
    "float64 x", "float32 y", 'asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x))', "normops_narrow"
)

_FLOAT8 = "float8_e4m3fn"
"""CuPy has no such dtype, so its bits are held as uint8. No operand is ever of that type."""


def _name(array: Array) -> str:
    return _FLOAT8 if array.dtype == np.uint8 else str(array.dtype.name)


def _held_as(dtype: str) -> np.dtype[Any]:
    return dtype_named("uint8" if dtype == _FLOAT8 else dtype)


class CupyArrays(Framework):
    name = "cupy"

    def __init__(self) -> None:
        self.signatures = {cupy.ndarray: attrgetter("shape", "strides", "dtype", "data.device_id")}

    def layout(self, array: Array) -> Layout:
        return Layout(array.shape, array.strides, _name(array), f"cuda:{array.data.device_id}")

    def accept(self, name: str, value: Any) -> Array:
        if type(value) is not cupy.ndarray:
            value = value.view(type=cupy.ndarray)
        if value.dtype.name in DTYPES or (name == "out" and _name(value) in CODES):
            return value
        if value.dtype.kind not in "biu":
            raise dtype_error(name, value.dtype)
        with value.device:
            return value.astype(np.float64)

    def from_numpy(self, array: NDArray[Any], device: str) -> Array:
        with _device(device):
            return cupy.asarray(array)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        with array.device:
            return np.asarray(array.get()).view(dtype_named(_name(array)))

    def adopt(self, array: Array, source: Framework) -> Array:
        import torch  # No other framework has arrays on a GPU.

        tensor = array.detach().resolve_neg()
        with torch.cuda.device(tensor.device), cupy.cuda.Device(tensor.device.index):
            if (name := source.layout(tensor).dtype) in ("bfloat16", _FLOAT8):
                bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
                return cupy.from_dlpack(bits).view(_held_as(name))
            return cupy.from_dlpack(tensor)

    def lend(self, array: Array, target: Framework) -> Array:
        import torch
        from torch.utils.dlpack import from_dlpack

        with array.device:
            if any(stride < 0 or stride % array.itemsize for stride in array.strides):
                array = array.copy()
            if _name(array) in ("bfloat16", _FLOAT8):
                bits = from_dlpack(array.view(f"i{array.itemsize}"))
                return bits.view(getattr(torch, _name(array)))
            return from_dlpack(array)

    def view(self, buffer: Array, layout: Layout, offset: int) -> Array:
        return cupy.ndarray(layout.shape, buffer.dtype, buffer.data + offset, layout.strides)

    def allocator(self, shape: tuple[int, ...], dtype: str, device: str) -> Callable[[], Array]:
        index, kind = _device(device).id, _held_as(dtype)

        current, new = runtime.getDevice, cupy.ndarray
        if runtime.getDeviceCount() == 1:
            return partial(new, shape, kind)

        def allocate() -> Array:
            if current() == index:
                return new(shape, kind)
            with cupy.cuda.Device(index):
                return new(shape, kind)

        return allocate

    def dense(self, array: Array, dtype: str) -> Array:
        with array.device:
            if dtype == "float64" and array.dtype != np.float64:
                return WIDEN(array.astype(np.float32, order="C"))
            if dtype != "float64" and array.dtype == np.float64:
                array = NARROW(array)
            return array.astype(_held_as(dtype), order="C")

    address: Any = attrgetter("data.ptr")

    def on(self, device: str) -> Any:
        return _device(device)

    def stream(self, device: str) -> Callable[[], int]:
        index = int(device.partition(":")[2])
        current = cupy.cuda.get_current_stream
        return lambda: current(index).ptr

    def missing(self, device: str) -> str | None:
        if device == "cpu":
            return "cupy arrays cannot be on the cpu"
        try:
            if not runtime.driverGetVersion():
                return "no NVIDIA driver is installed: see nvidia.com/drivers"
            if runtime.getDeviceCount():
                return None
        except runtime.CUDARuntimeError as error:
            if str(error).startswith("cudaErrorInsufficientDriver"):
                return (
                    "the NVIDIA driver is too old for this CuPy: update it, "
                    "or replace CuPy by pip install 'normbench[cuda12]'"
                )
            if not str(error).startswith("cudaErrorNoDevice"):
                return f"CUDA does not start ({error}): see whether nvidia-smi runs"
        return "the NVIDIA driver finds no GPU: see nvidia-smi and CUDA_VISIBLE_DEVICES"


def _device(name: str) -> Any:
    """From "cuda:1", or from "cuda" for the current device."""
    index = name.partition(":")[2]
    return cupy.cuda.Device(int(index) if index else None)


FRAMEWORK = CupyArrays()
