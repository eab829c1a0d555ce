"""How a compiled kernel walks its operands, and copies of the few that it cannot."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from normops.dtypes import DTYPES
from normops.ops import PARAMETERS, Array, Kernel, Layout, Problem


def leading_axes(layouts: Sequence[Layout]) -> list[tuple[int, tuple[int, ...]]]:
    """The axes that count rows, merged wherever all layouts allow: (size, stride of each)."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for axis, size in enumerate(layouts[0].shape[:-1]):
        strides = tuple(layout.strides[axis] for layout in layouts)
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            axes[-1] = axes[-1][0] * size, strides
        elif size > 1:
            axes.append((size, strides))
    return axes


def row_operands(problem: Problem) -> dict[str, Layout]:
    """The operands that have x's shape, by their slot: x, b, c or d."""
    return {
        field: problem.layouts[name]
        for field, name in zip("xbcd", problem.op.slots, strict=True)
        if name in problem.layouts and name not in PARAMETERS
    }


def densifying(
    problem: Problem,
    plan: Callable[[Problem], Kernel],
    must_be_dense: Callable[[str, Layout], bool],
) -> Kernel:
    """Plan for operands that are dense where they must be, with gamma and beta in one dtype."""
    dtypes = {}
    for name, layout in problem.layouts.items():
        dtype = problem.parameter_dtype if name in PARAMETERS else layout.dtype
        if dtype != layout.dtype or (not layout.contiguous and must_be_dense(name, layout)):
            dtypes[name] = dtype
    if not dtypes:
        return plan(problem)
    changed = {name: _dense(problem.layouts[name], dtype) for name, dtype in dtypes.items()}
    prepared = replace(problem, layouts={**problem.layouts, **changed})
    inner, dense = plan(prepared), problem.framework.dense
    wanted = [dtypes.get(name) for name in problem.op.slots]
    narrow = (
        problem.op.direction == "backward" and prepared.gradient_dtype != problem.gradient_dtype
    )

    def kernel(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        pairs = zip((x, b, c, d), wanted, strict=True)
        x, b, c, d = (dense(array, dtype) if dtype else array for array, dtype in pairs)
        results = inner(x, b, c, d, eps, out)
        if narrow:
            return results[0], *(dense(total, problem.gradient_dtype) for total in results[1:])
        return results

    return kernel


def _dense(layout: Layout, dtype: str) -> Layout:
    shape, itemsize = layout.shape, DTYPES[dtype].itemsize
    strides = tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(shape, strides, dtype, layout.device)
