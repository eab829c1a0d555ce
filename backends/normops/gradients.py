"""The gradient of a forward call, for eager autograd and for the custom operators alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from normops import dispatch
from normops.interface import Backend
from normops.ops import OPS, Array, Op


@dataclass(frozen=True)
class Call:
    """What a call consists of, besides its tensors and eps."""

    op: Op
    ndims: int
    backend: str | Backend | None


def remember(
    ctx: Any, call: Call, eps: float, normalised: Array, gamma: Array, beta: Array
) -> None:
    """Keep what `compute` needs. `normalised` is x, or the sum of a fused operation."""
    ctx.call = call, eps
    ctx.save_for_backward(normalised, gamma, beta)


def compute(ctx: Any, dy: Array, dsum: Array = None) -> tuple[Array, Array, Array, Array]:
    """The gradients of x, residual, gamma and beta. dy or dsum is None if it went unused."""
    if dy is None:
        return dsum, dsum, None, None
    (call, eps), (x, gamma, beta) = ctx.call, ctx.saved_tensors
    name = call.op.name if dsum is not None else call.op.name.removeprefix("add_")
    scale = gamma if beta is None else _precise_enough(gamma, beta)
    dx, dgamma, *dbeta = dispatch.run(
        OPS[name, "backward"], x, dy, scale, dsum, eps, call.ndims, None, call.backend
    )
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
