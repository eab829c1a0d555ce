"""Makes a kernel that torch cannot see into behave like one of torch's own, in eager mode."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled
from torch.autograd import Function
from torch.autograd.forward_ad import unpack_dual
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.overrides import has_torch_function

from normops import gradients
from normops.errors import UnsupportedError
from normops.gradients import Call
from normops.ops import Array, Kernel, Layout, Problem


def differentiable(kernel: Kernel, problem: Problem, call: Call) -> Kernel:
    """`kernel`, recorded by autograd or by a tracer whenever one of them is watching."""
    if any(map(_may_be_negated, problem.layouts.values())):
        kernel = _refusing_negation(kernel)
    backward = call.op.direction == "backward"
    forward = _Fused if call.op.fused else _Plain
    record: Callable[..., Any] = (_Backward if backward else forward).apply

    def watched(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        tracked = is_grad_enabled() and (
            x.requires_grad
            or (c is not None and c.requires_grad)
            or (d is not None and d.requires_grad)
            or (b is not None and b.requires_grad)
        )
        # make_fx sets a function mode, which is quick to see but is off during a backward pass.
        suspect = tracked or backward or has_torch_function((x,))
        if is_tracing() or (suspect and _is_recording_a_graph()):
            from normops import custom_ops

            return custom_ops.run(call.op, x, b, c, d, eps, call.ndims, out, call.backend)
        if tracked:
            return record((kernel, call, eps), x, b, c, d)
        # The primal is a view of x, not x itself, whenever forward-mode AD is on.
        if unpack_dual(x)[0] is not x:
            refuse_tangents(x, b, c, d, out)
        return kernel(x, b, c, d, eps, out)

    return watched


class _Opaque(Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Array) -> Any:
        raise UnsupportedError(_NO_FORWARD_MODE)


class _Plain(_Opaque):
    @staticmethod
    def forward(ctx: Any, how: Any, x: Array, residual: None, gamma: Array, beta: Array) -> Any:
        kernel, call, eps = how
        gradients.remember(ctx, call, eps, x, gamma, beta)
        return kernel(x, None, gamma, beta, eps, None)

    @staticmethod
    def backward(ctx: Any, *incoming: Array) -> Any:
        return None, *gradients.compute(ctx, *incoming)


class _Fused(_Plain):
    @staticmethod
    def forward(ctx: Any, how: Any, x: Array, residual: Array, gamma: Array, beta: Array) -> Any:
        kernel, call, eps = how
        results = kernel(x, residual, gamma, beta, eps, None)
        gradients.remember(ctx, call, eps, results[1], gamma, beta)
        ctx.set_materialize_grads(False)
        return results


class _Backward(_Opaque):
    """Ties gradients to their inputs, so that a second derivative raises and is never zero."""

    @staticmethod
    def forward(ctx: Any, how: Any, *operands: Array) -> Any:
        kernel, _, eps = how
        return kernel(*operands, eps, None)

    @staticmethod
    def backward(ctx: Any, *incoming: Array) -> Any:
        raise UnsupportedError(
            "normops has no second derivative: call the forward function with backend='torch'"
        )


_NO_FORWARD_MODE = "normops has no forward-mode derivative: use backend='torch'"


def refuse_tangents(*tensors: Array) -> None:
    """Raise if forward-mode AD follows any of the tensors."""
    if any(t is not None and unpack_dual(t).tangent is not None for t in tensors):
        raise UnsupportedError(_NO_FORWARD_MODE)


def _is_recording_a_graph() -> bool:
    """make_fx runs on real tensors, and would record the allocation without the kernel."""
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")  # Slow to import.
    return tracer is not None and tracer.get_proxy_mode() is not None


def _may_be_negated(layout: Layout) -> bool:
    """`z.conj().imag` holds its sign in a flag, not in memory. Its elements are never adjacent."""
    return not layout.contiguous or layout.shape[-1] == 1


def _refusing_negation(kernel: Kernel) -> Kernel:
    def checked(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        if any(a is not None and a.is_neg() for a in (x, b, c, d)):
            raise ValueError("an input is a negated view: call resolve_neg() on it first")
        return kernel(x, b, c, d, eps, out)

    return checked
