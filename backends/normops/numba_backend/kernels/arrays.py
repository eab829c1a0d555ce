"""Reads and makes Python's arrays from C, in a fraction of the time that Python takes.

NumPy arrays are read from their public struct. Tensors go through DLPack's exchange API.
"""

from __future__ import annotations

from typing import Any

from normops.numba_backend.job import BLANK, LINE, MOST_AXES, READER
from normops.numba_backend.kernels.machine import (
    INT,
    OBJECT_BYTES,
    WORD,
    c_function,
    call_address,
    copy_bytes,
    peek,
    poke,
    record_maker,
    stack_maker,
)
from normops.numba_backend.kernels.primitives import inline

_MOST_ARRAYS, _BLANK_BYTES = 5, BLANK.itemsize
# Offsets in PyArrayObject, and in its descr of the word with kind, byte order and type number.
_NDIM, _SHAPE, _STRIDES, _DESCR = (OBJECT_BYTES + WORD * field for field in (1, 2, 3, 5))
_DTYPE = OBJECT_BYTES + WORD
_TENSOR_AT, _SIZES_AT = (BLANK.fields[name][1] for name in ("data", "sizes"))  # type: ignore[index]

_reader_at, _blank_at = record_maker(READER), record_maker(BLANK)
_blank_space = stack_maker(_BLANK_BYTES)
_key_space = stack_maker(_MOST_ARRAYS * 2 * (1 + MOST_AXES) * WORD)
bytes_of, _new_bytes = c_function("PyBytes_AsString"), c_function("PyBytes_FromStringAndSize")
_clear_error, _no_memory = c_function("PyErr_Clear"), c_function("PyErr_NoMemory")
_allocate, _as_integer = c_function("PyMem_RawMalloc"), c_function("PyLong_AsSsize_t")
_call_method, _forget = c_function("PyObject_VectorcallMethod"), c_function("Py_DecRef")
_object_space = stack_maker(WORD)


def fingerprint(template: int, arguments: int, count: int) -> int:
    """The built-in `(*arrays)`: bytes that determine their layouts, or none for other objects."""
    reader, space, start = _reader_at(bytes_of(template)), _blank_space(), _key_space()
    tensor, end, index = _blank_at(space), start, 0
    while index < count and index < _MOST_ARRAYS:
        array = peek(arguments + index * WORD)
        kind = peek(array + OBJECT_BYTES - WORD)
        index += 1
        ndim, dtype, device, shape, strides = -1, 0, 0, 0, 0
        if array == reader.none:
            ndim, dtype = 0, -1
        elif kind == reader.ndarray:
            ndim, dtype = peek(array + _NDIM) & INT, peek(peek(array + _DESCR) + _DTYPE)
            shape, strides = peek(array + _SHAPE), peek(array + _STRIDES)
        elif kind == reader.tensor or kind == reader.parameter:
            failed = call_address(reader.describe, array, space + _TENSOR_AT) & INT
            if failed or not _holds_its_values(reader, arguments + (index - 1) * WORD, tensor):
                _clear_error()
            else:
                ndim, dtype, device = tensor.form & INT, tensor.form, tensor.device
                shape, strides = tensor.shape, tensor.strides
        if not 0 <= ndim <= MOST_AXES:
            end = start
            break
        poke(end, ndim + (device << 8))
        poke(end + WORD, dtype)
        end += 2 * WORD
        while ndim:
            ndim -= 1
            poke(end, peek(shape + ndim * WORD))
            poke(end + WORD, peek(strides + ndim * WORD))
            end += 2 * WORD
    return _new_bytes(start, end - start)  # type: ignore[no-any-return]


@inline
def _holds_its_values(reader: Any, argument: int, tensor: Any) -> bool:
    """DLPack also describes a tensor that is negated, or has no memory or too little of it."""
    negated = _call_method(reader.is_neg, argument, 1, 0)
    _forget(negated)
    if negated != reader.false:
        return False
    itemsize, span = (tensor.form >> 40 & 0xFF) // 8, 1
    for axis in range(tensor.form & INT):
        span += (peek(tensor.shape + axis * WORD) - 1) * peek(tensor.strides + axis * WORD)
    offset = ask(reader.storage_offset, argument)
    if offset < 0 or tensor.data + tensor.offset == offset * itemsize:  # The storage is null.
        return False
    storage = _object_space()
    poke(storage, _call_method(reader.untyped_storage, argument, 1, 0))
    if peek(storage) == 0:
        return False
    size = ask(reader.nbytes, storage)
    _forget(peek(storage))
    return (offset + span) * itemsize <= size  # type: ignore[no-any-return]


@inline
def ask(method: int, argument: int) -> int:
    """The integer that a method of the object at `argument` returns; or -1, with an exception."""
    number = _call_method(method, argument, 1, 0)
    if number == 0:
        return -1
    value: int = _as_integer(number)
    _forget(number)
    return value


def new_tensor(template: int, arguments: int, count: int) -> int:
    """The built-in `()`: an unfilled tensor. One block holds its description and its values."""
    model, result = bytes_of(template), _blank_space()
    block = _allocate(_BLANK_BYTES + LINE + _blank_at(model).size)
    if block == 0:
        return _no_memory()  # type: ignore[no-any-return]
    copy_bytes(block, model, _BLANK_BYTES)
    blank = _blank_at(block)
    blank.data = (block + _BLANK_BYTES + LINE - 1) & -LINE
    blank.shape, blank.strides = block + _SIZES_AT, block + _SIZES_AT + MOST_AXES * WORD
    return 0 if call_address(blank.wrap, block, result) & INT else peek(result)
