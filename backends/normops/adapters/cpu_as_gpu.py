"""Lets the Python around a Triton kernel run unchanged on a machine without a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class CpuAsGpu(TorchFunctionMode):
    """Every tensor says that it `is_cuda`, and whatever is sent to a GPU stays on the CPU."""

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
