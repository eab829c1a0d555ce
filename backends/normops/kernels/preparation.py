"""How a compiled kernel walks its operands, and copies of the few that it cannot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from normops.arrays import Array, Layout
from normops.interface import Kernel, Operands, Problem
from normops.operations import PARAMETERS


@dataclass(frozen=True)
class Walk:
    """Where an array's rows are, in bytes. They come in runs, and are evenly spaced in one."""

    outer: int
    """From one run to the next."""
    stride: int
    """From row to row within a run."""
    step: int
    """From element to element within a row."""


def _leading_axes(layouts: Sequence[Layout]) -> list[tuple[int, tuple[int, ...]]]:
    """The axes before the last, merged wherever all layouts allow: (size, stride of each)."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for axis, size in enumerate(layouts[0].shape[:-1]):
        strides = tuple(layout.strides[axis] for layout in layouts)
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            axes[-1] = axes[-1][0] * size, strides
        elif size > 1:
            axes.append((size, strides))
    return axes


def _like_x(problem: Problem) -> dict[str, Layout]:
    """The operands and results that have x's shape."""
    results = {name: problem.x.dense(dtype) for name, (_, dtype) in problem.results().items()}
    layouts = {**problem.layouts, **results}
    return {name: own for name, own in layouts.items() if not problem.op.operand(name).per_column}


def is_scattered(problem: Problem) -> bool:
    """Whether `walks` needs contiguous copies of the operands."""
    return problem.op.axis is not None or len(_leading_axes(list(_like_x(problem).values()))) > 2


def walks(problem: Problem) -> tuple[int, dict[str, Walk]]:
    """The rows in a run, and the walk of each operand and result that has x's shape."""
    layouts, inner = _like_x(problem), problem.inner
    if problem.op.axis is not None:  # The rows of a run lie side by side.
        sizes = {name: layout.itemsize for name, layout in layouts.items()}
        return inner, {n: Walk(problem.width * inner * s, s, inner * s) for n, s in sizes.items()}
    one_row = (1, tuple(problem.width * layout.itemsize for layout in layouts.values()))
    (_, outers), (run, strides) = [one_row, one_row, *_leading_axes(list(layouts.values()))][-2:]
    each = zip(layouts.items(), outers, strides, strict=True)
    return run, {name: Walk(outer, stride, own.strides[-1]) for (name, own), outer, stride in each}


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
    changed = {name: problem.layouts[name].dense(dtype) for name, dtype in dtypes.items()}
    prepared = replace(problem, layouts={**problem.layouts, **changed})
    inner, dense, gradient_dtype = plan(prepared), problem.framework.dense, problem.gradient_dtype
    narrow = problem.op.direction == "backward" and prepared.gradient_dtype != gradient_dtype

    def kernel(operands: Operands, eps: float, out: Array) -> Any:
        copies = {name: dense(operands[name], dtype) for name, dtype in dtypes.items()}
        results = inner(operands | copies, eps, out)
        if narrow:
            return results[0], *(dense(total, gradient_dtype) for total in results[1:])
        return results

    return kernel
