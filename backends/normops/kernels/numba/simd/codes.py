"""Emits the rounding of a vector to the bytes of int8 or float8_e4m3fn."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from normops.kernels.numba.simd.vectors import Format
from normops.operations.options import LARGEST_CODES
from normops.runtime.compiled.primitives import I8, I16, constant, shuffle


def encode(builder: Any, vector: Any, dtype: str, form: Format) -> Any:
    """The nearest codes, as consecutive bytes. Values saturate. In int8, NaN becomes zero."""
    words = (_int8 if dtype == "int8" else _float8)(builder, vector, form)
    if not form.paired:
        return builder.trunc(words, ir.VectorType(I8, form.lanes))
    half = form.lanes // 2
    even, odd = (shuffle(builder, words, words, range(at, at + half)) for at in (0, half))
    even = builder.and_(even, constant(even.type, 0xFF))
    pairs = builder.or_(even, builder.shl(odd, constant(odd.type, 8)))
    return builder.bitcast(
        builder.trunc(pairs, ir.VectorType(I16, half)), ir.VectorType(I8, form.lanes)
    )


def _terms(form: Format) -> tuple[Any, int]:
    """The integers that are as wide as a lane, and the bits of a lane's fraction."""
    return ir.VectorType(ir.IntType(form.bits), form.lanes), 23 if form.bits == 32 else 52


def _limited(builder: Any, vector: Any, sign: str, bound: float) -> Any:
    """The bound, wherever the vector is not on that side of it."""
    limit = constant(vector.type, bound)
    return builder.select(builder.fcmp_ordered(sign, vector, limit), vector, limit)


def _int8(builder: Any, vector: Any, form: Format) -> Any:
    """Adding a large number rounds to an integer, and leaves that in the low bits."""
    words, fraction_bits = _terms(form)
    value = _limited(builder, _limited(builder, vector, "<", 127.0), ">", -128.0)
    rounded = builder.fadd(value, constant(form.ir, 1.5 * 2.0**fraction_bits))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.select(is_nan, constant(words, 0), builder.bitcast(rounded, words))


def _float8(builder: Any, vector: Any, form: Format) -> Any:
    """A code is eight times the number of its power of two, plus its count of steps.

    A step is an eighth of that power. Adding a number whose last place is one step rounds the
    value, and leaves the count in the low bits.
    """
    words, fraction_bits = _terms(form)
    sign_bit, bias = 1 << form.bits - 1, 127 if form.bits == 32 else 1023
    bits = builder.bitcast(vector, words)
    size = builder.bitcast(builder.and_(bits, constant(words, sign_bit - 1)), form.ir)
    size = _limited(builder, size, "<", LARGEST_CODES["float8_e4m3fn"])
    normal = builder.bitcast(_limited(builder, size, ">", 2.0**-6), words)
    power = builder.and_(normal, constant(words, sign_bit - (1 << fraction_bits)))
    # The low bits of `large` make 2**-6 the power with the number zero.
    larger = ((fraction_bits - 3) << fraction_bits) + -8 * (bias - 6) % 256
    large = builder.bitcast(builder.add(power, constant(words, larger)), form.ir)
    count = builder.bitcast(builder.fadd(size, large), words)
    code = builder.add(count, builder.lshr(power, constant(words, fraction_bits - 3)))
    sign = builder.and_(builder.lshr(bits, constant(words, form.bits - 8)), constant(words, 0x80))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.select(is_nan, constant(words, 0x7F), builder.or_(code, sign))
