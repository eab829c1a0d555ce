"""PyTorch's own kernels, as they are."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from normops.arrays import Array, frameworks
from normops.interface import Problem, Wrapper
from normops.operations import OP_NAMES, OPTIONS, PARAMETERS, Op, find, pack


class TorchBackend(Wrapper):
    devices = ("cpu", "cuda")
    frameworks = ("torch",)
    requires: Mapping[str, str] = {"torch": "pip install torch"}
    ops = OP_NAMES
    options: tuple[str, ...] = OPTIONS
    differentiable = True

    def unavailable(self, device: str) -> str | None:
        return super().unavailable(device) or frameworks.get("torch").missing(device)

    def unsupported(self, problem: Problem) -> str | None:
        data = problem.dtype
        given = {problem.layouts[name].dtype for name in PARAMETERS if name in problem.layouts}
        if (
            problem.op.modulated
            and problem.op.direction == "backward"
            and "gamma" not in problem.layouts
        ):
            given.add(data)  # That of the ones which stand for gamma.
        widened = given == {"float32"} and data.endswith("16") and problem.x.device == "cpu"
        cast = "residual" in problem.op.form and "float64" not in given
        if problem.op.centred and given - {data} and not (widened or cast):
            return "takes gamma and beta in x's dtype or, for 16-bit x on the CPU, in float32"
        return super().unsupported(problem)

    def set_threads(self, count: int) -> None:
        import torch

        torch.set_num_threads(count)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        if op.direction == "forward":
            return forward_call(op, operands, eps)
        if op.has_step:
            return _steps_by_autograd(op, operands, eps)
        dy, x, gamma = operands["dy"], operands["x"], gamma_or_neutral(op, operands)
        if op.centred and not op.form:
            gradients = _layer_norm_backward(dy, x, gamma, eps)
        elif x.is_cuda and gamma.dtype == x.dtype and not op.form:
            gradients = _fused_rms_norm_backward(dy, x, gamma, eps)
        else:
            gradients = _by_autograd(op, dy, x, gamma, eps)
        if not op.fused:
            return gradients
        dresidual = operands["dresidual"]

        def with_dresidual() -> Any:
            results = gradients()
            results[0].add_(dresidual)
            return results

        return with_dresidual


def forward_call(op: Op, operands: Mapping[str, Array], eps: float) -> Callable[[], Any]:
    """The call to `torch.nn.functional`, with its arguments ready."""
    from torch.nn import functional

    if op.has_step:
        return _with_steps(op, operands, eps)
    x, gamma, beta = operands["x"], operands.get("gamma"), operands.get("beta")
    normalise: Callable[..., Array] = functional.layer_norm if op.centred else functional.rms_norm
    arguments = ((x.shape[-1],), gamma, *[beta] * op.centred, eps)
    if op.form:
        normalise, arguments = _in_form(op, x.dtype), (gamma, beta, eps)
    if not op.fused:
        return partial(normalise, x, *arguments)
    residual = operands["residual"]

    def fused() -> Any:
        total = x + residual
        return normalise(total, *arguments), total

    return fused


def _in_form(op: Op, dtype: Any) -> Callable[..., Array]:
    """The steps that a model takes around torch's kernel for this form. y gets `dtype`."""
    from normops.peers.torch_layers import normalise

    axis, offset = op.axis, op.offset

    def steps(x: Array, gamma: Array, beta: Array, eps: float) -> Array:
        shape = [x.shape[-1 if axis is None else axis]]
        if x.dtype == dtype:
            return normalise(x, shape, gamma, beta, eps, op.centred, offset, axis)
        gamma, beta = (p if p is None else p.to(x.dtype) for p in (gamma, beta))
        return normalise(x, shape, gamma, beta, eps, op.centred, offset, axis).to(dtype)

    return steps


def _with_steps(op: Op, operands: Mapping[str, Array], eps: float) -> Callable[[], Any]:
    from normops.peers import torch_steps

    x, gamma, beta = operands["x"], operands.get("gamma"), operands.get("beta")
    normalise, residual = _in_form(op, x.dtype), operands.get("residual")

    def steps() -> Any:
        total = x if residual is None else x + residual
        y = torch_steps.around(op, operands, total, lambda s: normalise(s, gamma, beta, eps))
        if not op.quantized:
            return y if y.dtype == x.dtype else y.to(x.dtype)
        return pack([*torch_steps.quantize(op, y, operands.get("scale")), *[total] * op.fused])

    return steps


def _steps_by_autograd(op: Op, operands: Mapping[str, Array], eps: float) -> Callable[[], Any]:
    import torch

    forward = find(op.label)
    with torch.inference_mode(False), torch.enable_grad():
        given = step_operands(op, operands, gamma_or_neutral(op, operands))
        leaves = {name: leaf(given[name]) for name in forward.inputs}
        y = _with_steps(forward, leaves, eps)()
    return partial(torch.autograd.grad, y, [*leaves.values()], operands["dy"], retain_graph=True)


def step_operands(op: Op, operands: Mapping[str, Array], gamma: Array) -> dict[str, Array]:
    """Those of the forward that belongs to this gated or modulated backward."""
    found = {**operands, "gamma": gamma}
    if op.modulated:  # No gradient depends on shift, and one that does should show.
        found["shift"] = operands["scale"].new_full(operands["scale"].shape, 0.25)
        if operands.get("beta") is None:
            like = gamma_or_neutral(op, operands)
            found["beta"] = like.new_zeros(like.shape)
    return found


def _layer_norm_backward(dy: Array, x: Array, gamma: Array, eps: float) -> Callable[[], Any]:
    import torch

    shape = (x.shape[-1],)
    beta = gamma.new_zeros(shape)
    _, mean, rstd = torch.native_layer_norm(x, shape, gamma, beta, eps)
    kernel = torch.ops.aten.native_layer_norm_backward.default
    return partial(kernel, dy, x, shape, mean, rstd, gamma, beta, (True, True, True))


def _fused_rms_norm_backward(dy: Array, x: Array, gamma: Array, eps: float) -> Callable[[], Any]:
    """What autograd would run. It would use the forward's stream, which no graph can capture."""
    import torch

    shape, aten = (x.shape[-1],), torch.ops.aten
    _, rstd = aten._fused_rms_norm(x, shape, gamma, eps)
    return partial(aten._fused_rms_norm_backward.default, dy, x, shape, rstd, gamma, (True, True))


def _by_autograd(op: Op, dy: Array, x: Array, gamma: Array, eps: float) -> Callable[[], Any]:
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        x, gamma, beta = leaf(x), leaf(gamma), leaf(torch.zeros_like(gamma))
        y = _in_form(op, dy.dtype)(x, gamma, beta if op.centred else None, eps)
    return partial(torch.autograd.grad, y, (x, gamma, *[beta] * op.centred), dy, retain_graph=True)


def gamma_or_neutral(op: Op, operands: Mapping[str, Array]) -> Array:
    """torch gives the gradient only of a parameter that is there."""
    x, gamma = operands["x"], operands.get("gamma")
    if gamma is not None:
        return gamma
    return x.new_full((x.shape[-1 if op.axis is None else op.axis],), op.whole.neutral("gamma"))


def leaf(tensor: Array) -> Array:
    """The same values, as a tensor that autograd can differentiate with respect to."""
    return (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_()
