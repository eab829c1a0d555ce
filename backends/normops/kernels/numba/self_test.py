"""Tries a freshly compiled kernel on a known row, before it is used or cached.

The kernels lean on Numba's and LLVM's insides. If a release or a CPU breaks that, the result is an
error and not a wrong number.
"""

from __future__ import annotations

import numpy as np

from normops.arrays import DTYPES, frameworks
from normops.interface import Problem
from normops.kernels.numba import planner
from normops.kernels.numba.job import Variant
from normops.kernels.numba.launcher import launcher
from normops.operations import OPS, Dtype

_MEAN = 0.25
"""Small enough beside the row's spread that the row is measured in one pass, as most are."""


def passes(variant: Variant, compiled: dict[str, int]) -> bool:
    """The row is its mean plus 1, -1, 1, -1..., so that is xhat. Every value here is exact."""
    width = 4 if variant.short else 2 * variant.lanes + 4
    xhat, wave = np.resize([1.0, -1.0], width), np.resize([1.0, 1.0, -1.0, -1.0], width)
    scale, ramp = np.resize([2.0, 2.0, 0.5, 0.5], width), np.arange(width) % 8.0
    if variant.direction == "forward":
        given = {"x": xhat - ramp, "residual": ramp + _MEAN, "beta": wave}
        expected = [xhat * scale + wave, xhat + _MEAN]
    else:  # dy * scale is wave + xhat + 1, of which dx keeps the wave alone.
        dy = (wave + xhat + 1) / scale
        given = {"dy": dy, "x": xhat + _MEAN, "dresidual": ramp}
        expected = [wave + ramp, dy * xhat, dy]
    given["gamma"] = scale - variant.offset
    op = OPS["add_layer_norm", variant.direction].given(
        offset=float(variant.offset), axis=0 if variant.across else None
    )
    dtypes = {
        Dtype.DATA: variant.dtype,
        Dtype.STREAM: variant.stream_dtype,
        Dtype.PARAMETER: variant.parameter_dtype,
    }
    operands = {o.name: given[o.name].astype(DTYPES[dtypes[o.dtype]]) for o in op.operands}
    problem = Problem.of(op, frameworks.get("numpy"), operands)
    results = launcher(problem, planner.schedule(problem, variant), compiled)(operands, 0.0, None)
    pairs = zip(results, expected, strict=True)
    return all(np.allclose(got.astype(np.float64), want, rtol=0, atol=1e-5) for got, want in pairs)
