"""The GPU backend: CUDA kernels compiled by NVRTC, cached on disk and launched through CuPy."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping

from normops.arrays import frameworks
from normops.interface import Backend, Kernel, Problem
from normops.kernels import quick_keys
from normops.operations import OP_NAMES, OPTIONS
from normops.runtime import import_module

_REMEDY = "pip install 'normbench[cuda13]', or 'normbench[cuda12]' for a driver older than 580"


class CupyBackend(Backend):
    ops = OP_NAMES
    options: tuple[str, ...] = OPTIONS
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
            cupy = frameworks.get("cupy")
        except ImportError as error:
            return f"CuPy cannot be imported ({' '.join(str(error).split())}): {_REMEDY}"
        if not import_module("normops.kernels.cuda.compiler").present():
            return f"NVRTC, the CUDA compiler, is not installed: {_REMEDY}"
        return cupy.missing(device)

    def plan(self, problem: Problem) -> Kernel:
        if problem.framework.name == "torch" and importlib.util.find_spec("numba"):
            quick_keys.install()  # In Python, reading a tensor's layout takes over a microsecond.
        gpu = import_module("normops.kernels.cuda.device").get(problem.x.device)
        kernel: Kernel = import_module("normops.kernels.cuda.calls").plan(problem, gpu)
        return kernel
