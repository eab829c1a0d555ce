"""The operations in torch's own operators, which every transform and tensor subclass can follow.

They compute in float64, so that the results agree with the kernels' at large offsets too.
"""

from __future__ import annotations

from torch import Tensor

from normops import arguments
from normops.ops import Array, Op, Problem


def run(op: Op, values: tuple[Array, ...], eps: float, ndims: int) -> list[Tensor]:
    """The results of `op` on the four operands of `op.slots`."""
    framework, operands = arguments.accept(op, values)
    arguments.check_shapes(Problem.of(op, framework, operands).layouts, ndims)
    x, b, c, d = map(operands.get, op.slots)
    return (_forward if op.direction == "forward" else _backward)(op, x, b, c, d, eps, ndims)


def _forward(
    op: Op, x: Array, residual: Array, gamma: Array, beta: Array, eps: float, ndims: int
) -> list[Tensor]:
    total = x + residual if op.fused else x
    rows = _Rows(op, total, eps, ndims)
    y = rows.scale(rows.xhat, gamma)
    if beta is not None:
        y = y + rows.parameter(beta)
    return [y.to(x.dtype).contiguous(), *[total.contiguous()] * op.fused]


def _backward(
    op: Op, x: Array, dy: Array, gamma: Array, dresidual: Array, eps: float, ndims: int
) -> list[Tensor]:
    rows, dy = _Rows(op, x, eps, ndims), dy.double()
    dx = rows.rstd * rows.project(rows.scale(dy, gamma))
    if op.fused:
        dx = dx + dresidual
    sums = [rows.total(terms, gamma) for terms in (dy * rows.xhat, *[dy] * op.centred)]
    return [dx.to(x.dtype).contiguous(), *sums]


def double_backward(
    op: Op, operands: tuple[Array, ...], eps: float, ndims: int, incoming: tuple[Array, ...]
) -> tuple[Array, Array, Array, Array]:
    """The gradients of a backward's x, dy, gamma and dresidual, from those of its results."""
    x, dy, gamma = operands
    ddx, ddgamma, *ddbeta = incoming
    rows, dy, u = _Rows(op, x, eps, ndims), dy.double(), ddx.double()
    xhat, rstd, g = rows.xhat, rows.rstd, rows.scale(dy, gamma)
    pu, pg = rows.project(u), rows.project(g)

    through_dx = xhat * rows.mean(u * pg) + pu * rows.mean(g * xhat) + pg * rows.mean(u * xhat)
    of_x = rstd * (rows.project(rows.scale(dy, ddgamma)) - rstd * through_dx)
    of_dy = rows.scale(rstd * pu, gamma) + rows.scale(xhat, ddgamma)
    if op.centred:
        of_dy = of_dy + rows.parameter(ddbeta[0])
    of_gamma = None if gamma is None else rows.total(dy * rstd * pu, gamma)
    return of_x.to(x.dtype), of_dy.to(x.dtype), of_gamma, ddx if op.fused else None


class _Rows:
    """The rows of `x`, standardised: `xhat = (x - mean) * rstd`."""

    def __init__(self, op: Op, x: Tensor, eps: float, ndims: int) -> None:
        self.centred, self.dtype, self.shape = op.centred, x.dtype, x.shape[-ndims:]
        axes = tuple(range(x.ndim))
        self.leading, self.normalised = axes[:-ndims], axes[-ndims:]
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
        return values if gamma is None else values * self.parameter(gamma)

    def total(self, terms: Tensor, gamma: Tensor | None) -> Tensor:
        """The sum over all rows, in gamma's shape and dtype."""
        total = terms.sum(self.leading) if self.leading else terms.clone()
        if gamma is None:
            return total.to(self.dtype)
        return total.reshape(gamma.shape).to(gamma.dtype)
