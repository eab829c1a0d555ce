"""The GPU backend: CUDA kernels compiled by NVRTC, cached on disk and launched through CuPy."""

from __future__ import annotations

from collections.abc import Mapping

from normops import frameworks, lazy
from normops.interface import Backend
from normops.ops import Kernel, Problem

_REMEDY = "pip install 'normbench[cuda13]', or 'normbench[cuda12]' for a driver older than 580"


class CupyBackend(Backend):
    devices: tuple[str, ...] = ("cuda",)
    frameworks: tuple[str, ...] = ("cupy", "torch")
    requires: Mapping[str, str] = {"cupy": _REMEDY}
    writes_out = True
    tight = True
    compile_seconds = 60.0

    def unavailable(self, device: str) -> str | None:
        if reason := super().unavailable(device):
            return reason
        try:
            arrays = frameworks.get("cupy")
        except ImportError as error:
            return f"CuPy cannot be imported ({' '.join(str(error).split())}): {_REMEDY}"
        if not lazy.import_module("normops.cupy_backend.compiler").present():
            return f"NVRTC, the CUDA compiler, is not installed: {_REMEDY}"
        return arrays.missing(device)

    def plan(self, problem: Problem) -> Kernel:
        gpu = lazy.import_module("normops.cupy_backend.device").get(problem.x.device)
        kernel: Kernel = lazy.import_module("normops.cupy_backend.calls").plan(problem, gpu)
        return kernel
