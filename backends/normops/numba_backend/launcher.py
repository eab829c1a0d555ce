"""Makes a built-in function of a schedule and the compiled code for it."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable

import numpy as np

from normops.dtypes import DTYPES
from normops.errors import NoMemoryBehindError
from normops.numba_backend import loader, team
from normops.numba_backend.job import JOB, VECTOR_BYTES
from normops.numba_backend.planner import Schedule

_DATA_PTR = sys.intern("data_ptr")
_METH_FASTCALL = 0x80
_NEUTRAL = {
    name: np.repeat(np.array([[1], [0]], dtype), VECTOR_BYTES, 1) for name, dtype in DTYPES.items()
}
"""What is read in place of an absent gamma and an absent beta."""

_new_builtin = team.python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _method() -> _Method:
    method = _Method(b"normops_kernel", loader.load("runtime")["entry"], _METH_FASTCALL, None)
    team.python_function("Py_IncRef", None, ctypes.py_object)(method)  # Built-ins point into it.
    return method


def launcher(schedule: Schedule, beside_torch: bool) -> Callable[..., int]:
    """`launch(threads, parallel, eps, *arrays)`, with the arrays in the order of `job.ARRAYS`."""
    variant = schedule.variant
    job = np.zeros((), JOB)
    for name, value in schedule.fields.items():
        job[name] = value
    for name, fields in schedule.arrays.items():
        for field, value in fields.items():
            job[name][field] = value
    for name, neutral in zip("cd", _NEUTRAL[variant.parameter_dtype], strict=True):
        job[name]["address"] = neutral.ctypes.data
    kernel = loader.load(variant.direction, variant)
    job["work"], job["finish"] = kernel["work"], kernel["finish"]
    if any(job[name]["staging"] >= 0 for name in "xbd"):
        job["gather"] = loader.load("gather", DTYPES[variant.dtype].itemsize)["gather"]
    job["none"], job["ndarray"], job["data_ptr"] = id(None), id(np.ndarray), id(_DATA_PTR)
    job["no_data"], job["team"] = id(NoMemoryBehindError), team.ADDRESS
    if beside_torch:
        job["member"], job["thread_number"] = loader.load("runtime")["member"], team.openmp()[1]
    launch: Callable[..., int] = _new_builtin(ctypes.addressof(_method()), job.tobytes(), None)
    return launch
