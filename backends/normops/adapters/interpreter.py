"""A backend whose Triton kernels run in Triton's interpreter, because there is no GPU."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from normops.adapters.declaration import Declared
from normops.arrays import DTYPES, Array, frameworks
from normops.interface import Backend, Problem, Wrapper
from normops.operations import Op
from normops.runtime import import_module, triton_interpreter

Result = TypeVar("Result")


def if_it_launches(work: Callable[[], Result]) -> Result | None:
    """What `work` gives with the CPU standing in for a GPU, if it launches a Triton kernel."""
    if not triton_interpreter.is_on():
        return None
    before = triton_interpreter.launches
    try:
        with _as_if_on_a_gpu():
            result = work()
    except Exception:
        if triton_interpreter.launches > before:
            raise
        return None
    return result if triton_interpreter.launches > before else None


def if_needed(backend: Declared) -> Backend:
    """`backend` in the interpreter, if a small call shows that it launches Triton kernels."""
    if backend.frameworks != ("torch",) or not triton_interpreter.is_on():
        return backend
    before, failed = triton_interpreter.launches, False
    for direction in backend.directions:
        op, eps = backend.declared.op_in(direction), backend.limits.eps
        try:
            with _as_if_on_a_gpu():
                backend.bind(op, _small_operands(backend, op), 1e-5 if eps is None else eps)()
        except Exception:  # The checks will tell.
            failed |= direction == backend.directions[0]
    # One that fails before its first launch must show that fault, and not ask for a GPU.
    beside = getattr(backend.source, "__globals__", {}).values()
    for_triton = "cpu" not in backend.devices and any(
        each is sys.modules["triton"] for each in beside
    )
    launched = triton_interpreter.launches > before
    return Interpreted(backend) if launched or (failed and for_triton) else backend


def _small_operands(backend: Declared, op: Op) -> dict[str, Array]:
    multiple, dtype = backend.limits.width_multiple, backend.dtypes[0]
    dtype = next((name for name in ("float32", "float16") if name in backend.dtypes), dtype)
    width = min(128, backend.limits.max_width or 128) // multiple * multiple or multiple
    rows = np.moveaxis(np.ones((1, 1, width)), -1, -1 if op.axis is None else op.axis)
    return {
        each.name: frameworks.get("torch").from_numpy(
            (rows if each.like_x else np.ones(op.shape_of(each.name, (1, 1, width)))).astype(
                DTYPES[op.dtype_of(each.name, dtype)]
            ),
            "cpu",
        )
        for each in op.operands
    }


def _as_if_on_a_gpu() -> contextlib.AbstractContextManager[Any]:
    return import_module("normops.adapters.cpu_as_gpu").CpuAsGpu()  # type: ignore[no-any-return]


class Interpreted(Wrapper):
    interpreted = True
    devices = ("cpu", "cuda")

    def __init__(self, kernel: Declared) -> None:
        self._kernel = copy.copy(kernel)
        self._kernel.devices = self.devices
        kept = "name ops directions frameworks limits overwrites backward_by_autograd notes"
        vars(self).update({name: getattr(kernel, name) for name in kept.split()})
        self.requires = {**kernel.requires, "triton": "pip install triton"}
        self.dtypes = tuple(name for name in kernel.dtypes if name != "bfloat16")

    def unavailable(self, device: str) -> str | None:
        return None if device == "cpu" else "Triton runs in its interpreter, on the CPU"

    def unsupported(self, problem: Problem) -> str | None:
        if any(layout.dtype == "bfloat16" for layout in problem.layouts.values()):
            return "Triton's interpreter has no arithmetic in bfloat16"
        return self._kernel.unsupported(problem)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        with _as_if_on_a_gpu():
            call = self._kernel.bind(op, operands, eps, out)

        def interpreted() -> Any:
            with _as_if_on_a_gpu(), np.errstate(all="ignore"):
                return call()

        return interpreted

    @property
    def source(self) -> object:
        return self._kernel.source
