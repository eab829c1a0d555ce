"""PyTorch's own kernels, as they are."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from normops import frameworks
from normops.interface import Wrapper
from normops.ops import PARAMETERS, Array, Op, Problem


class TorchBackend(Wrapper):
    devices = ("cpu", "cuda")
    frameworks = ("torch",)
    requires: Mapping[str, str] = {"torch": "pip install torch"}
    differentiable = True

    def unavailable(self, device: str) -> str | None:
        return super().unavailable(device) or frameworks.get("torch").missing(device)

    def unsupported(self, problem: Problem) -> str | None:
        x = problem.x
        given = {problem.layouts[name].dtype for name in PARAMETERS if name in problem.layouts}
        widened = given == {"float32"} and x.itemsize == 2 and x.device == "cpu"
        if problem.op.centred and given - {x.dtype} and not widened:
            return "takes gamma and beta in x's dtype or, for 16-bit x on the CPU, in float32"
        return super().unsupported(problem)

    def set_threads(self, count: int) -> None:
        import torch

        torch.set_num_threads(count)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        x, b, c, d = map(operands.get, op.slots)
        if op.direction == "forward":
            return forward_call(op, x, b, c, d, eps)
        gradients = (_layer_norm_backward if op.centred else _rms_norm_backward)(b, x, c, eps)
        if not op.fused:
            return gradients

        def with_dresidual() -> Any:
            results = gradients()
            results[0].add_(d)
            return results

        return with_dresidual


def forward_call(
    op: Op, x: Array, residual: Array, gamma: Array, beta: Array, eps: float
) -> Callable[[], Any]:
    """The call to `torch.nn.functional`, with its arguments ready."""
    from torch.nn import functional

    normalise: Callable[..., Array] = functional.layer_norm if op.centred else functional.rms_norm
    arguments = ((x.shape[-1],), gamma, *[beta] * op.centred, eps)
    if not op.fused:
        return partial(normalise, x, *arguments)

    def fused() -> Any:
        total = x + residual
        return normalise(total, *arguments), total

    return fused


def _layer_norm_backward(dy: Array, x: Array, gamma: Array, eps: float) -> Callable[[], Any]:
    import torch

    shape, gamma = (x.shape[-1],), gamma_or_ones(x, gamma)
    beta = gamma.new_zeros(shape)
    _, mean, rstd = torch.native_layer_norm(x, shape, gamma, beta, eps)
    kernel = torch.ops.aten.native_layer_norm_backward.default
    return partial(kernel, dy, x, shape, mean, rstd, gamma, beta, (True, True, True))


def _rms_norm_backward(dy: Array, x: Array, gamma: Array, eps: float) -> Callable[[], Any]:
    import torch

    shape, gamma, aten = (x.shape[-1],), gamma_or_ones(x, gamma), torch.ops.aten
    if x.is_cuda and gamma.dtype == x.dtype:
        # What autograd would run. It would use the forward's stream, which no graph can capture.
        _, rstd = aten._fused_rms_norm(x, shape, gamma, eps)
        kernel = aten._fused_rms_norm_backward.default
        return partial(kernel, dy, x, shape, rstd, gamma, (True, True))
    with torch.inference_mode(False), torch.enable_grad():
        x, gamma = leaf(x), leaf(gamma)
        y = torch.nn.functional.rms_norm(x, shape, gamma, eps)
    return partial(torch.autograd.grad, y, (x, gamma), dy, retain_graph=True)


def gamma_or_ones(x: Array, gamma: Array) -> Array:
    """torch gives the gradient only of a parameter that is there."""
    return x.new_ones(x.shape[-1]) if gamma is None else gamma


def leaf(tensor: Array) -> Array:
    """The same values, as a tensor that autograd can differentiate with respect to."""
    return (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_()
