"""The four floating-point types, and the two types of quantized results, by name."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from normops.runtime import import_module

_NAMES = ("float64", "float32", "float16", "bfloat16")
CODES = ("float8_e4m3fn", "int8")


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """One of `DTYPES` or of `CODES`."""
    if name in ("bfloat16", "float8_e4m3fn"):
        import_module("ml_dtypes")  # It teaches NumPy the name, and takes half a second.
    return np.dtype(name)


class _Dtypes(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in _NAMES:
            raise KeyError(name)
        return dtype_named(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


DTYPES = _Dtypes()


def accumulator(*dtypes: str) -> str:
    """The type to compute in: it holds every value of all the given types."""
    return "float64" if "float64" in dtypes else "float32"


def finfo(dtype: Any) -> Any:
    """NumPy's, which does not know bfloat16 or float8."""
    return (import_module("ml_dtypes") if np.dtype(dtype).kind == "V" else np).finfo(dtype)
