"""Emits the conversions between the bits in memory and vectors of float32 or float64."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from normops.arrays import CODES
from normops.kernels.numba.simd.codes import encode
from normops.kernels.numba.simd.vectors import F32, F64, Format, resize
from normops.runtime import target
from normops.runtime.compiled.primitives import I8, I16, I32, call, constant, shuffle, suffix

STORED = {"float64": F64, "float32": F32, "float16": I16, "bfloat16": I16}
STORED |= dict.fromkeys(CODES, I8)


class _Half(ir.types.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "half"


def unpack(builder: Any, raw: Any, dtype: str, form: Format) -> Any:
    """Consecutive elements as a vector."""
    if dtype == "bfloat16" and form.paired:
        words = builder.bitcast(raw, ir.VectorType(I32, form.lanes // 2))
        even = builder.shl(words, constant(words.type, 16))
        odd = builder.and_(words, constant(words.type, 0xFFFF0000))
        return builder.bitcast(shuffle(builder, even, odd, range(form.lanes)), form.ir)
    if dtype == "bfloat16":
        words = builder.zext(raw, ir.VectorType(I32, form.lanes))
        raw = _as(builder, builder.shl(words, constant(words.type, 16)), F32)
    elif dtype == "float16":
        raw = _from_half(builder, raw)
    return resize(builder, shuffle(builder, raw, raw, form.order), form.ir)


def pack(builder: Any, vector: Any, dtype: str, form: Format, exactly: bool) -> Any:
    """A vector as consecutive elements, each the nearest value of `dtype`.

    Unless `exactly` is set, bfloat16 takes two short cuts: ties go away from zero, and
    NaN must have its lower half clear, as it has when no operand is wider than bfloat16.
    """
    if dtype in CODES:
        return encode(builder, vector, dtype, form)
    lanes, halfwords = form.lanes, ir.VectorType(I16, form.lanes)
    vector = resize(builder, vector, ir.VectorType(F64 if dtype == "float64" else F32, lanes))
    positions = [form.order.index(element) for element in range(lanes)]
    if dtype != "bfloat16":
        vector = shuffle(builder, vector, vector, positions)
        return _to_half(builder, vector) if dtype == "float16" else vector
    words = _as(builder, vector, I32)
    half = constant(words.type, 0x8000)
    if exactly:
        odd = builder.and_(builder.lshr(words, constant(words.type, 16)), constant(words.type, 1))
        half = builder.add(odd, constant(words.type, 0x7FFF))
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        words = builder.select(is_nan, constant(words.type, 0x7FC00000), words)
    rounded = builder.add(words, half)
    if not form.paired:
        return builder.trunc(builder.lshr(rounded, constant(words.type, 16)), halfwords)
    even = shuffle(builder, rounded, rounded, range(lanes // 2))
    odd = shuffle(builder, rounded, rounded, range(lanes // 2, lanes))
    even = builder.lshr(even, constant(even.type, 16))
    odd = builder.and_(odd, constant(odd.type, 0xFFFF0000))
    return builder.bitcast(builder.or_(even, odd), halfwords)


def _as(builder: Any, vector: Any, element: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(element, vector.type.count))


def _from_half(builder: Any, raw: Any) -> Any:
    floats = ir.VectorType(F32, raw.type.count)
    if target.converts_half():
        return builder.fpext(_as(builder, raw, _Half()), floats)
    words = builder.sext(raw, ir.VectorType(I32, raw.type.count))
    body = builder.and_(
        builder.shl(words, constant(words.type, 13)), constant(words.type, 0x0FFFE000)
    )
    size = _as(builder, builder.fmul(_as(builder, body, F32), constant(floats, 2.0**112)), I32)
    special = builder.icmp_unsigned(">=", body, constant(words.type, 0x0F800000))
    size = builder.select(special, builder.or_(body, constant(words.type, 0x7F800000)), size)
    sign = builder.and_(words, constant(words.type, 0x80000000))
    return _as(builder, builder.or_(size, sign), F32)


def _to_half(builder: Any, vector: Any) -> Any:
    floats, words = vector.type, ir.VectorType(I32, vector.type.count)
    if target.converts_half():
        return _as(builder, builder.fptrunc(vector, ir.VectorType(_Half(), floats.count)), I16)

    def limit(which: str, bits: Any, bound: int) -> Any:
        return call(builder, f"llvm.{which}.{suffix(words)}", words, bits, constant(words, bound))

    bits = _as(builder, vector, I32)
    size = limit("umin", builder.and_(bits, constant(words, 0x7FFFFFFF)), 0x47800000)
    # Adding 2**13 times the leading power of two rounds away all but eleven bits.
    power = limit("umax", builder.and_(size, constant(words, 0x7F800000)), 0x38800000)
    magic = builder.fmul(_as(builder, power, F32), constant(floats, 2.0**13))
    rounded = builder.fsub(builder.fadd(_as(builder, size, F32), magic), magic)
    body = _as(builder, builder.fmul(rounded, constant(floats, 2.0**-112)), I32)
    body = builder.lshr(body, constant(words, 13))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    sign = builder.and_(builder.lshr(bits, constant(words, 16)), constant(words, 0x8000))
    half = builder.or_(builder.select(is_nan, constant(words, 0x7E00), body), sign)
    return builder.trunc(half, ir.VectorType(I16, floats.count))
