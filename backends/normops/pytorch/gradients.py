"""The gradient of a call, for eager autograd and for the operators alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from normops.arrays import Array
from normops.dispatch import arguments
from normops.interface import Backend, Operands
from normops.operations import OPS, Op, unpack
from normops.operations.options import OFFSET
from normops.pytorch import formulas


@dataclass(frozen=True)
class Call:
    """What a call consists of, besides its tensors and eps."""

    op: Op
    options: tuple[Any, ...]
    backend: str | Backend | None
    run: Callable[[Op, Operands, float, tuple[Any, ...], Any], Any]
    """Runs its backward, given the operation, the operands, eps, the options and the backend."""


def remember(ctx: Any, call: Call, eps: float, operands: Operands, results: Any) -> None:
    """Keep what `compute` needs of a call's operands and results."""
    ctx.call, op = (call, eps), call.op
    if op.quantized:  # Only the sum has a gradient.
        ctx.mark_non_differentiable(*unpack(results)[: len(op.outputs) - op.fused])
        ctx.set_materialize_grads(False)
    elif op.has_step:
        ctx.save_for_backward(*map(operands.get, op.inputs))
    elif op.direction == "backward":
        ctx.save_for_backward(operands["dy"], operands["x"], operands["gamma"])
    else:
        normalised = results[1] if op.fused else operands["x"]
        ctx.save_for_backward(normalised, operands["gamma"], operands.get("beta"))
        ctx.set_materialize_grads(False)


def compute(ctx: Any, *incoming: Array) -> Iterable[Array]:
    """The gradients of a call's operands in their order, from those of its results.

    Autograd casts each to the dtype of its operand.
    """
    call, eps = ctx.call
    op = call.op
    if op.quantized:
        return map(
            dict.fromkeys(("x", "residual"), incoming[-1] if op.fused else None).get, op.inputs
        )
    if op.has_step:
        saved = dict(zip(op.inputs, ctx.saved_tensors, strict=True))
        derive = _of_steps if op.direction == "forward" else _of_their_backward
        return map(derive(call, saved, eps, incoming).get, op.inputs)
    if op.direction == "backward":
        form, (dy, x, gamma) = arguments.in_form(op, call.options), ctx.saved_tensors
        return map(formulas.double_backward(form, dy, x, gamma, eps, incoming).get, op.inputs)
    dy, dsum = incoming if op.fused else (incoming[0], None)
    if dy is None:  # The result went unused.
        return map({"x": dsum, "residual": dsum}.get, op.inputs)
    x, gamma, beta = ctx.saved_tensors
    backward = OPS[op.name if dsum is not None else op.name.removeprefix("add_"), "backward"]
    scale = gamma if beta is None else _precise_enough(gamma, beta)
    options = call.options
    if gamma is None and beta is not None:  # The ones that stand for gamma get no offset.
        options = tuple(
            0.0 if o is OFFSET else v for o, v in zip(op.keywords, options, strict=True)
        )
    operands = {"dy": dy, "x": x, "gamma": scale, "dresidual": dsum}
    dx, dgamma, *dbeta = call.run(backward, operands, eps, options, call.backend)
    found = {
        "x": dx,
        "residual": dx,
        "gamma": None if gamma is None else dgamma,
        "beta": None if beta is None else _shaped_like(beta, dbeta[0]),
    }
    return map(found.get, op.inputs)


def _of_steps(call: Call, saved: Operands, eps: float, incoming: tuple[Array, ...]) -> Operands:
    backward, given = OPS[call.op.name, "backward"], saved | {"dy": incoming[0]}
    if call.op.modulated:  # dshift comes in scale's shape and dtype, which must hold shift's.
        scale, shift = given["scale"], given.pop("shift")
        scale = _precise_enough(scale, shift)
        given["scale"] = scale if scale.shape == shift.shape else scale.expand_as(given["x"])
    results = call.run(backward, given, eps, call.options, call.backend)
    found = {name[1:]: result for name, result in zip(backward.outputs, results, strict=True)}
    return {n: found[n].sum_to_size(a.shape) for n, a in saved.items() if a is not None}


def _of_their_backward(
    call: Call, saved: Operands, eps: float, incoming: tuple[Array, ...]
) -> Operands:
    """Second derivatives, as autograd finds them from the formulas."""
    keeps_graph, names = torch.is_grad_enabled(), [n for n, a in saved.items() if a is not None]
    with torch.enable_grad():
        # Views, so that no gradient flows along a path from one operand to another.
        leaves = [
            saved[n] if saved[n].requires_grad else saved[n].detach().requires_grad_()
            for n in names
        ]
        leaves = [leaf.view_as(leaf) for leaf in leaves]
        form = arguments.in_form(call.op, call.options)
        results = formulas.run(form, saved | dict(zip(names, leaves, strict=True)), eps)
    found = torch.autograd.grad(
        results, leaves, incoming, create_graph=keeps_graph, allow_unused=True
    )
    return dict(zip(names, found, strict=True))


def _precise_enough(gamma: Array, beta: Array) -> Array:
    """dbeta comes in gamma's dtype, which must therefore hold beta's."""
    if gamma is None:
        return torch.ones_like(beta)
    if gamma.dtype is beta.dtype:
        return gamma
    return gamma.to(torch.promote_types(gamma.dtype, beta.dtype))


def _shaped_like(beta: Array, dbeta: Array) -> Array:
    return dbeta if dbeta.ndim == beta.ndim == 1 else dbeta.reshape(beta.shape)
