"""The four floating-point types, by name."""

from typing import Any

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype[Any]] = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


def accumulator(*dtypes: str) -> str:
    """The type to compute in: it holds every value of all the given types."""
    return "float64" if "float64" in dtypes else "float32"
