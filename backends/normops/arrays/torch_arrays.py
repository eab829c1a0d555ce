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
from normops.arrays.dtypes import CODES, DTYPES, dtype_named
from normops.arrays.frameworks import Framework, dtype_error
from normops.arrays.layout import Array, Layout
from normops.errors import NoMemoryBehindError
from normops.runtime import huge_pages

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
_NAMES = {getattr(torch, name): name for name in (*DTYPES, *CODES)}
_AS_INTEGERS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8}
"""torch and NumPy exchange these types only as integers of their size."""
_GRADIENTS = ("dy", "dresidual")
_C: Any = torch._C


def _signature(tensor: torch.Tensor) -> Hashable:
    if tensor.is_neg() or not _in_memory(tensor):
        raise TypeError("the tensor's memory does not hold its values")
    strides = tensor.is_contiguous() or tensor.stride()
    return tensor.shape, strides, tensor.dtype, tensor.is_cpu or tensor.device


def _in_memory(tensor: torch.Tensor) -> bool:
    """Whether every element has an address inside the storage, which can be freed or shrunk."""
    address, size, itemsize = tensor.data_ptr(), tensor.nbytes, tensor.itemsize
    if not size:
        return True
    if not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        size = itemsize * (1 + sum((length - 1) * stride for length, stride in axes))
    offset = tensor.storage_offset() * itemsize  # Without memory, the address is only this.
    return address != offset and offset + size <= tensor.untyped_storage().nbytes()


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
        if value.is_mkldnn or (name in _GRADIENTS and not value.is_nested):
            value = value.to_dense()  # Autograd makes sparse gradients, as `gather` can.
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if not self.is_opaque(value):
            if type(value) not in self.signatures:
                value = value.as_subclass(torch.Tensor)
            if not value._is_zerotensor() and not _in_memory(value):
                raise NoMemoryBehindError(name)
            # A zero tensor has no memory, and a negated view keeps its sign in a flag.
            if value._is_zerotensor() or value.is_neg():
                value = value.clone()
        if (dtype := _NAMES.get(value.dtype, "")) in DTYPES or (name == "out" and dtype in CODES):
            return value
        if value.is_complex() or value.is_floating_point() or value.is_quantized:
            raise dtype_error(name, value.dtype)
        return value.double()

    def is_opaque(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor) or value.is_nested or value.layout != torch.strided:
            return False
        return bool(
            type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            or value.is_meta
            or torch._is_functional_tensor(value)
            or _C._functorch.is_functorch_wrapped_tensor(value)
            or _C._functorch.is_legacy_batchedtensor(value)
        )

    def from_numpy(self, array: NDArray[Any], device: str) -> Array:
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = array.copy()
        if not array.flags.writeable:
            # torch has no read-only tensors and warns of that, but inputs are only read.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                return _wrap(array).to(device)
        return _wrap(array).to(device)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        if not _in_memory(array):
            raise NoMemoryBehindError  # torch would return an array of arbitrary values.
        if array.dtype in _AS_INTEGERS:
            bits = array.detach().resolve_neg().view(_AS_INTEGERS[array.dtype])
            return np.asarray(bits.numpy(force=True)).view(dtype_named(_NAMES[array.dtype]))
        return np.asarray(array.numpy(force=True))

    def view(self, buffer: Array, layout: Layout, offset: int) -> Array:
        strides = [stride // layout.itemsize for stride in layout.strides]
        return buffer.as_strided(
            layout.shape, strides, buffer.storage_offset() + offset // layout.itemsize
        )

    def allocator(self, shape: tuple[int, ...], dtype: str, device: str) -> Callable[[], Array]:
        kind = dtype_named(dtype)
        size = math.prod(shape) * kind.itemsize
        if device == "cpu" and size >= pool.SMALLEST_TENSOR:
            return lambda: _wrap(pool.empty(shape, kind, size))
        return self.ordinary_allocator(shape, dtype, device)

    def ordinary_allocator(
        self, shape: tuple[int, ...], dtype: str, device: str
    ) -> Callable[[], Array]:
        kind = getattr(torch, dtype)
        empty = partial(torch.empty, *shape, dtype=kind, device=torch.device(device))
        size = math.prod(shape) * kind.itemsize
        if device != "cpu" or size < huge_pages.SMALLEST:
            return empty

        def large() -> Array:
            tensor = empty()
            huge_pages.request(tensor.data_ptr(), size)
            return tensor

        return large

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.permute(order)

    def detached(self, view: Array) -> Array:
        # Autograd restricts what may be done to a view in place, and FSDP loses its hook on one.
        return view if view.requires_grad else view.detach()

    def dense(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(torch, dtype), memory_format=torch.contiguous_format, copy=True)

    address: Any = staticmethod(torch.Tensor.data_ptr)

    def missing(self, device: str) -> str | None:
        if device == "cpu" or torch.cuda.is_available():
            return None
        if torch.version.cuda is None:
            return "this build of torch has no CUDA: see pytorch.org/get-started"
        return "torch finds no CUDA device"

    def stream(self, device: str) -> Callable[[], int]:
        index = int(device.partition(":")[2])
        return partial(_C._cuda_getCurrentRawStream, index)  # As Triton gets it.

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


def _wrap(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.kind == "V":  # bfloat16 or float8
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(torch.bfloat16 if array.itemsize == 2 else torch.float8_e4m3fn)
    return torch.from_numpy(array)


FRAMEWORK = TorchArrays()
