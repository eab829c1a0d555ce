"""Finishes what the compiled kernels left as NaN for want of exponent range.

That takes values such as subnormals beside a large eps. NumPy does them with a range of
its own, so the compiled kernels need no second, slow form.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from normops.dtypes import DTYPES
from normops.frameworks import Framework
from normops.numpy_backend import kernels
from normops.ops import Array, Problem

_BLOCK = 1 << 16


@np.errstate(all="ignore")
def complete(
    problem: Problem, operands: Sequence[Array], eps: float, results: Sequence[Array]
) -> None:
    def host(array: Array) -> Array:
        return array if array is None else _borrow(problem.framework, array)

    def rows(array: Array) -> Array:
        return array if array is None else host(array).reshape(-1, problem.width)

    op, (x, b, c, d), first = problem.op, operands, rows(results[0])
    step = max(1, _BLOCK // problem.width)
    blocks = [slice(start, start + step) for start in range(0, problem.rows, step)]
    left = np.concatenate([np.isnan(first[block]).all(axis=1) for block in blocks])
    if op.direction == "backward":
        sums = [host(result) for result in results[1:]]
        kernels.backward(rows(x), rows(b), host(c), rows(d), eps, op.centred, first, sums, left)
        return
    source = rows(results[1] if op.fused else x)
    for block in blocks:
        if left[block].any():
            chosen = source[block][left[block]]
            y = np.empty_like(chosen)
            kernels.forward(chosen, host(c), host(d), eps, op.centred, y)
            first[block][left[block]] = y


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
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(DTYPES[layout.dtype])
