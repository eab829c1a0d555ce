"""Tries a freshly compiled kernel on a known row, before it is used or cached.

The kernels lean on Numba's and LLVM's insides. If a release or a CPU breaks that, the result is an
error and not a wrong number.
"""

from __future__ import annotations

import numpy as np

from normops.arrays import CODES, DTYPES, frameworks
from normops.interface import Problem
from normops.kernels.numba import planner
from normops.kernels.numba.job import Variant
from normops.kernels.numba.launcher import launcher
from normops.kernels.numpy.backend import NumpyBackend
from normops.operations import OPS, Dtype, Op, find, unpack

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
    if variant.step:
        given |= {"x": xhat, "gate": ramp - 4, "scale": ramp, "shift": wave}
    op = _operation(variant).given(offset=float(variant.offset), axis=0 if variant.across else None)
    dtypes = {
        Dtype.DATA: variant.dtype,
        Dtype.STREAM: variant.stream_dtype,
        Dtype.PARAMETER: variant.parameter_dtype,
    }
    operands = {o.name: given[o.name].astype(DTYPES[dtypes[o.dtype]]) for o in op.operands}
    problem = Problem.of(op, frameworks.get("numpy"), operands)
    results = launcher(problem, planner.schedule(problem, variant), compiled)(operands, 0.0, None)
    tolerance = 0.0
    if variant.step:  # A sigmoid is not exact.
        expected, tolerance = [*unpack(NumpyBackend().plan(problem)(operands, 0.0, None))], 0.01
    pairs = zip(unpack(results), expected, strict=True)
    return all(np.allclose(a.astype("f8"), b.astype("f8"), tolerance, 1e-5) for a, b in pairs)


def _operation(variant: Variant) -> Op:
    """One that uses all of the variant's code that a known row can reach."""
    if variant.step in CODES:
        return find("add_quantized_rms_norm").given(to=variant.step)
    if variant.step.startswith("gate"):
        return find("gated_rms_norm").given(gate_first=variant.step == "gate_first")
    return OPS["modulated_layer_norm" if variant.step else "add_layer_norm", variant.direction]
