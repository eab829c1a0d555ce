"""C macros that read a tuple of NumPy arrays, so that one cheap argument carries a whole call."""

from __future__ import annotations

import ctypes
import struct

import numpy as np


def _offset(holder: object, address: int) -> int:
    """Where in an object an address is stored."""
    size = type(holder).__basicsize__ + type(holder).__itemsize__
    return ctypes.string_at(id(holder), size).index(struct.pack("P", address))


_ARRAY = np.empty(1)

MACROS = f"""
#define NORMOPS_ITEM(tuple, i) (((char **)((char *)(tuple) + {_offset((_ARRAY,), id(_ARRAY))}))[i])
#define NORMOPS_DATA(array) (*(void **)((array) + {_offset(_ARRAY, _ARRAY.ctypes.data)}))
"""
