"""Makes a kernel that torch cannot see into differentiable, in eager mode."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import is_grad_enabled
from torch.autograd import Function

from normops.arrays import Array
from normops.interface import Kernel, Operands
from normops.pytorch import gradients
from normops.pytorch.gradients import Call


def differentiable(kernel: Kernel, call: Call) -> Kernel:
    """`kernel`, recorded by autograd whenever an operand requires a gradient."""
    # Function.apply spends microseconds on torch.func's tensors, which never reach a kernel.
    record: Callable[..., Any] = super(Function, _Recorded).apply
    in_order = itemgetter(*call.op.inputs)

    def recording(operands: Operands, eps: float, out: Array) -> Any:
        if is_grad_enabled():
            tensors = in_order(operands)
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return record((kernel, call, operands, eps), *tensors)
        return kernel(operands, eps, out)

    return recording


class _Recorded(Function):
    @staticmethod
    def forward(ctx: Any, how: Any, *tensors: Array) -> Any:
        kernel, call, operands, eps = how
        results = kernel(operands, eps, None)
        gradients.remember(ctx, call, eps, operands, results)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Array) -> Any:
        return None, *gradients.compute(ctx, *incoming)
