"""The operations in torch's own operators, which every transform and tensor subclass can follow.

They compute in float64, so that the results agree with the kernels' at large offsets too.
"""

from __future__ import annotations

from torch import Tensor

from normops.arrays import Array
from normops.dispatch import arguments
from normops.interface import Operands, Problem
from normops.operations import Op


def run(op: Op, given: Operands, eps: float) -> list[Tensor]:
    framework, operands = arguments.accept(op, given)
    arguments.check_layouts(Problem.of(op, framework, operands))
    return (_forward if op.direction == "forward" else _backward)(op, eps, **operands)


def _forward(
    op: Op, eps: float, x: Array, gamma: Array, beta: Array = None, residual: Array = None
) -> list[Tensor]:
    total = x if residual is None else x + residual
    rows = _Rows(op, total, eps)
    y = rows.scale(rows.xhat, gamma)
    if beta is not None:
        y = y + rows.parameter(beta)
    return [_laid_out(op, result, x) for result in (y.to(x.dtype), *[total] * op.fused)]


def _backward(
    op: Op, eps: float, dy: Array, x: Array, gamma: Array, dresidual: Array = None
) -> list[Tensor]:
    rows, dy = _Rows(op, x, eps), dy.double()
    dx = rows.rstd * rows.project(rows.scale(dy, gamma))
    if dresidual is not None:
        dx = dx + dresidual
    sums = [rows.total(terms, gamma) for terms in (dy * rows.xhat, *[dy] * op.centred)]
    return [_laid_out(op, dx.to(x.dtype), x), *sums]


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

    def total(self, terms: Tensor, gamma: Tensor | None) -> Tensor:
        """The sum over all rows, in gamma's shape and dtype."""
        total = terms.sum(self.others) if self.others else terms.clone()
        if gamma is None:
            return total.to(self.dtype)
        return total.reshape(gamma.shape).to(gamma.dtype)
