"""Finishes what the compiled kernels left as NaN for want of exponent range.

That takes values such as subnormals beside a large eps. NumPy does them with a range of
its own, so the compiled kernels need no second, slow form.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from normops.arrays import DTYPES, Array, Framework
from normops.interface import Operands, Problem
from normops.kernels.numpy.backend import fill


def complete(problem: Problem, operands: Operands, eps: float, results: Sequence[Array]) -> None:
    given = {name: _borrow(problem.framework, operands[name]) for name in problem.layouts}
    fill(problem, given, eps, [_borrow(problem.framework, r) for r in results], only_nan_rows=True)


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
