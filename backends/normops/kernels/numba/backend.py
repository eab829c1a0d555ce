"""The tuned CPU backend: explicit vectors and threads, compiled by Numba and cached on disk."""

from __future__ import annotations

from collections.abc import Mapping

from normops.interface import Backend, Kernel, Problem
from normops.operations import OP_NAMES, OPTIONS
from normops.runtime import import_module


class NumbaBackend(Backend):
    ops, options = OP_NAMES, OPTIONS
    frameworks = ("numpy", "torch")
    requires: Mapping[str, str] = {"numba": "pip install numba", "llvmlite": "pip install numba"}
    writes_out = True
    tight = True
    compile_seconds = 60.0

    def plan(self, problem: Problem) -> Kernel:
        kernel: Kernel = import_module("normops.kernels.numba.calls").plan(problem)
        return kernel
