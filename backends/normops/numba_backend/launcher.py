"""Makes a built-in function of a schedule and the compiled code for it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normops.dtypes import DTYPES
from normops.numba_backend import loader, natives, team
from normops.numba_backend.job import JOB, VECTOR_BYTES
from normops.numba_backend.planner import Schedule

_OBJECTS = {"none": None, "ndarray": np.ndarray, "data_ptr": sys.intern("data_ptr")}
"""The Python objects that a job has the addresses of, by field."""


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
    neutral = _neutral(variant.parameter_dtype)
    for name, values in zip("cd", neutral, strict=True):
        job[name]["address"] = values.ctypes.data
    kernel = loader.load(variant.direction, variant)
    for name in ("work", "work_strips", "finish"):
        job[name] = kernel[name]
    if any(job[name]["staging"] >= 0 for name in "xbd"):
        job["gather"] = loader.load("gather", DTYPES[variant.dtype].itemsize)["gather"]
    for name, held in _OBJECTS.items():
        job[name] = id(held)
    job["team"] = team.ADDRESS
    if beside_torch:
        job["member"], job["thread_number"] = loader.load("runtime")["member"], team.openmp()[1]
    return natives.builtin("entry", job, neutral, *_OBJECTS.values())
