"""SIMD vectors as Numba values. They are generic LLVM vectors, so any CPU can run them."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from normops.runtime import target
from normops.runtime.compiled.primitives import (
    I32,
    I64,
    Value,
    broadcast,
    call,
    constant,
    primitive,
    represent,
    shuffle,
    suffix,
    types,
)

F32, F64 = ir.FloatType(), ir.DoubleType()


@dataclass(frozen=True)
class Format:
    """The shape of a vector."""

    bits: int
    lanes: int
    paired: bool = False
    """Even elements come first, then odd ones: the cheapest way to unpack bfloat16."""
    across: bool = False
    """Each lane belongs to another row."""
    short: bool = False
    """One vector holds a whole row."""

    @property
    def ir(self) -> Any:
        return ir.VectorType(F32 if self.bits == 32 else F64, self.lanes)

    @property
    def scalar(self) -> Any:
        return types.float32 if self.bits == 32 else types.float64

    @property
    def order(self) -> list[int]:
        """For each lane, the element that it holds."""
        lanes = list(range(self.lanes))
        return lanes[::2] + lanes[1::2] if self.paired else lanes


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, form: Format) -> None:
        self.form = form
        flags = "p" * form.paired + "a" * form.across + "s" * form.short
        super().__init__(f"Vector{form.bits}x{form.lanes}{flags}")


represent(VectorType, lambda kind: kind.form.ir)

Vector = Any


def resize(builder: Any, value: Any, kind: Any) -> Any:
    """A float or a vector of floats, rounded or widened to that type."""
    if value.type == kind:
        return value
    widen = getattr(kind, "element", kind) == F64
    return builder.fpext(value, kind) if widen else builder.fptrunc(value, kind)


def _vector_among(*kinds: Any) -> Any:
    return next(kind for kind in kinds if isinstance(kind, VectorType))


def _operands(builder: Any, *values: Value) -> list[Any]:
    """The values as vectors: a scalar fills every lane."""
    vector = _vector_among(*(value.type for value in values)).form.ir
    return [
        value.ir
        if isinstance(value.type, VectorType)
        else broadcast(builder, resize(builder, value.ir, vector.element), vector.count)
        for value in values
    ]


_PAIRS = [(VectorType, VectorType), (VectorType, types.Float), (types.Float, VectorType)]


def _arithmetic(operation: object, instruction: str) -> None:
    @primitive(_vector_among, implements=operation, on=_PAIRS)
    def emit(builder: Any, a: Value, b: Value) -> Any:
        return getattr(builder, instruction)(*_operands(builder, a, b))


def _comparison(operation: object, sign: str) -> None:
    @primitive(types.int64, implements=operation, on=_PAIRS)
    def emit(builder: Any, a: Value, b: Value) -> Any:
        lanes = builder.fcmp_ordered(sign, *_operands(builder, a, b))
        return builder.zext(builder.bitcast(lanes, ir.IntType(lanes.type.count)), I64)


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")
_comparison(operator.le, "<=")  # A comparison gives an integer with one bit for each lane.
_comparison(operator.ge, ">=")
_comparison(operator.eq, "==")


@primitive(_vector_among, implements=operator.neg, on=[(VectorType,)])
def _negate(builder: Any, a: Value) -> Any:
    return builder.fneg(a.ir)


def _intrinsic(builder: Any, name: str, *values: Value) -> Any:
    operands = _operands(builder, *values)
    return call(builder, f"llvm.{name}.{suffix(operands[0].type)}", operands[0].type, *operands)


@primitive(_vector_among)
def fma(builder: Any, a: Value, b: Value, c: Value) -> Any:
    """a * b + c. The product is neither rounded nor can it overflow."""
    return _intrinsic(builder, "fma", a, b, c)


@primitive(_vector_among)
def muladd(builder: Any, a: Value, b: Value, c: Value) -> Any:
    """a * b + c, fused if the CPU can."""
    return _intrinsic(builder, "fmuladd", a, b, c)


@primitive(_vector_among)
def sqrt(builder: Any, a: Value) -> Any:
    return _intrinsic(builder, "sqrt", a)


@primitive(_vector_among)
def magnitude(builder: Any, a: Value) -> Any:
    return _intrinsic(builder, "fabs", a)


@primitive(_vector_among)
def at_most(builder: Any, a: Value, limit: Value) -> Any:
    """The smaller of the two. NaN in `a` stays."""
    value, bound = _operands(builder, a, limit)
    return builder.select(builder.fcmp_ordered(">", value, bound), bound, value)


@primitive(_vector_among)
def at_least(builder: Any, a: Value, limit: Value) -> Any:
    """The larger of the two. NaN in `a` stays."""
    value, bound = _operands(builder, a, limit)
    return builder.select(builder.fcmp_ordered("<", value, bound), bound, value)


@primitive(_vector_among)
def choose(builder: Any, lanes: Value, a: Value, b: Value) -> Any:
    """`a` in the lanes whose bit is set, `b` in the others."""
    chosen, other = _operands(builder, a, b)
    bits = builder.trunc(lanes.ir, ir.IntType(chosen.type.count))
    mask = builder.bitcast(bits, ir.VectorType(ir.IntType(1), chosen.type.count))
    return builder.select(mask, chosen, other)


def below(builder: Any, positions: list[int], count: Any) -> Any:
    """The mask of the positions that are less than `count`."""
    limit = broadcast(builder, builder.trunc(count, I32), len(positions))
    return builder.icmp_signed("<", ir.Constant(limit.type, positions), limit)


@primitive(_vector_among)
def keep(builder: Any, a: Value, count: Value) -> Any:
    """The first `count` elements, and zero for the rest."""
    mask = below(builder, a.type.form.order, count.ir)
    return builder.select(mask, a.ir, constant(a.ir.type, 0))


def _as_integers(builder: Any, value: Value) -> Any:
    form = value.type.form
    return builder.bitcast(value.ir, ir.VectorType(ir.IntType(form.bits), form.lanes))


@primitive(_vector_among)
def larger(builder: Any, a: Value, b: Value) -> Any:
    """The larger of two magnitudes. NaN is larger than infinity."""
    first, second = _as_integers(builder, a), _as_integers(builder, b)
    return builder.select(builder.icmp_signed(">", first, second), a.ir, b.ir)


@primitive(lambda a: a.form.scalar)
def largest(builder: Any, a: Value) -> Any:
    """The largest of the lanes' magnitudes, as `larger` orders them."""
    bits = _as_integers(builder, a)
    top = call(builder, f"llvm.vector.reduce.smax.{suffix(bits.type)}", bits.type.element, bits)
    return builder.bitcast(top, a.ir.type.element)


