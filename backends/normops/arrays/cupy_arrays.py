"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from normops.arrays.dtypes import DTYPES
from normops.arrays.frameworks import Framework, dtype_error
from normops.arrays.layout import Array, Layout

# CuPy compiles its own conversions so that they flush subnormal numbers to zero.
WIDEN = cupy.ElementwiseKernel(
    "float32 x", "float64 y", 'asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x))', "normops_widen"
)
NARROW = cupy.ElementwiseKernel(
    "float64 x", "float32 y", 'asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x))', "normops_narrow"
)


def _signature(array: Array) -> Hashable:
    return array.shape, array.strides, array.dtype, array.data.device_id


class CupyArrays(Framework):
    name = "cupy"

    def __init__(self) -> None:
        self.signatures = {cupy.ndarray: _signature}

    def layout(self, array: Array) -> Layout:
        return Layout(array.shape, array.strides, array.dtype.name, f"cuda:{array.data.device_id}")

    def accept(self, name: str, value: Any) -> Array:
        if type(value) is not cupy.ndarray:
            value = value.view(type=cupy.ndarray)
        if value.dtype.name in DTYPES:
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
            return np.asarray(array.get())

    def adopt(self, array: Array, source: Framework) -> Array:
        import torch  # No other framework has arrays on a GPU.

        tensor = array.detach().resolve_neg()
        with torch.cuda.device(tensor.device), cupy.cuda.Device(tensor.device.index):
            if tensor.dtype == torch.bfloat16:
                return cupy.from_dlpack(tensor.view(torch.int16)).view(DTYPES["bfloat16"])
            return cupy.from_dlpack(tensor)

    def lend(self, array: Array, target: Framework) -> Array:
        import torch
        from torch.utils.dlpack import from_dlpack

        with array.device:
            if any(stride < 0 or stride % array.itemsize for stride in array.strides):
                array = array.copy()
            if array.dtype == DTYPES["bfloat16"]:
                return from_dlpack(array.view(np.int16)).view(torch.bfloat16)
            return from_dlpack(array)

    def view(self, buffer: Array, layout: Layout, offset: int) -> Array:
        return cupy.ndarray(layout.shape, buffer.dtype, buffer.data + offset, layout.strides)

    def allocator(self, shape: tuple[int, ...], dtype: str, device: str) -> Callable[[], Array]:
        index, kind = _device(device).id, DTYPES[dtype]

        def allocate() -> Array:
            with cupy.cuda.Device(index):
                return cupy.ndarray(shape, kind)

        return allocate

    def dense(self, array: Array, dtype: str) -> Array:
        with array.device:
            if dtype == "float64" and array.dtype != np.float64:
                return WIDEN(array.astype(np.float32, order="C"))
            if dtype != "float64" and array.dtype == np.float64:
                array = NARROW(array)
            return array.astype(DTYPES[dtype], order="C")

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def stream(self, device: str) -> Callable[[], int]:
        index = int(device.partition(":")[2])
        return lambda: cupy.cuda.get_current_stream(index).ptr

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
