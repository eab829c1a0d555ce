"""Emits loads and stores of the first `count` elements of a vector. A constant count is free."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from normops.kernels.numba.simd.vectors import below
from normops.runtime import target
from normops.runtime.compiled.primitives import I32, I64, broadcast, call, constant, suffix


def _load(builder: Any, pointer: Any, kind: Any, count: Any) -> Any:
    mask, name = (
        below(builder, list(range(kind.count)), count),
        f"llvm.masked.load.{suffix(kind)}.p0",
    )
    pointer = builder.bitcast(pointer, kind.as_pointer())
    return call(builder, name, kind, pointer, I32(1), mask, constant(kind, 0))


def _store(builder: Any, pointer: Any, raw: Any, count: Any) -> None:
    mask = below(builder, list(range(raw.type.count)), count)
    pointer, name = builder.bitcast(pointer, raw.type.as_pointer()), "llvm.masked.store"
    call(builder, f"{name}.{suffix(raw.type)}.p0", ir.VoidType(), raw, pointer, I32(1), mask)


def _per_word(kind: Any) -> int:
    """Before AVX-512 a mask covers 32-bit words, and LLVM would branch on each smaller element."""
    narrow = isinstance(kind.element, ir.IntType) and target.register_bytes() < 64
    return 32 // int(kind.element.width) if narrow else 1


def _split(builder: Any, pointer: Any, count: Any, per_word: int) -> tuple[Any, Any, Any]:
    """The number of whole words, the address after them, and how many elements are left there."""
    whole = builder.udiv(count, I64(per_word))
    after = builder.gep(builder.bitcast(pointer, I32.as_pointer()), [whole])
    return whole, after, builder.urem(count, I64(per_word))


def load_first(builder: Any, pointer: Any, kind: Any, count: Any) -> Any:
    """The other elements are zero."""
    if (per_word := _per_word(kind)) == 1:
        return _load(builder, pointer, kind, count)
    whole, after, left = _split(builder, pointer, count, per_word)
    places = list(range(kind.count // per_word))
    words = _load(builder, pointer, ir.VectorType(I32, len(places)), whole)
    last = builder.bitcast(_load(builder, after, ir.VectorType(kind.element, per_word), left), I32)
    index = broadcast(builder, builder.trunc(whole, I32), len(places))
    is_last = builder.icmp_signed("==", ir.Constant(index.type, places), index)
    words = builder.select(is_last, broadcast(builder, last, len(places)), words)
    return builder.bitcast(words, kind)


def store_first(builder: Any, pointer: Any, raw: Any, count: Any) -> None:
    if (per_word := _per_word(raw.type)) == 1:
        _store(builder, pointer, raw, count)
        return
    whole, after, left = _split(builder, pointer, count, per_word)
    words = builder.bitcast(raw, ir.VectorType(I32, raw.type.count // per_word))
    _store(builder, pointer, words, whole)
    with builder.if_then(builder.icmp_signed("!=", left, I64(0))):
        last = builder.extract_element(words, whole)
        _store(
            builder, after, builder.bitcast(last, ir.VectorType(raw.type.element, per_word)), left
        )
