"""The tuned CPU backend: explicit vectors and threads, compiled by Numba and cached on disk."""

from __future__ import annotations

from collections.abc import Mapping

from normops import lazy
from normops.interface import Backend
from normops.ops import Kernel, Problem


class NumbaBackend(Backend):
    frameworks = ("numpy", "torch")
    requires: Mapping[str, str] = {"numba": "pip install numba", "llvmlite": "pip install numba"}
    writes_out = True
    tight = True
    compile_seconds = 60.0

    def plan(self, problem: Problem) -> Kernel:
        kernel: Kernel = lazy.import_module("normops.numba_backend.calls").plan(problem)
        return kernel
