"""Calls a kernel that is planned already, without a frame of Python between."""

from __future__ import annotations

import math

from normops.runtime.compiled.memory import WORD, c_function, peek, poke, record_maker, stack_maker
from normops.runtime.compiled.objects import (
    as_float,
    bytes_of,
    call_with,
    clear_error,
    dict_item,
    fingerprint,
    forget,
    keep,
    new_tuple,
    set_item,
    type_of,
)
from normops.runtime.compiled.primitives import inline
from normops.runtime.records import READER

_OP, _OPERANDS, _EPS, _OPTIONS, _OUT, _BACKEND, _ROUTE = (WORD * place for place in range(7))
_reader_at, _argument_space = record_maker(READER), stack_maker(4 * WORD)
_attribute, _fingerprint = c_function("PyObject_GetAttr"), inline(fingerprint)


def run_planned(template: int, arguments: int, count: int) -> int:
    """A built-in like `dispatch.run`, which it leaves every call to that has no plan."""
    reader, eps, kernel = _reader_at(bytes_of(template)), peek(arguments + _EPS), 0
    if count == 7 and type_of(eps) == reader.float and 0.0 <= as_float(eps) < math.inf:
        kernel = _planned(template, arguments)
    if kernel == 0:
        clear_error()  # An option may be unhashable.
        return call_with(reader.run, arguments, count, 0)  # type: ignore[no-any-return]
    given = _argument_space()
    poke(given, peek(arguments + _OPERANDS))
    poke(given + WORD, eps)
    poke(given + 2 * WORD, peek(arguments + _OUT))
    results = call_with(kernel, given, 3, 0)
    forget(kernel)
    return results  # type: ignore[no-any-return]


@inline
def _planned(template: int, arguments: int) -> int:
    """A new reference to the kernel under the key that `dispatch.run` would make; or zero."""
    reader, given, kernel = _reader_at(bytes_of(template)), _argument_space(), 0
    names, key = _attribute(peek(arguments + _OP), reader.inputs), new_tuple(5)
    if names != 0 and key != 0:
        poke(given, names)
        poke(given + WORD, peek(arguments + _OPERANDS))
        poke(given + 2 * WORD, peek(arguments + _OUT))
        poke(given + 3 * WORD, peek(arguments + _OPTIONS))
        layouts = _fingerprint(template, given, 4)
        _put(key, 0, peek(arguments + _OP))
        _put(key, 1, peek(arguments + _OPTIONS))
        _put(key, 2, peek(arguments + _BACKEND))
        _put(key, 3, peek(arguments + _ROUTE))
        set_item(key, 4, layouts)
        kernel = dict_item(reader.plans, key) if layouts != 0 else 0
        keep(kernel)
    forget(names)
    forget(key)
    return kernel


@inline
def _put(key: int, place: int, value: int) -> None:
    keep(value)
    set_item(key, place, value)
