"""Lets the Python around a Triton kernel run unchanged on a machine without a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_GPU = SimpleNamespace(name="", multi_processor_count=4, major=8, minor=0, warp_size=32)
_CUDA: dict[str, Any] = {
    "device": contextlib.nullcontext,
    "current_device": lambda: 0,
    "synchronize": lambda device=None: None,
    "get_device_properties": lambda device=None: _GPU,
    "get_device_capability": lambda device=None: (_GPU.major, _GPU.minor),
}
"""What the code around a launch asks of `torch.cuda`."""


class CpuAsGpu(TorchFunctionMode):
    """Every tensor says that it `is_cuda`, and whatever is sent to a GPU stays on the CPU."""

    def __enter__(self) -> Self:
        self._patches = [*getattr(self, "_patches", ()), mock.patch.multiple(torch.cuda, **_CUDA)]
        self._patches[-1].start()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        self._patches.pop().stop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda:
            return True
        if func is torch.Tensor.cuda:
            return args[0]
        args = tuple(map(_on_the_cpu, args)) if func is torch.Tensor.to else args
        kwargs = {name: _on_the_cpu(value) for name, value in (kwargs or {}).items()}
        redispatch = getattr(torch.overrides, "redispatch_function", None)  # Since torch 2.12.
        if func is torch.autograd.grad and redispatch:  # A mode is off inside what it calls.
            with self:
                return redispatch(func, types, args, kwargs)
        return func(*args, **kwargs)


def _on_the_cpu(value: Any) -> Any:
    is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_gpu else value
