"""One call without its values: what a backend plans a kernel for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from normops.arrays import Array, Framework, Layout, accumulator
from normops.operations import Dtype, Op

Operands: TypeAlias = dict[str, Array]
"""By the names in `Op.inputs`. One that is left out is None."""
Kernel: TypeAlias = Callable[[Operands, float, Array], Any]
"""Takes the operands, `eps` and `out`. Returns one result by itself, or several as a tuple."""


@dataclass(frozen=True)
class Problem:
    """A checked call. Backends get it with one normalised axis, and parameters of one axis."""

    op: Op
    framework: Framework
    layouts: Mapping[str, Layout]
    """The operands that are present, by name."""
    ordinary: bool = False
    """Whether results must come from the framework's own allocator, so that it can resize them."""

    @classmethod
    def of(
        cls, op: Op, framework: Framework, operands: Mapping[str, Array], ordinary: bool = False
    ) -> Problem:
        present = (name for name in op.inputs if operands.get(name) is not None)
        problem = cls(op, framework, {n: framework.layout(operands[n]) for n in present}, ordinary)
        wider = problem.stream_dtype == "float32" != problem.dtype
        return replace(problem, op=op.given(residual="float32" if wider else None))

    @property
    def x(self) -> Layout:
        return self.layouts["x"]

    @property
    def axis(self) -> int:
        """The normalised axis, counted from the first."""
        return (-1 if self.op.axis is None else self.op.axis) % len(self.x.shape)

    @property
    def normalised_shape(self) -> tuple[int, ...]:
        return self.x.shape[self.axis + 1 - self.op.ndims : self.axis + 1]

    @property
    def width(self) -> int:
        """The elements of a row, which are normalised together."""
        return self.x.shape[self.axis]

    @property
    def inner(self) -> int:
        """How many rows lie side by side in the axes after the normalised one."""
        return math.prod(self.x.shape[self.axis + 1 :])

    @property
    def rows(self) -> int:
        return math.prod(self.x.shape[: self.axis]) * self.inner

    @property
    def offset(self) -> float:
        """Without gamma the scale is 1, whatever the offset."""
        return self.op.offset if "gamma" in self.layouts else 0.0

    def _dtypes(self, rule: Dtype) -> list[str]:
        return [self.layouts[n].dtype for n in self.layouts if self.op.operand(n).dtype is rule]

    @property
    def dtype(self) -> str:
        """That of the data: of x in a forward, and of dy in a backward."""
        return self._dtypes(Dtype.DATA)[0]

    @property
    def stream_dtype(self) -> str:
        return next(iter(self._dtypes(Dtype.STREAM)), self.dtype)

    @property
    def has_mixed_dtypes(self) -> bool:
        """Whether a parameter, such as gamma, has another dtype than the data."""
        return any(dtype != self.dtype for dtype in self._dtypes(Dtype.PARAMETER))

    @property
    def gradient_dtype(self) -> str:
        """The dtype of dgamma and dbeta."""
        return self.layouts.get("gamma", self.x).dtype

    @property
    def parameter_dtype(self) -> str:
        """One type that holds the parameters and the offset: the data's, or else an accumulator."""
        if float(np.float32(self.offset)) != self.offset:
            return "float64"
        dtypes = {self.dtype, self.gradient_dtype, *self._dtypes(Dtype.PARAMETER)}
        return self.dtype if len(dtypes) == 1 else accumulator(*dtypes)

    def results(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each result."""
        given = {name: (layout.shape, layout.dtype) for name, layout in self.layouts.items()}
        return {n: self.op.result_like(n, given, self.normalised_shape) for n in self.op.outputs}

    def allocators(self) -> list[Callable[[], Array]]:
        """For each result, a function that returns a new, contiguous, unfilled array for it."""
        make = self.framework.ordinary_allocator if self.ordinary else self.framework.allocator
        return [make(*result, self.x.device) for result in self.results().values()]
