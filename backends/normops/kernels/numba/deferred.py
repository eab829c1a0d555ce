"""Finishes the rows that the compiled kernels left as NaN for want of exponent range.

That takes values such as subnormals beside a large eps. NumPy does them with a range of
its own, so the compiled kernels need no second, slow form. The other rows are not read again.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from normops.arrays import Array, Framework, dtype_named
from normops.interface import Operands, Problem
from normops.kernels.numpy import rows, steps
from normops.kernels.numpy.backend import fill
from normops.operations import PARAMETERS, Op

_VANISHING = 2.0**-100
"""The kernel has left a row out of dgamma only if all its xhat is smaller than this."""


@np.errstate(all="ignore")
def complete(problem: Problem, operands: Operands, eps: float, results: Sequence[Array]) -> None:
    op, framework = problem.op, problem.framework
    given = {name: _borrow(framework, operands[name]) for name in problem.layouts}
    made = dict(zip(op.outputs, (_borrow(framework, result) for result in results), strict=True))

    if op.has_step:
        _complete_steps(op, given, eps, made)
        return

    def by_rows(array: Array) -> Array:
        return np.moveaxis(array, problem.axis, -1)[None]

    first = by_rows(made[op.outputs[0]])
    suspects = np.nonzero(np.isnan(first[..., 0]))
    all_nan = np.isnan(first[suspects]).all(axis=1)
    places = tuple(index[all_nan] for index in suspects)
    hard = {
        n: a if n in PARAMETERS else by_rows(a)[places]
        for n, a in (given | made).items()
        if n in given or n == "sum"
    }
    norm, found = rows.Norm(op.centred, eps, op.offset), first[places]
    if op.direction == "forward":
        rows.forward(norm, hard.get("sum", hard["x"]), hard.get("gamma"), hard.get("beta"), found)
    else:
        sums = list(np.zeros((len(op.outputs) - 1, problem.width)))
        rows.backward(
            norm, hard["dy"], hard["x"], hard.get("gamma"), hard.get("dresidual"), found, sums
        )
        totals = [made[name] for name in op.outputs[1:]]
        if not _settle_sums(norm, hard["dy"], hard["x"], sums, totals):
            fill(problem, given, eps, [np.empty_like(made["dx"]), *totals])
    first[places] = found


def _complete_steps(op: Op, given: Operands, eps: float, made: Operands) -> None:
    """A deferred row of y starts with NaN. One of q is all NaN, which in int8 is zero."""
    first = made[op.outputs[0]][None]
    marked = np.logical_not if first.dtype == np.int8 else np.isnan
    places = np.nonzero(marked(first[..., 0]))
    if op.quantized:
        places = tuple(index[marked(first[places]).all(axis=1)] for index in places)

    def hard_rows(array: Array) -> Array:
        return np.broadcast_to(array, (*first.shape[:-1], *(array.shape[-1:] or (1,))))[places]

    hard = {name: a if name in PARAMETERS else hard_rows(a) for name, a in given.items()}
    found = [hard_rows(result) for result in made.values()]
    steps.fill(op, hard, eps, found)
    for result, values in zip(made.values(), found, strict=True):
        result[None][places] = values


def _settle_sums(
    norm: rows.Norm, dy: Array, x: Array, shares: Sequence[Array], totals: Sequence[Array]
) -> bool:
    """Whether the kernel's dgamma and dbeta stand, given the hard rows' `shares` of them.

    Where a hard row holds NaN or infinity, its share decides the total, and is written there.
    """
    xhat, wide = np.zeros(x.shape), dy.astype(np.float64)
    rows.forward(norm._replace(offset=0.0), x, None, None, xhat)
    left_out = np.abs(wide * xhat)[np.abs(xhat).max(axis=1) < _VANISHING].sum(axis=0)
    in_dy, in_x = ~np.isfinite(wide).all(axis=0), not np.isfinite(xhat).all()
    for share, total, spoilt in zip(shares, totals, (in_dy | in_x, in_dy), strict=False):
        decided, size = spoilt & ~np.isfinite(share), np.abs(total.astype(np.float64))
        tiny = 2.0**-960 if total.dtype == np.float64 else 2.0**-100
        in_range = np.isfinite(size) & ((size >= tiny) | ((size == 0) & (share == 0)))
        if not (decided | (in_range & (left_out <= size * 2.0**-60))).all():
            return False
        total[decided] = share[decided]
    return True


def _borrow(framework: Framework, array: Array) -> Array:
    """A NumPy view for the length of the call. After `Tensor.numpy`, no storage can be resized."""
    layout = framework.layout(array)
    interface = {
        "version": 3,
        "data": (framework.address(array), False),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"u{layout.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(
        dtype_named(layout.dtype)
    )
