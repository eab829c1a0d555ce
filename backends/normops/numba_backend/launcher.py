"""Makes a built-in function of a schedule and the compiled code for it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normops.dtypes import DTYPES
from normops.numba_backend import loader, natives, team
from normops.numba_backend.job import JOB, VECTOR_BYTES
from normops.numba_backend.planner import Schedule

_DATA_PTR = sys.intern("data_ptr")


@functools.cache
def _neutral(dtype: str) -> NDArray[Any]:
    """What is read in place of an absent gamma and an absent beta."""
    return np.repeat(np.array([[1], [0]], DTYPES[dtype]), VECTOR_BYTES, 1)


def launcher(schedule: Schedule, beside_torch: bool) -> Callable[..., int]:
    """`launch(threads, parallel, eps, *arrays)`, with the arrays in the order of `job.ARRAYS`."""
    variant = schedule.variant
    job = np.zeros((), JOB)
    for name, value in schedule.fields.items():
        job[name] = value
    for name, fields in schedule.arrays.items():
        for field, value in fields.items():
            job[name][field] = value
    for name, neutral in zip("cd", _neutral(variant.parameter_dtype), strict=True):
        job[name]["address"] = neutral.ctypes.data
    kernel = loader.load(variant.direction, variant)
    for name in ("work", "work_strips", "finish"):
        job[name] = kernel[name]
    if any(job[name]["staging"] >= 0 for name in "xbd"):
        job["gather"] = loader.load("gather", DTYPES[variant.dtype].itemsize)["gather"]
    job["none"], job["ndarray"] = id(None), id(np.ndarray)
    job["data_ptr"], job["team"] = id(_DATA_PTR), team.ADDRESS
    if beside_torch:
        job["member"], job["thread_number"] = loader.load("runtime")["member"], team.openmp()[1]
    return natives.builtin("entry", job)
