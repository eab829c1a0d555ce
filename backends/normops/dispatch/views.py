"""Presents a call to a backend in the simplest form, through views of its operands.

Each step below removes one complication, and plans the call that is left.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from normops.arrays import Array, frameworks
from normops.errors import UnsupportedError
from normops.interface import Backend, Kernel, Operands, Problem, Wrapper
from normops.operations import PARAMETERS, Op, pack, unpack

View: TypeAlias = Callable[[Array], Array]


def planned(
    backend: Backend, problem: Problem, operands: Operands, out: Array
) -> tuple[Kernel, bool]:
    """The kernel for a problem that has elements, and whether it can be given `out` to write."""
    parameters = (problem.layouts[name] for name in PARAMETERS if name in problem.layouts)
    if problem.op.ndims > 1 or any(len(layout.shape) > 1 for layout in parameters):
        return _flattening(backend, problem, operands, out)
    if problem.op.axis is not None:
        ours = "axis" in backend.options and not isinstance(backend, Wrapper)
        return (_permuting if ours else _reordering)(backend, problem, operands, out)
    return _backends_own(backend, problem, operands, out)


def _viewed(operands: Operands, views: dict[str, View]) -> Operands:
    return operands | {name: view(operands[name]) for name, view in views.items()}


def _through(kernel: Kernel, views: dict[str, View], back: list[View] | None) -> Kernel:
    """Calls `kernel` on views of some operands, and turns each of its results `back`."""
    if not views and back is None:
        return kernel

    def viewing(operands: Operands, eps: float, out: Array) -> Any:
        if out is not None and "x" in views:
            out = views["x"](out)
        results = kernel(_viewed(operands, views), eps, out)
        if back is None:
            return results
        return pack([view(result) for view, result in zip(back, unpack(results), strict=True)])

    return viewing


def _on_views(
    plan: Callable[[Backend, Problem, Operands, Array], tuple[Kernel, bool]],
    call: tuple[Backend, Problem, Operands, Array],
    op: Op,
    views: dict[str, View],
    back: list[View] | None,
) -> tuple[Kernel, bool]:
    backend, problem, operands, out = call
    operands = _viewed(operands, views)
    if out is not None and "x" in views:
        out = views["x"](out)
    simpler = Problem.of(op, problem.framework, operands, problem.ordinary)
    kernel, writes_out = plan(backend, simpler, operands, out)
    return _through(kernel, views, back), writes_out


def _flattening(
    backend: Backend, problem: Problem, operands: Operands, out: Array
) -> tuple[Kernel, bool]:
    """Merges the normalised axes into one, and gives gamma and beta a single axis."""
    op, framework = problem.op, problem.framework
    views: dict[str, View] = {n: _reshaping((-1,)) for n in PARAMETERS if n in problem.layouts}
    if op.ndims > 1:
        flat = _reshaping((*problem.x.shape[: -op.ndims], -1))
        views |= {name: flat for name in problem.layouts if name not in PARAMETERS}
        if out is not None and not framework.layout(out).contiguous:
            out = None  # Reshaping it would make a copy.
    back: list[View] | None = None
    if op.ndims > 1 or op.direction == "backward":
        back = [_restoring(framework, shape) for shape, _ in problem.results().values()]
    return _on_views(planned, (backend, problem, operands, out), op.given(ndims=1), views, back)


def _reshaping(shape: tuple[int, ...]) -> View:
    return lambda array: array.reshape(shape)


def _restoring(framework: frameworks.Framework, shape: tuple[int, ...]) -> View:
    return lambda result: framework.detached(result.reshape(shape))


def _permutations(problem: Problem) -> tuple[View, View]:
    """From x's shape to its order in memory, and from there back for a result."""
    framework, order = problem.framework, problem.x.memory_order
    inverse = tuple(map(order.index, range(len(order))))
    return (
        lambda array: framework.permute(array, order),
        lambda result: framework.detached(framework.permute(result, inverse)),
    )


def _for_each_result(op: Op, view: View) -> list[View]:
    return [(lambda sums: sums) if result.per_column else view for result in op.results]


def _permuting(
    backend: Backend, problem: Problem, operands: Operands, out: Array
) -> tuple[Kernel, bool]:
    """Puts the axes in x's order in memory, so that contiguous results have that order too.

    A channels-last tensor then has its normalised axis last, like any other.
    """
    call, op, order = (backend, problem, operands, out), problem.op, problem.x.memory_order
    if problem.x.contiguous:
        axis = problem.axis if problem.inner > 1 else None
        if axis is not None or problem.axis == len(order) - 1:
            return _on_views(_backends_own, call, op.given(axis=axis), {}, None)
    forth, back = _permutations(problem)
    views = {name: forth for name in problem.layouts if name not in PARAMETERS}
    axis = None if order[-1] == problem.axis else order.index(problem.axis)
    return _on_views(_backends_own, call, op.given(axis=axis), views, _for_each_result(op, back))


def _reordering(
    backend: Backend, problem: Problem, operands: Operands, out: Array
) -> tuple[Kernel, bool]:
    """Someone else's kernel gets the call as it is. Results in another order than x are copied."""
    op, framework, (forth, back) = problem.op, problem.framework, _permutations(problem)
    if problem.axis == len(problem.x.shape) - 1 and not backend.takes(op):
        op = op.given(axis=None)

    def in_order(result: Array) -> Array:
        layout = framework.layout(permuted := forth(result))
        return result if layout.contiguous else back(framework.dense(permuted, layout.dtype))

    call = backend, problem, operands, None
    return _on_views(_backends_own, call, op, {}, _for_each_result(op, in_order))


def _backends_own(
    backend: Backend, problem: Problem, operands: Operands, out: Array
) -> tuple[Kernel, bool]:
    """If the backend takes another kind of array, it gets views of that kind."""
    if reason := backend.unsupported(problem):
        raise UnsupportedError(f"backend {backend.name!r} {reason}")
    ours = problem.framework
    writes_out = backend.writes_out and out is not None and ours.layout(out).contiguous
    if ours.name in backend.frameworks:
        return backend.plan(problem), writes_out
    theirs = frameworks.get(backend.frameworks[0])

    def lend(array: Array) -> Array:
        return frameworks.share(array, ours, theirs)

    def take_back(result: Array) -> Array:
        result = frameworks.share(result, theirs, ours)
        return ours.dense(result, ours.layout(result).dtype) if problem.ordinary else result

    views: dict[str, View] = dict.fromkeys(problem.layouts, lend)
    kernel = backend.plan(Problem.of(problem.op, theirs, _viewed(operands, views)))
    return _through(kernel, views, [take_back] * len(problem.op.results)), writes_out
