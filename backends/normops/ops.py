"""The operations, and the description of one call that a backend plans for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

from normops.dtypes import DTYPES, accumulator

if TYPE_CHECKING:
    from normops.frameworks import Framework

Array: TypeAlias = Any
"""A NumPy array, a torch tensor or a CuPy array."""

Kernel: TypeAlias = Callable[[Array, Array, Array, Array, float, Array], Any]
"""Takes the four operands of `Op.slots` (None where absent), then `eps` and `out`."""

PARAMETERS = ("gamma", "beta")


@dataclass(frozen=True, eq=False)
class Op:
    """One operation in one direction."""

    name: str
    direction: str
    centred: bool
    """Whether the row's mean is subtracted."""
    fused: bool
    """Whether a residual is added first."""

    @property
    def slots(self) -> tuple[str, str, str, str]:
        """The names of a kernel's operands, in order."""
        if self.direction == "forward":
            return ("x", "residual", "gamma", "beta")
        return ("x", "dy", "gamma", "dresidual")

    @property
    def inputs(self) -> tuple[str, ...]:
        """The operands that this operation takes, in the order of its public function."""
        if self.direction == "forward":
            return ("x", *["residual"] * self.fused, "gamma", *["beta"] * self.centred)
        return ("dy", "x", "gamma", *["dresidual"] * self.fused)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the results. A single result is returned bare, several as a tuple."""
        if self.direction == "forward":
            return ("y", *["sum"] * self.fused)
        return ("dx", "dgamma", *["dbeta"] * self.centred)

    @property
    def function(self) -> str:
        """The name of its public function."""
        if self.direction == "forward":
            return self.name
        return f"{self.name.removeprefix('add_')}_backward"


OPS = {
    (name, direction): Op(name, direction, centred, fused)
    for name, centred, fused in [
        ("layer_norm", True, False),
        ("rms_norm", False, False),
        ("add_layer_norm", True, True),
        ("add_rms_norm", False, True),
    ]
    for direction in ("forward", "backward")
}
OP_NAMES = tuple(dict.fromkeys(name for name, _ in OPS))
DIRECTIONS = tuple(dict.fromkeys(direction for _, direction in OPS))


@dataclass(frozen=True)
class Layout:
    """Everything about an array but its address and values. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def row_stride(self) -> int | None:
        """The bytes from one row to the next, if rows are dense and evenly spaced."""
        if self.strides[-1] != self.itemsize and self.shape[-1] > 1:
            return None
        axes = [(n, s) for n, s in zip(self.shape[:-1], self.strides[:-1], strict=True) if n > 1]
        if any(outer != n * inner for (_, outer), (n, inner) in pairwise(axes)):
            return None
        return axes[-1][1] if axes else self.shape[-1] * self.itemsize

    @property
    def contiguous(self) -> bool:
        return self.row_stride == self.shape[-1] * self.itemsize


@dataclass(frozen=True)
class Problem:
    """A checked call: the last axis is normalised, and gamma and beta have one axis."""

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
        layouts = {name: framework.layout(a) for name, a in operands.items() if a is not None}
        return cls(op, framework, layouts, ordinary)

    @property
    def x(self) -> Layout:
        return self.layouts["x"]

    @property
    def rows(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def width(self) -> int:
        return self.x.shape[-1]

    @property
    def gradient_dtype(self) -> str:
        """The dtype of dgamma and dbeta."""
        return self.layouts.get("gamma", self.x).dtype

    @property
    def parameter_dtype(self) -> str:
        """One type that holds gamma and beta exactly: x's own, or else the accumulator."""
        dtypes = {layout.dtype for layout in self.layouts.values()}
        return self.x.dtype if len(dtypes) == 1 else accumulator(*dtypes)

    def results(self, ndims: int = 1) -> list[tuple[tuple[int, ...], str]]:
        """The shape and dtype of each result."""
        gamma = self.layouts.get("gamma")
        like_gamma = gamma.shape if gamma else self.x.shape[-ndims:], self.gradient_dtype
        like_x = self.x.shape, self.x.dtype
        return [like_gamma if name in ("dgamma", "dbeta") else like_x for name in self.op.outputs]

    def allocators(self, ndims: int = 1) -> list[Callable[[], Array]]:
        """For each result, a function that returns a new, unfilled array for it."""
        make = self.framework.ordinary_allocator if self.ordinary else self.framework.allocator
        return [make(*result, self.x.device) for result in self.results(ndims)]