@primitive(lambda a, b: VectorType(replace(a.form, lanes=2 * a.form.lanes)))
def joined(builder: Any, a: Value, b: Value) -> Any:
    """The lanes of both, so that one operation does the work of two. It costs no instruction."""
    return shuffle(builder, a.ir, b.ir, range(2 * a.type.form.lanes))


@primitive(lambda a, b: types.UniTuple(a.form.scalar, 2))
def lane_sums(builder: Any, a: Value, b: Value) -> Any:
    """The sum of a's lanes and that of b's."""
    return _sums(builder, [a.ir, b.ir], a.type.form.bits)


@primitive(lambda a, b: types.UniTuple(a.form.scalar, 4))
def half_sums(builder: Any, a: Value, b: Value) -> Any:
    """The sums of the four vectors that were `joined` in these two."""
    half = a.type.form.lanes // 2
    parts = [shuffle(builder, v.ir, v.ir, range(at, at + half)) for v in (a, b) for at in (0, half)]
    return _sums(builder, parts, a.type.form.bits)


def _sums(builder: Any, vectors: list[Any], bits: int) -> Any:
    """The sum of each vector's lanes, as balanced trees that share their instructions."""
    count, length = len(vectors), vectors[0].type.count

    def halved(u: Any, v: Any, runs: int) -> Any:
        """Each of the first runs of `length` lanes, with its second half added to its first."""
        low = [run * length + lane for run in range(runs) for lane in range(length // 2)]
        high = [lane + length // 2 for lane in low]
        return builder.fadd(shuffle(builder, u, v, low), shuffle(builder, u, v, high))

    while length * bits > 8 * target.register_bytes():
        vectors, length = [halved(v, v, 1) for v in vectors], length // 2
    while len(vectors) > 1:  # Two vectors become one, with the runs of both.
        runs, pairs = 2 * count // len(vectors), zip(vectors[::2], vectors[1::2], strict=True)
        vectors, length = [halved(u, v, runs) for u, v in pairs], length // 2
    (every,), step = vectors, length
    while (step := step // 2) > 0:
        others = shuffle(builder, every, every, [i ^ step for i in range(count * length)])
        every = builder.fadd(every, others)
    found = ir.Constant(ir.ArrayType(every.type.element, count), ir.Undefined)
    for index in range(count):
        total = builder.extract_element(every, I32(index * length))
        found = builder.insert_value(found, total, index)
    return found


@primitive(lambda a: a)
def unit_scale(builder: Any, a: Value) -> Any:
    """The normal power of two that takes the finite scalar `a` closest to [1, 2)."""
    bits, fraction, bias = (32, 23, 127) if a.ir.type == F32 else (64, 52, 1023)
    word = ir.IntType(bits)
    exponent = builder.sub(
        word(2 * bias), builder.lshr(builder.bitcast(a.ir, word), word(fraction))
    )
    exponent = call(builder, f"llvm.smax.i{bits}", word, exponent, word(1))
    return builder.bitcast(builder.shl(exponent, word(fraction)), a.ir.type)
