"""PyTorch tensors."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from normops import pool
from normops.dtypes import DTYPES
from normops.errors import NoMemoryBehindError
from normops.frameworks import Framework, dtype_error
from normops.ops import Array, Layout

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def _signature(tensor: torch.Tensor) -> Hashable:
    strides = tensor.is_contiguous() or tensor.stride()
    return tensor.shape, strides, tensor.dtype, tensor.is_cpu or tensor.device


class TorchArrays(Framework):
    name = "torch"

    def __init__(self) -> None:
        self.signatures = {torch.Tensor: _signature, torch.nn.Parameter: _signature}

    def layout(self, array: Array) -> Layout:
        size = array.element_size()
        strides = tuple(stride * size for stride in array.stride())
        dtype = _NAMES.get(array.dtype) or str(array.dtype)
        return Layout(tuple(array.shape), strides, dtype, str(array.device))

    def accept(self, name: str, value: Any) -> Array:
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if type(value) not in self.signatures:
            if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise TypeError(f"{name} must be a plain tensor, got {type(value).__name__}")
            value = value.as_subclass(torch.Tensor)
        if value.dtype in _NAMES:
            return value
        if value.is_complex() or value.is_floating_point() or value.is_quantized:
            raise dtype_error(name, value.dtype)
        return value.double()

    def from_numpy(self, array: NDArray[Any], device: str) -> Array:
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = array.copy()
        if not array.flags.writeable:
            # torch has no read-only tensors and warns of that, but inputs are only read.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                return _wrap(array).to(device)
        return _wrap(array).to(device)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        if array.data_ptr() == array.storage_offset() * array.itemsize and array.numel():
            raise NoMemoryBehindError  # torch would return an array of arbitrary values.
        if array.dtype == torch.bfloat16:
            bits = array.detach().resolve_neg().view(torch.int16)
            return np.asarray(bits.numpy(force=True)).view(DTYPES["bfloat16"])
        return np.asarray(array.numpy(force=True))

    def view(self, buffer: Array, layout: Layout, offset: int) -> Array:
        strides = [stride // layout.itemsize for stride in layout.strides]
        return buffer.as_strided(layout.shape, strides, offset // layout.itemsize)

    def allocator(self, shape: tuple[int, ...], dtype: str, device: str) -> Callable[[], Array]:
        size = math.prod(shape) * DTYPES[dtype].itemsize
        if device == "cpu" and size >= pool.SMALLEST_TENSOR:
            return lambda: _wrap(pool.empty(shape, DTYPES[dtype], size))
        return partial(torch.empty, *shape, dtype=TORCH_DTYPES[dtype], device=torch.device(device))

    def dense(self, array: Array, dtype: str) -> Array:
        return array.to(TORCH_DTYPES[dtype], memory_format=torch.contiguous_format, copy=True)

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def missing(self, device: str) -> str | None:
        if device == "cpu" or torch.cuda.is_available():
            return None
        if torch.version.cuda is None:
            return "this build of torch has no CUDA: see pytorch.org/get-started"
        return "torch finds no CUDA device"

    def tracks_gradient(self, array: Array) -> bool:
        return bool(array.requires_grad) and torch.is_grad_enabled()

    def overlap(self, a: Array, b: Array) -> bool:
        if a.is_contiguous() and b.is_contiguous():
            return bool(-a.nbytes < a.data_ptr() - b.data_ptr() < b.nbytes)
        if not super().overlap(a, b):
            return False
        return not a.is_cpu or np.shares_memory(self.to_numpy(a), self.to_numpy(b))

    def check_writable(self, out: Array) -> None:
        if self.tracks_gradient(out):
            raise ValueError("out must not require a gradient")
        # Tells autograd that whatever it saved of this tensor is stale.
        torch.autograd.graph.increment_version(out)


def is_traced(values: tuple[Any, ...]) -> bool:
    """Whether a call is to be recorded, or has shapes without values.

    These types have no signature, and no plan is made for the meta device.
    """
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if any(tensor.is_nested or tensor.layout != torch.strided for tensor in tensors):
        return False
    plain = torch.Tensor.__torch_dispatch__
    stand_ins = any(type(tensor).__torch_dispatch__ is not plain for tensor in tensors)
    jit: Any = torch.jit
    return stand_ins or tensors[0].is_meta or bool(jit.is_tracing())


def _wrap(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


FRAMEWORK = TorchArrays()
