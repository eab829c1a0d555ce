"""Reads and makes Python's arrays from C, in a fraction of the time that Python takes.

NumPy arrays are read from their public struct. Tensors go through DLPack's exchange API.
"""

from __future__ import annotations

from typing import Any

from normops.runtime.compiled.memory import (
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
from normops.runtime.compiled.primitives import inline, types
from normops.runtime.records import BLANK, BLANK_ARRAY, LINE, MOST_AXES, READER

_MOST_ARRAYS, _MOST_OPTIONS, _BLANK_BYTES = 8, 8, BLANK.itemsize
# Offsets in PyArrayObject, and in its descr of the word with kind, byte order and type number.
_NDIM, _SHAPE, _STRIDES, _DESCR = (OBJECT_BYTES + WORD * field for field in (1, 2, 3, 5))
_DTYPE = OBJECT_BYTES + WORD
_TENSOR_AT, _SIZES_AT = (BLANK.fields[name][1] for name in ("data", "sizes"))  # type: ignore[index]

_reader_at, _blank_at = record_maker(READER), record_maker(BLANK)
_blank_array_at, _ARRAY_SHAPE_AT = record_maker(BLANK_ARRAY), BLANK_ARRAY.fields["shape"][1]  # type: ignore[index]
keep, call_with = c_function("Py_IncRef"), c_function("PyObject_Vectorcall")
new_tuple, set_item = c_function("PyTuple_New"), c_function("PyTuple_SetItem")
as_float = c_function("PyFloat_AsDouble", types.float64)
_blank_space = stack_maker(_BLANK_BYTES)
_key_space = stack_maker((_MOST_ARRAYS * 2 * (1 + MOST_AXES) + _MOST_OPTIONS) * WORD)
bytes_of, _new_bytes = c_function("PyBytes_AsString"), c_function("PyBytes_FromStringAndSize")
clear_error, _no_memory = c_function("PyErr_Clear"), c_function("PyErr_NoMemory")
_allocate, as_integer = c_function("PyMem_RawMalloc"), c_function("PyLong_AsSsize_t")
forget = c_function("Py_DecRef")
tuple_size, tuple_item = c_function("PyTuple_Size"), c_function("PyTuple_GetItem")
dict_item = c_function("PyDict_GetItemWithError")
_object_space = stack_maker(WORD)


@inline
def type_of(value: int) -> int:
    return peek(value + OBJECT_BYTES - WORD)  # type: ignore[no-any-return]


@inline
def data_of(job: Any, array: int) -> int:
    """The address of an array's first element; or -1, with an exception set."""
    if type_of(array) == job.ndarray:
        return peek(array + OBJECT_BYTES)  # type: ignore[no-any-return]
    return _ask(job.data_ptr, array)


def fingerprint(template: int, arguments: int, count: int) -> int:
    """The built-in `(names, operands, out, options)`, which `arrays.keys.signature` describes."""
    names, operands = peek(arguments), peek(arguments + WORD)
    out, options = peek(arguments + 2 * WORD), peek(arguments + 3 * WORD)
    reader, space, start = _reader_at(bytes_of(template)), _blank_space(), _key_space()
    tensor, end, named = _blank_at(space), start, tuple_size(names)
    if named >= _MOST_ARRAYS or tuple_size(options) > _MOST_OPTIONS:
        return _new_bytes(start, 0)  # type: ignore[no-any-return]
    for index in range(tuple_size(options)):
        poke(end, type_of(tuple_item(options, index)))
        end += WORD
    for index in range(named + 1):
        array = dict_item(operands, tuple_item(names, index)) if index < named else out
        array = array if array != 0 else reader.none
        kind = type_of(array)
        ndim, dtype, device, shape, strides = -1, 0, 0, 0, 0
        if array == reader.none:
            ndim, dtype = 0, -1
        elif kind == reader.ndarray:
            ndim, dtype = peek(array + _NDIM) & INT, peek(peek(array + _DESCR) + _DTYPE)
            shape, strides = peek(array + _SHAPE), peek(array + _STRIDES)
        elif kind == reader.tensor or kind == reader.parameter:
            failed = call_address(reader.describe, array, space + _TENSOR_AT) & INT
            if failed or not _holds_its_values(reader, array, tensor):
                clear_error()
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
def _holds_its_values(reader: Any, array: int, tensor: Any) -> bool:
    """DLPack also describes a tensor that is negated, or has no memory or too little of it."""
    negated = _method(reader.is_neg, array)
    forget(negated)
    if negated != reader.false:
        return False
    itemsize, span = (tensor.form >> 40 & 0xFF) // 8, 1
    for axis in range(tensor.form & INT):
        span += (peek(tensor.shape + axis * WORD) - 1) * peek(tensor.strides + axis * WORD)
    offset = _ask(reader.storage_offset, array)
    if offset < 0 or tensor.data + tensor.offset == offset * itemsize:  # The storage is null.
        return False
    storage = _method(reader.untyped_storage, array)
    if storage == 0:
        return False
    size = _ask(reader.nbytes, storage)
    forget(storage)
    return (offset + span) * itemsize <= size  # type: ignore[no-any-return]


@inline
def _method(method: int, owner: int) -> int:
    """A new reference to what a method without arguments returns; or zero, with an exception."""
    argument = _object_space()
    poke(argument, owner)
    return call_with(method, argument, 1, 0)  # type: ignore[no-any-return]


@inline
def _ask(method: int, owner: int) -> int:
    """The integer that a method returns; or -1, with an exception."""
    number = _method(method, owner)
    if number == 0:
        return -1
    value: int = as_integer(number)
    forget(number)
    return value


def new_array(template: int, arguments: int, count: int) -> int:
    """The built-in `()`: an unfilled NumPy array."""
    model = bytes_of(template)
    blank, shape = _blank_array_at(model), model + _ARRAY_SHAPE_AT
    keep(blank.dtype)  # The array takes this reference.
    return call_address(blank.new, blank.type, blank.dtype, blank.ndim, shape, 0, 0, 0, 0)  # type: ignore[no-any-return]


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
