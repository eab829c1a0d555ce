"""Makes built-in functions of compiled code, among them quick ways to read and make arrays."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normops.dtypes import DTYPES
from normops.numba_backend import loader
from normops.numba_backend.job import BLANK, MOST_AXES, READER, TENSOR_METHODS
from normops.numba_backend.team import python_function
from normops.ops import Array

_METHOD_NAMES = tuple(map(sys.intern, TENSOR_METHODS))
"""Compiled code has their addresses, so they are kept here."""
_METH_FASTCALL = 0x80
_DL_MAJOR, _DL_CPU, _DL_FLOAT, _DL_BFLOAT = 1, 1, 2, 4
_DL_TABLE = np.dtype(
    [("major", "u4"), ("minor", "u4"), ("_", "i8", 3), ("wrap", "i8"), ("describe", "i8")]
)


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


@functools.cache
def _method(name: str) -> _Method:
    method = _Method(name.encode(), loader.load("runtime")[name], _METH_FASTCALL, None)
    python_function("Py_IncRef", None, ctypes.py_object)(method)  # Built-ins point into it.
    return method


class _Record(bytes):
    owned: tuple[object, ...]
    """The objects whose addresses are in the record. They live as long as it does."""


def builtin(name: str, template: NDArray[Any], *owned: object) -> Callable[..., Any]:
    """The runtime's function `name`, which gets the record `template` with every call."""
    record = _Record(template.tobytes())
    record.owned = owned
    method = ctypes.addressof(_method(name))
    function: Callable[..., Any] = _new_builtin(method, record, None)
    return function


@functools.cache
def _exchange_table() -> Any:
    """torch's DLPack functions, or None if it has none of the version known here."""
    if capsule := getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None):
        signature = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
        address = python_function("PyCapsule_GetPointer", *signature)(
            capsule, b"dlpack_exchange_api"
        )
        (table,) = np.frombuffer(ctypes.string_at(address, _DL_TABLE.itemsize), _DL_TABLE)
        if table["major"] == _DL_MAJOR and table["describe"]:
            return table
    return None


@functools.cache
def fingerprinter(with_torch: bool) -> Callable[..., bytes]:
    """`fingerprint(*arrays)`, which is empty unless all are ndarrays, plain tensors or None."""
    reader, types = np.zeros((), READER), []
    reader["none"], reader["ndarray"] = id(None), id(np.ndarray)
    if with_torch and (table := _exchange_table()) is not None:
        torch: Any = sys.modules["torch"]
        types = [torch.Tensor, torch.nn.Parameter]
        reader["tensor"], reader["parameter"] = map(id, types)
        reader["describe"], reader["false"] = table["describe"], id(False)
        for name in _METHOD_NAMES:
            reader[name] = id(name)
    return builtin("fingerprint", reader, np.ndarray, *types, *_METHOD_NAMES)


def tensor_allocator(shape: tuple[int, ...], dtype: str) -> Callable[[], Array] | None:
    """A quicker `torch.empty` for the CPU, if there can be one."""
    if len(shape) > MOST_AXES or (table := _exchange_table()) is None:
        return None
    blank, itemsize = np.zeros((), BLANK), DTYPES[dtype].itemsize
    code = _DL_BFLOAT if dtype == "bfloat16" else _DL_FLOAT
    blank["version"], blank["device"], blank["wrap"] = _DL_MAJOR, _DL_CPU, table["wrap"]
    blank["deleter"] = ctypes.cast(ctypes.pythonapi.PyMem_RawFree, ctypes.c_void_p).value
    blank["form"] = len(shape) | code << 32 | 8 * itemsize << 40 | 1 << 48
    blank["size"] = math.prod(shape) * itemsize
    blank["sizes"][:, : len(shape)] = shape, [math.prod(shape[a + 1 :]) for a in range(len(shape))]
    return builtin("new_tensor", blank)
