"""What a kind and a case are, and the helper that kinds make their cases with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from normbench.cases import values
from normbench.cases.inputs import Inputs, Placed, for_kernel, shape_text
from normops.arrays import DTYPES, Array, accumulator, finfo
from normops.operations import Op

VECTOR_WIDTH = 128
"""A width that suits SIMD and GPU kernels, which often have a path of their own for such rows."""
_LONG_SUM = 10_000


@dataclass(frozen=True, eq=False)
class Case:
    kind: str
    name: str
    steps: tuple[Inputs, ...]
    """Calls made in turn. Operands that keep their layout keep their buffers too."""
    documented: tuple[Array, float] | None = None
    """A published result, and its absolute tolerance."""
    graph: bool = False
    """Whether the calls are captured in a CUDA graph and replayed."""
    repeats: int = 1
    """How many times the worker repeats the middle entry of the first axis, for a large input."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of x in the first call, with its repeats, and with its rows along the last axis."""
        batch, *rest = self.steps[0].x.shape
        return (batch + self.repeats - 1, *rest)

    @property
    def shape_text(self) -> str:
        """Of the x that a kernel gets."""
        return shape_text(for_kernel(self.steps[0].op, self.shape))

    def __str__(self) -> str:
        first = self.steps[0]
        return f"{self.name} ({first.dtype} {self.shape_text}, eps {first.eps:g})"


class CaseMaker:
    """Makes the cases of one kind, operation and dtype."""

    def __init__(self, kind: str, op: Op, dtype: str, eps: float, seed: int, device: str) -> None:
        self.kind, self.op, self.dtype, self.eps, self.device = kind, op, dtype, eps, device
        self.seed, self.rng = seed, values.generator(seed, kind, dtype)
        self.backward, self.half = op.direction == "backward", DTYPES[dtype].itemsize == 2
        limits = finfo(DTYPES[dtype])
        self.largest, self.smallest = float(limits.max), float(limits.smallest_normal)
        self.ulp = float(limits.eps)
        self.other_dtype = "float64" if dtype == "float32" else "float32"
        """For gamma and beta in a call of mixed dtypes."""

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape)

    def varied(self, *shape: int) -> Array:
        """Normal values, but no narrow row is nearly constant by chance."""
        x = self.normal(*shape)
        x[..., 0] += np.sign(x[..., 0] - x[..., -1])
        return x

    def master(self, width: int) -> Placed:
        """A gamma in float32 or better, as mixed-precision training keeps it."""
        gamma = 1 + self.normal(width) / 2
        return Placed.of(values.cast(gamma, accumulator(self.dtype)))

    def cast(self, array: Array, name: str = "x") -> Array:
        """To the dtype of that operand."""
        return values.cast(array, self.op.dtype_of(name, self.dtype))

    def operands(self, x: Array) -> dict[str, Array]:
        """Ordinary operands, where what is normalised is `x`: a residual takes part of it."""
        x = self.cast(x)
        found = values.companions(self.op, x.shape, self.dtype, self.rng)
        if "residual" in found:
            moved, zero = self.rng.random(x.shape) < 0.5, np.zeros_like(x)
            x, found["residual"] = (
                np.where(moved, zero, x),
                self.cast(np.where(moved, x, zero), "residual"),
            )
        return {"x": x, **found}

    def step(self, x: Array, eps: float | None = None, **given: Array | Placed) -> Inputs:
        """One call. An operand given as None is absent, and the others are made up."""
        return self.call(self.operands(x), eps, **given)

    def call(self, operands: dict[str, Array], eps: float | None = None, **given: Any) -> Inputs:
        for name, value in given.items():
            if name in self.op.inputs and value is not None and not isinstance(value, Placed):
                given[name] = self.cast(value, name)
        return Inputs.of(self.op, operands | given, self.eps if eps is None else eps)

    def ordinary(self, *shape: int) -> dict[str, Array]:
        x = self.cast(self.varied(*shape) + self.normal(*shape[:-1], 1) / 2)
        return {"x": x, **values.companions(self.op, shape, self.dtype, self.rng)}

    def case(self, name: str, *steps: Inputs, **options: Any) -> Case:
        return Case(self.kind, name, steps, **options)

    def of(self, name: str, x: Array, eps: float | None = None, **given: Any) -> Case:
        """A case of one call, on values that get leading axes of one up to rank three."""
        return self.case(name, self.step(np.array(x, np.float64, ndmin=3), eps, **given))

    def sized(self, name: str, *shape: int) -> Case:
        return self.case(name, self.call(self.ordinary(*shape)))

    def stacked(self, name: str, batch: int, *entry: int) -> Case:
        """A large case that is cheap to grade: all entries but the first and last are equal."""
        operands = self.ordinary(3, *entry)
        # In a longer sum, the loss of the last rows would hide in the rounding of all the others.
        if self.backward and batch * math.prod(entry[:-1]) > _LONG_SUM:
            operands["dy"][1] = 0
        return self.case(name, self.call(operands), repeats=batch - 2)


Make: TypeAlias = Callable[[CaseMaker], Iterator[Case]]


@dataclass(frozen=True)
class Kind:
    name: str
    core: bool
    make: Make
    opt_in: bool = False
    from_file: bool = False
    """Whether its case is the user's own, which must be checked as it is."""
    form: Mapping[str, Any] = field(default_factory=dict)
    """The options that its cases set, unless the operation has set them."""

    def in_form(self, op: Op) -> Op:
        return op.given(**{**self.form, **op.form})

    @property
    def tier(self) -> str:
        return "core" if self.core else "extreme"


class Kinds(list[Kind]):
    """Collects kinds by decorator. A function's name names the kind."""

    def _add(self, make: Make, core: bool, **others: Any) -> Make:
        self.append(Kind(make.__name__.replace("_", "-"), core, make, **others))
        return make

    def core(self, make: Make) -> Make:
        return self._add(make, True)

    def extreme(self, make: Make) -> Make:
        return self._add(make, False)

    def opt_in(self, make: Make) -> Make:
        return self._add(make, False, opt_in=True)

    def in_form(self, **form: Any) -> Callable[[Make], Make]:
        return lambda make: self._add(make, True, form=form)
