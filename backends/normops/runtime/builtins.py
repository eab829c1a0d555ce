"""The runtime's compiled functions: they launch a job, and quickly read and make arrays."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normops.runtime import loader
from normops.runtime.c_api import builtin, python_function
from normops.runtime.records import (
    BLANK,
    BLANK_ARRAY,
    LAUNCH_FIELDS,
    MOST_AXES,
    MOST_JOB_BYTES,
    READER,
    TENSOR_METHODS,
    words,
)

_NEW_FROM_DESCR = 94
"""The place of PyArray_NewFromDescr in the table of NumPy's C API, which never changes."""
_pointer_in = python_function(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
_DL_MAJOR, _DL_CPU, _DL_FLOAT = 1, 1, 2
_DL_CODES = {"int8": 0, "bfloat16": 4, "float8_e4m3fn": 10}
_DL_TABLE = np.dtype(
    [("major", "u4"), ("minor", "u4"), ("_", "i8", 3), ("wrap", "i8"), ("describe", "i8")]
)


def functions() -> dict[str, int]:
    """The addresses of what `compiled.entry` exports."""
    return loader.load("normops.runtime.compiled.entry", None, _reads_arrays_rightly)


def launcher(
    job: NDArray[Any],
    operands: Sequence[str],
    results: Mapping[str, Callable[[], Any]],
    prepare: Callable[[], tuple[Any, ...]] | None,
    complete: Callable[..., None],
    *owned: object,
    entry: int = 0,
) -> Callable[..., Any]:
    """The kernel `(operands, eps, out)` that runs `job`, a record that starts with `LAUNCH`.

    The job has a field for each operand and result, which starts with a word for its address.
    `results` has each result's allocator. `owned` is whatever else the job has addresses of.
    """
    assert job.itemsize <= MOST_JOB_BYTES
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    held: dict[str, object] = {"none": None, "ndarray": np.ndarray}
    held["data_ptr"] = getattr(tensor, "data_ptr", None)
    held |= {"complete": complete} | ({"prepare": prepare} if prepare else {})
    for field, value in held.items():
        job[field] = id(value)
    job["size"], job["operand_count"], job["result_count"] = (
        job.itemsize,
        len(operands),
        len(results),
    )
    table: list[tuple[str, object]] = [*((name, name) for name in operands), *results.items()]
    fields: Any = job.dtype.fields
    rows = np.array([(id(value), fields[name][1]) for name, value in table], np.int64)
    template = job.tobytes() + rows.tobytes()
    return builtin(entry or functions()["entry"], template, held, table, *owned)


def _reads_arrays_rightly(variant: None, addresses: dict[str, int]) -> bool:
    """Compiled code reads Python's and NumPy's objects at fixed offsets, which could move."""
    x, found = np.arange(24.0).reshape(4, 6), []
    others = x[:3], x.reshape(6, 4), x.T.copy().T, x.view(np.int64), x.astype(">f8"), None
    fingerprint = _reading(addresses["fingerprint"], False)

    job = np.zeros((), np.dtype([*LAUNCH_FIELDS, *words("x", "y")]))

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # type: ignore[untyped-decorator]
    def note(address: int, *items: int) -> None:
        found.append(np.frombuffer(ctypes.string_at(address, job.itemsize), job.dtype))

    job["work"], job["items"] = ctypes.cast(note, ctypes.c_void_p).value, 1
    allocate = array_allocator(x.shape, x.dtype, addresses["new_array"])
    assert allocate
    kernel = launcher(job, ["x"], {"y": allocate}, None, print, entry=addresses["entry"])
    y = kernel({"x": x}, 0.5, None)
    keys = [fingerprint(("x",), {"x": array}, None, ()) for array in (x, y, *others)]
    given = [record[["x", "y", "eps"]].item() for record in found]
    distinct = keys[0] == keys[1] and len(set(keys)) == 1 + len(others) and all(keys)
    return distinct and given == [(x.ctypes.data, y.ctypes.data, 0.5)]


@functools.cache
def _exchange_table() -> Any:
    """torch's DLPack functions, or None if it has none of the version known here."""
    if capsule := getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None):
        address = _pointer_in(capsule, b"dlpack_exchange_api")
        (table,) = np.frombuffer(ctypes.string_at(address, _DL_TABLE.itemsize), _DL_TABLE)
        if table["major"] == _DL_MAJOR and table["describe"]:
            return table
    return None


@functools.cache
def fingerprinter(with_torch: bool) -> Callable[..., bytes]:
    """A quicker `arrays.keys.signature`. It is empty unless all are ndarrays, tensors or None."""
    return _reading(functions()["fingerprint"], with_torch)


def shortcut(
    with_torch: bool, plans: dict[Any, Any], run: Callable[..., Any]
) -> Callable[..., Any]:
    """A quicker `dispatch.run`, for the calls that are in `plans` under a compiled fingerprint."""
    return _reading(functions()["run_planned"], with_torch, plans=plans, run=run)


def _reading(address: int, with_torch: bool, **others: object) -> Callable[..., Any]:
    """The built-in of a compiled function whose template is a `READER`."""
    reader, held = np.zeros((), READER), {"none": None, "false": False, "float": float, **others}
    held |= {"ndarray": np.ndarray, "inputs": sys.intern("inputs")}
    if with_torch and (table := _exchange_table()) is not None:
        torch: Any = sys.modules["torch"]
        held |= {"tensor": torch.Tensor, "parameter": torch.nn.Parameter}
        held |= {name: getattr(torch.Tensor, name) for name in TENSOR_METHODS}
        held["nbytes"] = torch.UntypedStorage.nbytes
        reader["describe"] = table["describe"]
    for field, value in held.items():
        reader[field] = id(value)
    return builtin(address, reader.tobytes(), held)


def array_allocator(
    shape: tuple[int, ...], dtype: np.dtype[Any], address: int = 0
) -> Callable[[], Any] | None:
    """A quicker `np.empty`, if there can be one."""
    if len(shape) > MOST_AXES:
        return None
    table = _pointer_in(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
    blank = np.zeros((), BLANK_ARRAY)
    blank["new"] = ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))[_NEW_FROM_DESCR]
    blank["type"], blank["dtype"], blank["ndim"] = id(np.ndarray), id(dtype), len(shape)
    blank["shape"][: len(shape)] = shape
    return builtin(address or functions()["new_array"], blank.tobytes(), dtype)


def tensor_allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Any] | None:
    """A quicker `torch.empty` for the CPU, if there can be one."""
    if len(shape) > MOST_AXES or (table := _exchange_table()) is None:
        return None
    blank, code = np.zeros((), BLANK), _DL_CODES.get(dtype.name, _DL_FLOAT)
    blank["version"], blank["device"], blank["wrap"] = _DL_MAJOR, _DL_CPU, table["wrap"]
    blank["deleter"] = ctypes.cast(ctypes.pythonapi.PyMem_RawFree, ctypes.c_void_p).value
    blank["form"] = len(shape) | code << 32 | 8 * dtype.itemsize << 40 | 1 << 48
    blank["size"] = math.prod(shape) * dtype.itemsize
    blank["sizes"][:, : len(shape)] = shape, [math.prod(shape[a + 1 :]) for a in range(len(shape))]
    return builtin(functions()["new_tensor"], blank.tobytes())
