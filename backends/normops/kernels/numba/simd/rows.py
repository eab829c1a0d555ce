"""A row: a pointer that knows its dtype and the vectors it is read in.

Conversion happens in `load` and `store`, so that one kernel serves every dtype.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from normops.arrays import dtype_named
from normops.kernels.numba.job import tile_rows
from normops.kernels.numba.simd.conversions import STORED, pack, unpack
from normops.kernels.numba.simd.partial import load_first, store_first
from normops.kernels.numba.simd.vectors import Format, VectorType, resize
from normops.runtime.compiled.primitives import (
    I32,
    I64,
    POINTER,
    Value,
    broadcast,
    constant,
    fetch,
    on_stack,
    primitive,
    represent,
    types,
)
from normops.runtime.records import LINE

Row = Any


@dataclass(frozen=True)
class Storage:
    dtype: str
    form: Format
    exactly: bool = True
    """Whether stores round ties to even. See `conversions.pack`."""
    private: bool = False
    """Working memory, which holds vectors as they are."""

    @property
    def ir(self) -> Any:
        return ir.VectorType(STORED[self.dtype], self.form.lanes)

    @property
    def itemsize(self) -> int:
        return dtype_named(self.dtype).itemsize


class RowType(types.Type):  # type: ignore[misc]
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        flags = "e" * storage.exactly + "p" * storage.private
        super().__init__(f"Row_{storage.dtype}_{VectorType(storage.form)}_{flags}")


represent(RowType, lambda kind: POINTER)


def row_maker(storage: Storage) -> Callable[..., Row]:
    """A primitive that makes an address a row of `storage`."""
    return primitive(RowType(storage))(lambda builder, a: builder.inttoptr(a.ir, POINTER))


def _working(row: Any, form: Format) -> Any:
    return RowType(Storage(f"float{row.storage.form.bits}", form, private=True))


@primitive(lambda row, address: row)
def at(builder: Any, like: Value, address: Value) -> Any:
    """A row of the same kind at another address."""
    return builder.inttoptr(address.ir, POINTER)


@primitive(lambda row, address: _working(row, row.storage.form))
def scratch_at(builder: Any, like: Value, address: Value) -> Any:
    """Working memory for the vectors of `like`."""
    return builder.inttoptr(address.ir, POINTER)


@primitive(lambda row: RowType(replace(row.storage, exactly=True)))
def ties_to_even(builder: Any, row: Value) -> Any:
    return row.ir


def _tile_format(row: Any) -> Format:
    form = row.storage.form
    return Format(64, tile_rows(form.lanes, form.short, form.across))


@primitive(lambda row: _working(row, _tile_format(row)))
def per_row(builder: Any, like: Value) -> Any:
    """One accumulator on the stack for each row of a tile, read as a vector of float64."""
    element, count = like.type.storage.form.ir.element, _tile_format(like.type).lanes
    slots = on_stack(builder, ir.ArrayType(element, count), LINE)
    builder.store(ir.Constant(slots.type.pointee, None), slots)
    return builder.bitcast(slots, POINTER)


@primitive(lambda row, size: row, implements=operator.add, on=[(RowType, types.Integer)])
def _advance(builder: Any, row: Value, size: Value) -> Any:
    """`row + size` lies `size` bytes further on."""
    return builder.gep(row.ir, [size.ir])


@primitive(types.int64)
def address_of(builder: Any, row: Value) -> Any:
    return builder.ptrtoint(row.ir, I64)


@primitive(types.int64)
def lanes(builder: Any, row: Value) -> Any:
    return I64(row.type.storage.form.lanes)


@primitive(types.int64)
def itemsize(builder: Any, row: Value) -> Any:
    return I64(row.type.storage.itemsize)


@primitive(types.boolean)
def is_short(builder: Any, row: Value) -> Any:
    """Whether the row is known to fit in one vector."""
    return ir.IntType(1)(row.type.storage.form.short)


@primitive(types.boolean)
def is_double(builder: Any, row: Value) -> Any:
    """Whether the row's arithmetic is in float64."""
    storage = row.type.storage
    return ir.IntType(1)(storage.itemsize == 8 if storage.private else storage.form.bits == 64)


