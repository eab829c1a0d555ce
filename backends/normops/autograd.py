"""Makes a kernel that torch cannot see into differentiable, in eager mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled
from torch.autograd import Function

from normops import gradients
from normops.gradients import Call
from normops.ops import Array, Kernel


def differentiable(kernel: Kernel, call: Call) -> Kernel:
    """`kernel`, recorded by autograd whenever an operand requires a gradient."""
    # Function.apply spends microseconds on torch.func's tensors, which never reach a kernel.
    record: Callable[..., Any] = super(Function, _Recorded).apply

    def recording(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        if is_grad_enabled() and (
            x.requires_grad
            or (c is not None and c.requires_grad)
            or (d is not None and d.requires_grad)
            or (b is not None and b.requires_grad)
        ):
            return record((kernel, call, eps), x, b, c, d)
        return kernel(x, b, c, d, eps, out)

    return recording


class _Recorded(Function):
    @staticmethod
    def forward(ctx: Any, how: Any, x: Array, b: Array, c: Array, d: Array) -> Any:
        kernel, call, eps = how
        results = kernel(x, b, c, d, eps, None)
        gradients.remember(ctx, call, eps, x, b, c, d, results)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Array) -> Any:
        return None, *gradients.compute(ctx, *incoming)
