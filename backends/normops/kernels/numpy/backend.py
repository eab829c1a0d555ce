"""The portable backend: NumPy alone, in float64, on blocks of rows that fit in the cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from normops.arrays import Array
from normops.interface import Backend, Kernel, Operands, Problem
from normops.kernels.numpy import rows, steps
from normops.operations import OP_NAMES, OPTIONS, pack

_BUFFER = 128


class NumpyBackend(Backend):
    ops, options = OP_NAMES, OPTIONS
    requires: Mapping[str, str] = {"numpy": "pip install numpy"}
    writes_out = True
    tight = True

    def plan(self, problem: Problem) -> Kernel:
        first, *others = problem.allocators()

        def kernel(operands: Operands, eps: float, out: Array) -> Any:
            results = [first() if out is None else out, *(allocate() for allocate in others)]
            fill(problem, operands, eps, results)
            return pack(results)

        return kernel


@np.errstate(all="ignore")  # NaN and infinity are results like any other.
def fill(problem: Problem, operands: Operands, eps: float, results: Sequence[Array]) -> None:
    """Compute contiguous `results`."""
    if problem.op.has_step:
        steps.fill(problem.op, operands, eps, results)
        return
    op, x, gamma, across = (
        problem.op,
        operands["x"],
        operands.get("gamma"),
        problem.op.axis is not None,
    )
    width, norm = problem.width, rows.Norm(op.centred, eps, op.offset)
    # Within errstate this is local. Larger buffers make broadcasting copy whole rows.
    np.setbufsize(_BUFFER if width >= _BUFFER else np.getbufsize())

    def as_rows(array: Array) -> Array:
        if array is None:
            return None
        return (np.moveaxis(array, problem.axis, -1) if across else array).reshape(-1, width)

    first = as_rows(results[0])
    if op.direction == "backward":
        dy, dresidual = as_rows(operands["dy"]), as_rows(operands.get("dresidual"))
        rows.backward(norm, dy, as_rows(x), gamma, dresidual, first, results[1:])
    else:
        if op.fused:
            x = np.add(x, operands["residual"], out=results[1])
        rows.forward(norm, as_rows(x), gamma, operands.get("beta"), first)
    if across:  # `first` may be a copy.
        target = np.moveaxis(results[0], problem.axis, -1)
        target[...] = first.reshape(target.shape)
