"""exp, on vectors."""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir

from normops.runtime.compiled.primitives import Value, call, constant, primitive, suffix

_DEGREES = {2: 4, 4: 7, 8: 13}
"""Of the Taylor series, by the bytes of the result that it serves."""
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
"""In two parts. The first has so few bits that its product with an exponent is exact."""


@primitive(lambda power, like: power)
def exp(builder: Any, power: Value, like: Value) -> Any:
    """e**power, as precise as the row `like` needs. The result must be a normal number."""
    form, itemsize = power.type.form, like.type.storage.itemsize
    floats, words = form.ir, ir.VectorType(ir.IntType(form.bits), form.lanes)
    fraction_bits = 23 if form.bits == 32 else 52

    def muladd(*values: Any) -> Any:
        operands = (constant(floats, v) if isinstance(v, float) else v for v in values)
        return call(builder, f"llvm.fmuladd.{suffix(floats)}", floats, *operands)

    # power = n * ln 2 + rest. Adding `big` rounds to the integer n, and leaves it in the low bits.
    big = 1.5 * 2.0**fraction_bits
    rounded = muladd(power.ir, 1 / math.log(2), big)
    n, rest = builder.fsub(rounded, constant(floats, big)), power.ir
    for part in _LN2[form.bits] if itemsize > 2 else (math.log(2),):
        rest = muladd(n, -part, rest)
    series: Any = 1 / math.factorial(_DEGREES[itemsize])
    for degree in reversed(range(_DEGREES[itemsize])):
        series = muladd(series, rest, 1 / math.factorial(degree))
    exponent = builder.shl(builder.bitcast(rounded, words), constant(words, fraction_bits))
    return builder.bitcast(builder.add(builder.bitcast(series, words), exponent), floats)
