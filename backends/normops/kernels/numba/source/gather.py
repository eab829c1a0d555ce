"""Makes rows dense whose elements are not next to each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from normops.runtime.compiled.primitives import I64, Value, fetch, inline, primitive, shuffle, types

_SMALL_SIDE = 4


def _transposer(itemsize: int, side: int) -> Callable[..., None]:
    """A primitive that copies a square block, turning its rows into columns."""
    vector = ir.VectorType(ir.IntType(8 * itemsize), side)
    low = [lane // 2 + lane % 2 * side for lane in range(side)]
    high = [lane + side // 2 for lane in low]

    def emit(
        builder: Any, target: Value, target_stride: Value, source: Value, stride: Value
    ) -> None:
        def line(start: Value, apart: Value, index: int) -> Any:
            address = builder.add(start.ir, builder.mul(apart.ir, I64(index)))
            return builder.inttoptr(address, vector.as_pointer())

        lines = [builder.load(line(source, stride, index), align=1) for index in range(side)]
        for index in range(side, 2 * side) if side > 1 else ():  # The next columns.
            fetch(builder, line(source, stride, index))
        for _ in range(side.bit_length() - 1):
            pairs = zip(lines[: side // 2], lines[side // 2 :], strict=True)
            lines = [shuffle(builder, a, b, lanes) for a, b in pairs for lanes in (low, high)]
        for index, value in enumerate(lines):
            builder.store(value, line(target, target_stride, index), align=1)

    return primitive(types.none)(emit)


def _picker(itemsize: int, count: int) -> Callable[..., None]:
    """A primitive that copies `count` elements, taking every second one of the source."""
    element = ir.IntType(8 * itemsize)

    def emit(builder: Any, target: Value, source: Value) -> None:
        spread = ir.VectorType(element, 2 * count).as_pointer()
        values = builder.load(builder.inttoptr(source.ir, spread), align=1)
        picked = shuffle(builder, values, values, range(0, 2 * count, 2))
        builder.store(picked, builder.inttoptr(target.ir, picked.type.as_pointer()), align=1)

    return primitive(types.none)(emit)


def exports(itemsize: int) -> list[Callable[..., None]]:
    side = 8 if itemsize == 8 else 16
    transpose, transpose_small, move = (_transposer(itemsize, n) for n in (side, _SMALL_SIDE, 1))
    pick = _picker(itemsize, side)

    @inline
    def gather_row(target: int, source: int, width: int, step: int) -> None:
        i = 0
        while step == 2 * itemsize and i + side < width:
            pick(target + i * itemsize, source + i * step)
            i += side
        while i < width:
            move(target + i * itemsize, 0, source + i * step, 0)
            i += 1

    @inline
    def in_blocks(copy: Callable[..., None], size: int, block: Any) -> None:
        """The last block of each direction overlaps the one before, and so is whole."""
        target, source, rows, width, step = block
        for column in range(0, width, size):
            i = min(column, width - size)
            for row in range(0, rows, size):
                r = min(row, rows - size)
                corner = target + (r * width + i) * itemsize
                copy(corner, width * itemsize, source + r * itemsize + i * step, step)

    def gather(target: int, source: int, rows: int, width: int, stride: int, step: int) -> None:
        least, block = min(rows, width) * (stride == itemsize), (target, source, rows, width, step)
        if least >= side:
            in_blocks(transpose, side, block)
        elif least >= _SMALL_SIDE:
            in_blocks(transpose_small, _SMALL_SIDE, block)
        else:
            for r in range(rows):
                gather_row(target + r * width * itemsize, source + r * stride, width, step)

    return [gather]
