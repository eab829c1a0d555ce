"""How a compiled kernel walks its operands, and copies of the few that it cannot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from normops.arrays import Array, Layout
from normops.interface import Kernel, Operands, Problem
from normops.operations import Shape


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
    """The operands and results that have x's shape, or are broadcast to it."""
    return {
        name: own.broadcast_to(problem.x.shape)
        for name, own in all_layouts(problem).items()
        if not problem.op.operand(name).per_column
    }


def all_layouts(problem: Problem) -> dict[str, Layout]:
    """Of the operands that are present, and of the results."""
    results = problem.results().items()
    return {**problem.layouts, **{n: replace(problem.x, shape=s).dense(t) for n, (s, t) in results}}


def is_scattered(problem: Problem) -> bool:
    """Whether `walks` needs contiguous copies of the operands."""
    return problem.op.axis is not None or len(_leading_axes(list(_like_x(problem).values()))) > 2


def walks(problem: Problem) -> tuple[int, dict[str, Walk]]:
    """The rows in a run, and the walk of each operand and result that is not per column."""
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
    """Plan for operands that are dense where they must be, with the parameters in one dtype."""
    op, framework, changed = problem.op, problem.framework, {}
    for name, layout in problem.layouts.items():
        dtype = problem.parameter_dtype if name in op.parameters else layout.dtype
        shape, rule = layout.shape, op.operand(name).shape
        if rule in (Shape.PER_BATCH, Shape.PER_ROW) and is_scattered(problem):
            shape = (*problem.x.shape[:-1], 1 if rule is Shape.PER_ROW else problem.width)
        differs = (shape, dtype) != (layout.shape, layout.dtype)
        if differs or (not layout.contiguous and must_be_dense(name, layout)):
            changed[name] = replace(layout, shape=shape).dense(dtype)
    if not changed:
        return plan(problem)
    prepared = replace(problem, layouts={**problem.layouts, **changed})
    inner, dense, gradient_dtype = plan(prepared), framework.dense, problem.gradient_dtype
    dtypes = {name: layout.dtype for name, layout in changed.items()}
    repeated = {n: own.shape for n, own in changed.items() if own.shape != problem.layouts[n].shape}
    narrow = problem.op.direction == "backward" and prepared.gradient_dtype != gradient_dtype

    def kernel(operands: Operands, eps: float, out: Array) -> Any:
        for name, shape in repeated.items():
            operands = operands | {name: framework.module.broadcast_to(operands[name], shape)}
        copies = {name: dense(operands[name], dtype) for name, dtype in dtypes.items()}
        results = inner(operands | copies, eps, out)
        if narrow:
            return results[0], *(dense(total, gradient_dtype) for total in results[1:])
        return results

    return kernel
