"""Python's C API through ctypes, and built-in functions made of compiled code."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

_METH_FASTCALL = 0x80


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of Python's C API, with a signature of its own."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Record(bytes):
    owned: tuple[object, ...]
    """The objects whose addresses are in the record. They live as long as it does."""


_new_builtin = python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


@functools.cache
def _method(address: int) -> _Method:
    method = _Method(b"normops", address, _METH_FASTCALL, None)
    python_function("Py_IncRef", None, ctypes.py_object)(method)  # Built-ins point into it.
    return method


def builtin(address: int, template: bytes, *owned: object) -> Callable[..., Any]:
    """The C function at `address` as a Python function. It gets `template` with every call."""
    record = _Record(template)
    record.owned = owned
    function: Callable[..., Any] = _new_builtin(ctypes.addressof(_method(address)), record, None)
    return function
