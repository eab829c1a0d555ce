"""The portable backend: NumPy alone, in float64, on blocks of rows that fit in the cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from normops.dispatch import pack
from normops.interface import Backend
from normops.numpy_backend.kernels import backward, forward
from normops.ops import Array, Kernel, Problem

_BUFFER = 128


class NumpyBackend(Backend):
    requires: Mapping[str, str] = {"numpy": "pip install numpy"}
    writes_out = True
    tight = True

    def plan(self, problem: Problem) -> Kernel:
        op, width, (first, *others) = problem.op, problem.width, problem.allocators()

        def rows(array: Array) -> Array:
            return array if array is None else array.reshape(-1, width)

        @np.errstate(all="ignore")  # NaN and infinity are results like any other.
        def kernel(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
            # Within errstate this is local. Larger buffers make broadcasting copy whole rows.
            np.setbufsize(_BUFFER if width >= _BUFFER else np.getbufsize())
            results = [first() if out is None else out, *(allocate() for allocate in others)]
            if op.direction == "backward":
                dx, *sums = results
                backward(rows(x), rows(b), c, rows(d), eps, op.centred, rows(dx), sums)
            else:
                if op.fused:
                    x = np.add(x, b, out=results[1])
                forward(rows(x), c, d, eps, op.centred, rows(results[0]))
            return pack(results)

        return kernel
