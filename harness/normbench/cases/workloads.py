"""A case of a sweep: its operands, and the memory they take."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from normbench.cases import values
from normbench.cases.input_files import InputFile
from normbench.cases.inputs import Inputs, Placed, shape_text
from normops.arrays import Array, dtype_named
from normops.operations import DIRECTIONS, Op, find


def passes(direction: str) -> tuple[str, ...]:
    return DIRECTIONS if direction == "both" else (direction,)


def has_direction(op: str, direction: str) -> bool:
    return {*passes(direction)} <= {*find(op).directions}


@dataclass(frozen=True)
class Workload:
    threads: int
    device: str
    mode: str
    op: str
    direction: str
    layout: str
    input: str
    dtype: str
    shape: tuple[int, ...]
    eps: float
    name: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.op} {self.direction} {self.dtype} {shape_text(self.shape)}"

    @property
    def ops(self) -> list[Op]:
        return [find(self.op, direction) for direction in passes(self.direction)]

    @property
    def bytes_moved(self) -> int:
        """The least traffic: every operand read once, and every result written once."""
        return sum(
            math.prod(op.shape_of(each.name, self.rows_last))
            * dtype_named(op.dtype_of(each.name, self.dtype)).itemsize
            for op in self.ops
            for each in (*op.operands, *op.results)
        )

    @property
    def rows_last(self) -> tuple[int, ...]:
        """The shape with the normalised axis moved to the end."""
        axis = (self.ops[0].axis if self.ops[0].axis is not None else -1) % len(self.shape)
        return (*self.shape[:axis], *self.shape[axis + 1 :], self.shape[axis])

    def memory(self, backends: int) -> int:
        """About the most bytes held at once by the harness, these workers and the copy's."""
        spread = values.footprint(self.shape, self.layout) / math.prod(self.shape)
        staged = 4 if self.mode in ("warm", "out", "system") else 5
        widest_row = 400 * self.rows_last[-1]  # The oracle holds a row many times over, in float64.
        return int(self.bytes_moved * spread * (staged * backends / 1.5 + 4)) + widest_row

    def calls(self, seed: int, given: InputFile | None) -> list[Inputs]:
        """The same values for every backend. A forward and a backward share x and gamma."""
        placed: dict[tuple[str, object], Placed] = {}
        calls = []
        for op in self.ops:
            found = given.operands(op, self.dtype, seed) if given else self._made_up(op, seed)
            for name, array in found.items():
                if (key := (name, array.dtype)) not in placed:
                    layout = self.layout if op.operand(name).like_x else "contiguous"
                    placed[key] = values.laid_out(array, layout)
            calls.append(Inputs.of(op, {n: placed[n, a.dtype] for n, a in found.items()}, self.eps))
        return calls

    def _made_up(self, op: Op, seed: int) -> dict[str, Array]:
        rng, shape = values.generator(seed, self.shape), self.rows_last

        def draw(name: str) -> Array:
            normal = values.normal(rng, shape, self.dtype)
            return values.cast(values.INPUTS[self.input](normal), op.dtype_of(name, self.dtype))

        found = {"x": draw("x"), **values.companions(op, shape, self.dtype, rng)}
        if "residual" in found and self.input != "normal":  # So that the sum is of that kind too.
            found["residual"] = draw("residual")
        return found
