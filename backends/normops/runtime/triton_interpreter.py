"""Turns Triton's interpreter on where there is no GPU, and fills in what it lacks."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from normops.errors import OutOfBoundsError

launches = 0
"""How many kernels the interpreter has run in this process."""

_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
"""NVIDIA's driver, AMD's, and that of Linux on Windows."""


def arrange() -> None:
    """Call this before a kernel's module is imported. It does not import Triton."""
    if "triton" not in sys.modules and not any(isinstance(f, _Hook) for f in sys.meta_path):
        sys.meta_path.insert(0, _Hook())


def is_on() -> bool:
    """Whether Triton is imported, and interprets."""
    on = sys.modules.get("triton") is not None and os.environ.get("TRITON_INTERPRET") == "1"
    if on:
        _complete()
    return on


def _has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and (sys.platform == "win32" or any(Path(f).exists() for f in _GPU_FILES))


class _Hook:
    """Acts just before and just after Triton is imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "triton":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                if not _has_gpu():
                    os.environ.setdefault("TRITON_INTERPRET", "1")
                execute(module)
                is_on()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@functools.cache
def _complete() -> None:
    import triton.language
    from triton.runtime import driver, interpreter

    _watch(interpreter)
    if not _has_gpu():
        driver.set_active(_NoDriver())
    # The interpreter has no libdevice. Triton's own functions of the same names stand in.
    math = triton.language.math
    for library in ("libdevice", "cuda.libdevice"):
        module = importlib.import_module(f"triton.language.extra.{library}")
        for name in (
            n for n in vars(math) if not n.startswith("_") and callable(vars(module).get(n))
        ):
            setattr(module, name, _looked_up(math, name))


def _watch(interpreter: Any) -> None:
    """Count the launches, and stop a load or store that would land outside every tensor."""
    builder, run = interpreter.InterpreterBuilder, interpreter.InterpretedFunction.run
    load, store = builder.create_masked_load, builder.create_masked_store
    spans: dict[str, tuple[int, int]] = {}
    faults: list[str] = []

    def watched_run(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
        global launches
        launches += 1
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        given |= {name: keywords[name] for name in kernel.arg_names if name in keywords}
        storages = {
            n: a.untyped_storage() for n, a in given.items() if hasattr(a, "untyped_storage")
        }
        # A tuple or a descriptor may hold tensors too, and then nothing can be said.
        plain = not any(type(a) is tuple or hasattr(a, "base") for a in given.values())
        spans.clear()
        spans.update(
            {n: (s.data_ptr(), s.data_ptr() + s.nbytes()) for n, s in storages.items() if plain}
        )
        try:
            return run(kernel, *arguments, **keywords)
        except Exception:
            if faults:  # The interpreter has wrapped it in an error of its own.
                raise OutOfBoundsError(f"{kernel.fn.__name__} {faults.pop()}") from None
            raise

    def require_inside(verb: str, pointers: Any, mask: Any) -> None:
        stray = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        for low, high in spans.values():
            stray = stray[(stray < low) | (stray >= high)]
        if spans and stray.size:
            first = int(pointers.data.min())
            name = min(spans, key=lambda n: max(spans[n][0] - first, first - spans[n][1] + 1))
            faults.append(f"{verb} outside its tensors, nearest to {name}")
            raise OutOfBoundsError

    def watched_load(self: Any, pointers: Any, mask: Any, *others: Any, **keywords: Any) -> Any:
        require_inside("reads", pointers, mask)
        return load(self, pointers, mask, *others, **keywords)

    def watched_store(self: Any, pointers: Any, value: Any, mask: Any, *others: Any) -> Any:
        require_inside("writes", pointers, mask)
        return store(self, pointers, value, mask, *others)

    interpreter.InterpretedFunction.run = watched_run
    builder.create_masked_load, builder.create_masked_store = watched_load, watched_store


def _looked_up(module: ModuleType, name: str) -> Callable[..., Any]:
    """The interpreter swaps a module's functions for the time of a launch."""
    return lambda *arguments: getattr(module, name)(*arguments)


class _NoDriver:
    """Answers what kernels ask of the GPU's driver before they launch."""

    def get_active_torch_device(self) -> Any:
        return importlib.import_module("torch").device("cpu")

    def get_current_target(self) -> Any:
        return importlib.import_module("triton.backends.compiler").GPUTarget("cuda", 80, 32)

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """All configurations of an autotuned kernel tie, so that the first is taken."""
        return lambda call, quantiles, **others: [0.0] * len(quantiles)
