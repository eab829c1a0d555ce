"""The gradient of a call, for eager autograd and for the custom operators alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from normops import dispatch, formulas, modes
from normops.interface import Backend
from normops.ops import OPS, Array, Op


@dataclass(frozen=True)
class Call:
    """What a call consists of, besides its tensors and eps."""

    op: Op
    ndims: int
    backend: str | Backend | None


def remember(
    ctx: Any, call: Call, eps: float, x: Array, b: Array, c: Array, d: Array, results: Any
) -> None:
    """Keep what `compute` needs of a call's operands and results."""
    ctx.call = call, eps
    if call.op.direction == "backward":
        ctx.save_for_backward(x, b, c)
    else:
        ctx.save_for_backward(results[1] if call.op.fused else x, c, d)
        ctx.set_materialize_grads(False)


def compute(ctx: Any, *incoming: Array) -> tuple[Array, Array, Array, Array]:
    """The gradients of a call's four operands, from those of its results."""
    call, eps = ctx.call
    if call.op.direction == "backward":
        return formulas.double_backward(call.op, ctx.saved_tensors, eps, call.ndims, incoming)
    dy, dsum = incoming if call.op.fused else (incoming[0], None)
    if dy is None:  # The result went unused.
        return dsum, dsum, None, None
    x, gamma, beta = ctx.saved_tensors
    op = OPS[call.op.name if dsum is not None else call.op.name.removeprefix("add_"), "backward"]
    scale = gamma if beta is None else _precise_enough(gamma, beta)
    if torch.compiler.is_dynamo_compiling() or modes.intercepted(x, dy, scale, dsum):
        results = dispatch.through_torch(
            op, x, dy, scale, dsum, eps, call.ndims, None, call.backend
        )
    else:
        results = dispatch.run(op, x, dy, scale, dsum, eps, call.ndims, None, call.backend, True)
    dx, dgamma, *dbeta = results
    return (
        dx,
        dx if call.op.fused else None,
        None if gamma is None else dgamma,
        None if beta is None else _shaped_like(beta, dbeta[0]),
    )


def _precise_enough(gamma: Array, beta: Array) -> Array:
    """dbeta comes in gamma's dtype, which must therefore hold beta's."""
    if gamma is None:
        return torch.ones_like(beta)
    if gamma.dtype is beta.dtype:
        return gamma
    return gamma.to(torch.promote_types(gamma.dtype, beta.dtype))


def _shaped_like(beta: Array, dbeta: Array) -> Array:
    return dbeta if dbeta.ndim == beta.ndim else dbeta.reshape(beta.shape)
