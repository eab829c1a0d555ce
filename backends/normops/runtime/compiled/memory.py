"""Raw memory, atomics and C calls. Every address and every word is an int64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types

from normops.runtime.compiled.primitives import (
    I8,
    I32,
    I64,
    POINTER,
    Value,
    call,
    on_stack,
    primitive,
)
from normops.runtime.records import LAUNCH, LINE, MAILBOX

WORD = 8
INT = 0xFFFFFFFF
"""The bits of a word that a C int fills."""
OBJECT_BYTES = object.__basicsize__
"""The head of a Python object. It ends with the type, and an ndarray goes on with its data."""


def record_maker(dtype: np.dtype[Any]) -> Callable[..., Any]:
    """A primitive that makes an address a record of `dtype`."""
    pointer = ir.ArrayType(I8, dtype.itemsize).as_pointer()
    return primitive(numba.from_dtype(dtype))(lambda builder, a: builder.inttoptr(a.ir, pointer))


launch_at, mailbox_at = record_maker(LAUNCH), record_maker(MAILBOX)


def stack_maker(size: int) -> Callable[..., int]:
    """A primitive that reserves `size` unfilled bytes in the caller's frame."""

    def reserve(builder: Any) -> Any:
        return builder.ptrtoint(on_stack(builder, ir.ArrayType(I8, size), LINE), I64)

    return primitive(types.int64)(reserve)


def _word(builder: Any, address: Value) -> Any:
    return builder.inttoptr(address.ir, I64.as_pointer())


@primitive(types.int64)
def peek(builder: Any, address: Value) -> Any:
    return builder.load_atomic(_word(builder, address), "acquire", 8)


@primitive(types.none)
def poke(builder: Any, address: Value, value: Value) -> None:
    builder.store_atomic(value.ir, _word(builder, address), "release", 8)


@primitive(types.int64)
def fetch_add(builder: Any, address: Value, amount: Value) -> Any:
    return builder.atomic_rmw("add", _word(builder, address), amount.ir, "monotonic")


@primitive(types.boolean)
def exchange(builder: Any, address: Value, expected: Value, new: Value) -> Any:
    """Replace the word if it is `expected`, and say whether it was."""
    outcome = builder.cmpxchg(_word(builder, address), expected.ir, new.ir, "seq_cst")
    return builder.extract_value(outcome, 1)


@primitive(types.none)
def copy_bytes(builder: Any, target: Value, source: Value, size: Value) -> None:
    pointers = (builder.inttoptr(address.ir, POINTER) for address in (target, source))
    cgutils.raw_memcpy(builder, *pointers, size.ir, 1)


def _on_x86() -> bool:
    return str(binding.get_process_triple()).startswith("x86")


@primitive(types.none)
def pause(builder: Any) -> None:
    """Tell the core that this thread is spinning."""
    if _on_x86():
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.none)
def finish_streaming(builder: Any) -> None:
    """Order streaming stores before whatever follows."""
    if _on_x86():
        call(builder, "llvm.x86.sse.sfence", ir.VoidType())
    else:
        builder.fence("seq_cst")


@primitive(types.int64)
def lowest_bit(builder: Any, bits: Value) -> Any:
    return builder.cttz(bits.ir, ir.IntType(1)(1))


@primitive(types.int64)
def call_address(builder: Any, function: Value, *arguments: Value) -> Any:
    """Call a C function that takes words and returns one, or nothing."""
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    target = builder.inttoptr(function.ir, kind.as_pointer())
    return builder.call(target, [argument.ir for argument in arguments])


def c_function(name: str, result: Any = types.int64) -> Callable[..., Any]:
    """A primitive that calls a function of C or of Python's C API with words."""
    returned = {types.int64: I64, types.int32: I32, types.float64: ir.DoubleType()}[result]
    return primitive(result)(
        lambda builder, *words: call(builder, name, returned, *(word.ir for word in words))
    )
