"""The backward of a gated or modulated norm, composed around a backend's plain float64 kernels.

float64 has room for any product of narrower operands. A call that has a float64 operand itself
goes to NumPy, which keeps exponents apart.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from normops.arrays import Array, Framework, dtype_named
from normops.interface import Kernel, Operands, Problem
from normops.kernels.numpy import steps
from normops.kernels.numpy.scaled import Scaled
from normops.operations import OPS, Op, pack

_BLOCK = {"numpy": 1 << 15, "torch": 1 << 17}
"""Elements at a time on the CPU, where they stay in the cache. torch shares them among threads."""
_BLOCK_ON_A_GPU = 1 << 25
Plain = Callable[[str, Operands, float], Any]
"""Runs the plain norm in one direction."""


class _Core(steps.Core):
    def __init__(self, op: Op, eps: float, framework: Framework, plain: Plain) -> None:
        super().__init__(op, eps, has_float64=False, strict=False)
        self.module, self._dense, self._plain = framework.module, framework.dense, plain
        self._layout = framework.layout

    def wide(self, array: Array) -> Array:
        return self._dense(array, "float64")

    def store(self, result: Array, values: Array) -> None:
        result[...] = self._dense(self._dense(values, "float32"), self._layout(result).dtype)

    def standardise(self, x: Scaled) -> Scaled:
        self._x = x.value
        return Scaled(self._plain("forward", {"x": x.value}, self.eps))

    def input_gradient(self, g: Scaled) -> Scaled:
        return Scaled(self._plain("backward", {"dy": g.value, "x": self._x}, self.eps)[0])


def plan(problem: Problem, plan_plain: Callable[[Problem], Kernel]) -> Kernel:
    op, framework, device = problem.op, problem.framework, problem.x.device
    first, *others = problem.allocators()
    size = _BLOCK[framework.name] if device == "cpu" else _BLOCK_ON_A_GPU
    has_float64 = any(layout.dtype == "float64" for layout in problem.layouts.values())

    @functools.cache
    def planned(direction: str, layouts: Any) -> Kernel:
        norm = OPS["layer_norm" if op.centred else "rms_norm", direction]
        return plan_plain(Problem(norm, framework, dict(layouts)))

    def plain(direction: str, operands: Operands, eps: float) -> Any:
        layouts = tuple((name, framework.layout(array)) for name, array in operands.items())
        return planned(direction, layouts)(operands, eps, None)

    def on_the_host(given: Operands, eps: float, results: list[Array]) -> None:
        # Copies, since a tensor that NumPy has seen can no longer be resized.
        dense, layouts = framework.dense, problem.layouts
        copies = {n: framework.to_numpy(dense(a, layouts[n].dtype)) for n, a in given.items()}
        found = [np.empty(shape, dtype_named(dtype)) for shape, dtype in problem.results().values()]
        steps.fill(op, copies, eps, found)
        for result, values in zip(results, found, strict=True):
            result[...] = framework.from_numpy(values, device)

    @np.errstate(all="ignore")
    def kernel(operands: Operands, eps: float, out: Array) -> Any:
        given = {name: operands[name] for name in problem.layouts}
        results = [first() if out is None else out, *(allocate() for allocate in others)]
        with framework.on(device):
            if has_float64:
                on_the_host(given, eps, results)
            else:
                core = _Core(op, eps, framework, plain)
                named = dict(zip(op.outputs, results, strict=True))
                steps.in_blocks(lambda block: core, given, named, size)
        return pack(results)

    return kernel