@primitive(lambda row: VectorType(row.storage.form))
def zeros(builder: Any, row: Value) -> Any:
    return constant(row.type.storage.form.ir, 0)


def _element(builder: Any, row: Value, index: Any, pointee: Any) -> Any:
    offset = builder.mul(index, I64(row.type.storage.itemsize))
    return builder.bitcast(builder.gep(row.ir, [offset]), pointee.as_pointer())


@primitive(lambda row, index, count: VectorType(row.storage.form))
def load(builder: Any, row: Value, index: Value, count: Value) -> Any:
    """`count` elements from `index` on, then zeros. A full, constant count costs no mask."""
    storage = row.type.storage
    raw = load_first(builder, _element(builder, row, index.ir, storage.ir), storage.ir, count.ir)
    if storage.private:
        return resize(builder, raw, storage.form.ir)
    return unpack(builder, raw, storage.dtype, storage.form)


def _packed(builder: Any, storage: Storage, vector: Value) -> Any:
    if storage.private:
        return resize(builder, vector.ir, storage.ir)
    return pack(builder, vector.ir, storage.dtype, storage.form, storage.exactly)


@primitive(types.none)
def store(
    builder: Any, row: Value, index: Value, count: Value, vector: Value, streaming: Value
) -> None:
    """Write `count` elements. Streaming takes a full vector that starts on a cache line."""
    storage = row.type.storage
    raw, pointer = _packed(builder, storage, vector), _element(builder, row, index.ir, storage.ir)
    with builder.if_else(streaming.ir) as (past_the_cache, plainly):
        with past_the_cache:
            written = builder.store(raw, pointer, min(LINE, storage.form.lanes * storage.itemsize))
            written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            # Without this, LLVM merges the two stores and drops the hint.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        with plainly:
            store_first(builder, pointer, raw, count.ir)


@primitive(types.float64, implements=operator.getitem, on=[(RowType, types.Integer)])
def _read(builder: Any, row: Value, index: Value) -> Any:
    dtype = row.type.storage.dtype
    raw = builder.load(_element(builder, row, index.ir, ir.VectorType(STORED[dtype], 1)), align=1)
    return builder.extract_element(unpack(builder, raw, dtype, Format(64, 1)), I32(0))


@primitive(types.none, implements=operator.setitem, on=[(RowType, types.Integer, types.Float)])
def _write(builder: Any, row: Value, index: Value, value: Value) -> None:
    element = STORED[row.type.storage.dtype]
    assert row.type.storage.private
    builder.store(resize(builder, value.ir, element), _element(builder, row, index.ir, element))


@primitive(lambda values, index, like: VectorType(like.storage.form))
def spread(builder: Any, values: Value, index: Value, like: Value) -> Any:
    """One element of working memory in every lane of a vector of `like`."""
    vector = like.type.storage.form.ir
    element = builder.load(_element(builder, values, index.ir, vector.element))
    return broadcast(builder, element, vector.count)


def _prefetch(builder: Any, row: Value, index: Value, size: int) -> None:
    start = _element(builder, row, index.ir, POINTER.pointee)
    for offset in range(0, size, LINE):
        fetch(builder, builder.gep(start, [I64(offset)]))


@primitive(types.none)
def prefetch(builder: Any, row: Value, index: Value) -> None:
    """Ask for the cache lines of one vector. Any address will do."""
    _prefetch(builder, row, index, row.type.storage.form.lanes * row.type.storage.itemsize)


@primitive(types.none)
def prefetch_line(builder: Any, row: Value, index: Value) -> None:
    _prefetch(builder, row, index, 1)
