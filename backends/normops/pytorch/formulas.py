"""The operations in torch's own operators, which every transform and tensor subclass can follow.

They compute in float64, so that the results agree with the kernels' at large offsets too.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from normops.arrays import Array
from normops.dispatch import arguments
from normops.interface import Operands, Problem
from normops.operations import Op
from normops.peers import torch_steps


def run(op: Op, given: Operands, eps: float) -> list[Tensor]:
    framework, operands = arguments.accept(op, given)
    arguments.check_layouts(Problem.of(op, framework, operands))
    backward = _gated_backward if op.gated else _modulated_backward if op.modulated else _backward
    formula: Any = _forward if op.direction == "forward" else backward
    return formula(op, eps, **operands)  # type: ignore[no-any-return]


def _forward(op: Op, eps: float, x: Array, gamma: Array, **others: Array) -> list[Tensor]:
    total = x + others["residual"] if op.fused else x

    def norm(source: Tensor) -> Tensor:
        return _Rows(op, source, eps).affine(gamma, others.get("beta"))

    wide = {
        name: array.double() for name, array in others.items() if name not in ("beta", "residual")
    }
    y = torch_steps.around(op, wide, total, norm)
    found = [y.to(x.dtype)]
    if op.quantized:
        found = torch_steps.quantize(op, y.detach(), others.get("scale"))
    return [_laid_out(op, result, x) for result in (*found, *[total] * op.fused)]


def _backward(
    op: Op, eps: float, dy: Array, x: Array, gamma: Array, dresidual: Array = None
) -> list[Tensor]:
    rows, dy = _Rows(op, x, eps), dy.double()
    dx = rows.input_gradient(dy, gamma)
    if dresidual is not None:
        dx = dx + dresidual
    sums = [rows.total(terms, gamma) for terms in (dy * rows.xhat, *[dy] * op.centred)]
    return [_laid_out(op, dx.to(x.dtype), x), *sums]


def _gated_backward(op: Op, eps: float, dy: Array, x: Array, gate: Array, gamma: Array) -> Any:
    dy, wide, gate = dy.double(), x.double(), gate.double()
    silu, slope = gate * gate.sigmoid(), gate.sigmoid() * (1 + gate * (-gate).sigmoid())
    rows = _Rows(op, wide * silu if op.gate_first else x, eps)
    upstream = dy if op.gate_first else dy * silu
    dx = rows.input_gradient(upstream, gamma)
    dx, dsilu = (dx * silu, dx * wide) if op.gate_first else (dx, dy * rows.affine(gamma, None))
    dgamma = rows.total(upstream * rows.xhat, gamma).to((x if gamma is None else gamma).dtype)
    return [*(each.to(x.dtype).contiguous() for each in (dx, dsilu * slope)), dgamma]


def _modulated_backward(
    op: Op, eps: float, dy: Array, x: Array, scale: Array, gamma: Array, beta: Array
) -> Any:
    rows, dy = _Rows(op, x, eps), dy.double()
    upstream = dy * (1 + scale.double())
    of_steps = (each.sum_to_size(scale.shape) for each in (dy * rows.affine(gamma, beta), dy + 0))
    return [
        rows.input_gradient(upstream, gamma).to(x.dtype).contiguous(),
        *(each.to(scale.dtype).contiguous() for each in of_steps),
        rows.total(upstream * rows.xhat, gamma),
        rows.total(upstream, gamma if beta is None else beta),
    ]


def _laid_out(op: Op, result: Tensor, x: Tensor) -> Tensor:
    """With `axis`, the result keeps the memory order that torch's operators took from x."""
    return result.contiguous() if op.axis is None or x.is_contiguous() else result


def double_backward(
    op: Op, dy: Array, x: Array, gamma: Array, eps: float, incoming: tuple[Array, ...]
) -> Operands:
    """The gradients of a backward's operands, from those of its results."""
    ddx, ddgamma, *ddbeta = incoming
    rows, upstream, u = _Rows(op, x, eps), dy.double(), ddx.double()
    xhat, rstd, g = rows.xhat, rows.rstd, rows.scale(upstream, gamma)
    pu, pg, by_column = rows.project(u), rows.project(g), rows.parameter(ddgamma)

    through_dx = xhat * rows.mean(u * pg) + pu * rows.mean(g * xhat) + pg * rows.mean(u * xhat)
    of_x = rstd * (rows.project(upstream * by_column) - rstd * through_dx)
    of_dy = rows.scale(rstd * pu, gamma) + xhat * by_column
    if op.centred:
        of_dy = of_dy + rows.parameter(ddbeta[0])
    of_gamma = None if gamma is None else rows.total(upstream * rstd * pu, gamma)
    return {"x": of_x.to(x.dtype), "dy": of_dy.to(dy.dtype), "gamma": of_gamma, "dresidual": ddx}


class _Rows:
    """The rows of `x`, standardised: `xhat = (x - mean) * rstd`."""

    def __init__(self, op: Op, x: Tensor, eps: float) -> None:
        self.centred, self.offset, self.dtype = op.centred, op.offset, x.dtype
        axes = tuple(range(x.ndim))
        self.normalised = axes[-op.ndims :] if op.axis is None else (axes[op.axis],)
        self.others = tuple(axis for axis in axes if axis not in self.normalised)
        self.shape = [x.shape[a] if a in self.normalised else 1 for a in axes[self.normalised[0] :]]
        # The second pass removes the rounding error of the first one's mean.
        deviation = self.centre(self.centre(x.double()))
        self.rstd = (self.mean(deviation * deviation) + eps).rsqrt()
        self.xhat = deviation * self.rstd

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(self.normalised, keepdim=True)

    def centre(self, values: Tensor) -> Tensor:
        return values - self.mean(values) if self.centred else values

    def project(self, values: Tensor) -> Tensor:
        """The product with the Jacobian of `xhat`, which is symmetric, but for a factor `rstd`."""
        return self.centre(values) - self.xhat * self.mean(values * self.xhat)

    def parameter(self, values: Tensor) -> Tensor:
        return values.double().reshape(self.shape)

    def scale(self, values: Tensor, gamma: Tensor | None) -> Tensor:
        return values if gamma is None else values * (self.offset + self.parameter(gamma))

    def affine(self, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
        y = self.scale(self.xhat, gamma)
        return y if beta is None else y + self.parameter(beta)

    def input_gradient(self, dy: Tensor, gamma: Tensor | None) -> Tensor:
        return self.rstd * self.project(self.scale(dy, gamma))

    def total(self, terms: Tensor, gamma: Tensor | None) -> Tensor:
        """The sum over all rows, in gamma's shape and dtype."""
        total = terms.sum(self.others) if self.others else terms.clone()
        if gamma is None:
            return total.to(self.dtype)
        return total.reshape(gamma.shape).to(gamma.dtype)
