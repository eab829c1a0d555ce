"""Forward and backward on two-dimensional arrays.

Where an operand is float64 there is no wider type to work in. Those calls are `strict`:
they sum in balanced trees, and keep exponents apart where the range demands it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from normops.arrays import Array
from normops.kernels.numpy.scaled import LOWEST, ColumnSums, Scaled, fold

_BLOCK = 1 << 16
_SERIAL_DOT = 8192  # BLAS splits longer products among threads, which changes their bits.
_ONES = np.ones(_SERIAL_DOT)
_ROOMY = 2.0**400  # Products of two numbers within this factor of 1 are safe.


class Norm(NamedTuple):
    centred: bool
    eps: float
    offset: float


def _scale(gamma: Array, offset: float) -> Array:
    if gamma is None:
        return None
    wide = gamma.astype(np.float64, copy=False)
    return wide + offset if offset else wide


def forward(norm: Norm, x: Array, gamma: Array, beta: Array, y: Array) -> None:
    (centred, eps, offset), strict = norm, _any_float64(x, gamma, beta)
    gamma, beta = (
        _scale(gamma, offset),
        beta if beta is None else beta.astype(np.float64, copy=False),
    )
    cramped = strict and (eps > _ROOMY or (gamma is not None and np.abs(gamma).max() > _ROOMY))
    for rows in _blocks(x):
        block = x[rows].astype(np.float64, order="C")
        variance = _centre(block, centred, strict)
        block *= 1 / np.sqrt(variance + eps)
        if gamma is not None:
            block *= gamma
        if beta is not None:
            block += beta
        if strict and (odd := cramped | ~(abs(np.log2(variance[:, 0])) < np.log2(_ROOMY))).any():
            xhat, _ = standardise(x[rows][odd], eps, centred, strict)
            block[odd] = (xhat if gamma is None else xhat * Scaled.of(gamma, strict)).plus(beta)
        y[rows] = _towards(y, block)


def backward(
    norm: Norm,
    dy: Array,
    x: Array,
    gamma: Array,
    dresidual: Array,
    dx: Array,
    sums: Sequence[Array],
) -> None:
    """Writes `dx`, and dgamma and dbeta to the `sums` there are."""
    (centred, eps, offset), strict, width = norm, _any_float64(x, gamma), x.shape[1]
    weights = None if gamma is None else Scaled.of(_scale(gamma, offset), strict)
    columns = [ColumnSums(width) for _ in sums]
    for rows in _blocks(x):
        xhat, rstd = standardise(x[rows], eps, centred, strict)
        upstream = Scaled.of(dy[rows], strict)
        for column, terms in zip(columns, (upstream * xhat, upstream), strict=False):
            column.add(terms)
        g = upstream if weights is None else upstream * weights
        addend = None if dresidual is None else dresidual[rows]
        dx[rows] = _towards(dx, input_gradient(g, xhat, rstd, centred).plus(addend))
    for result, column in zip(sums, columns, strict=True):
        result[...] = column.total()


def input_gradient(g: Scaled, xhat: Scaled, rstd: Scaled, centred: bool) -> Scaled:
    """dx, from g = dy * gamma."""
    g, plain, strict = g.aligned(axis=1), xhat.plus(), g.exponent is not None
    inner = g.value - plain * _mean_product(g.value, plain, strict)
    if centred:
        inner -= _mean(g.value, strict)
    return Scaled(inner, g.exponent) * rstd


def standardise(
    x: Array, eps: float, centred: bool, strict: bool, exponent: Array = 0
) -> tuple[Scaled, Scaled]:
    """xhat and rstd, over the whole range of x and eps. Strict rows may have an `exponent`."""
    block = x.astype(np.float64, order="C")
    if not strict:
        rstd = 1 / np.sqrt(_centre(block, centred, strict) + eps)
        return Scaled(block * rstd), Scaled(rstd)
    _, unit = np.frexp(np.abs(block).max(axis=1, keepdims=True))
    variance = _centre(np.ldexp(block, -unit, out=block), centred, strict)
    unit = unit + exponent
    # The standard deviation is near 2**spread, or below it by no more than the precision.
    spread = np.maximum(
        np.where(variance == 0, LOWEST, unit), np.frexp(eps)[1] // 2 if eps else LOWEST
    )
    std = np.sqrt(np.ldexp(variance, 2 * (unit - spread)) + np.ldexp(eps, -2 * spread))
    return Scaled(block / std, unit - spread), Scaled(1 / std, -spread)


def _centre(block: Array, centred: bool, strict: bool) -> Array:
    """Subtracts each row's mean in place, and returns the mean square of what is left."""
    if not centred:
        return _mean_product(block, block, strict)
    # A mean that is rounded leaves a remainder. It matters where the spread is small.
    mean = _mean(block, strict=False)
    block -= mean
    if strict:
        block -= _mean(block, strict)
    variance = _mean_product(block, block, strict)
    if (far := (mean * mean > 2.0**44 * variance)[:, 0]).any():
        rest = block[far]
        block[far] = rest = rest - _mean(rest, strict)
        variance[far] = _mean_product(rest, rest, strict)
    return variance


def _mean(block: Array, strict: bool) -> Array:
    width = block.shape[1]
    if strict or width > _SERIAL_DOT:
        return fold(block) / width
    return np.vecdot(block, _ONES[:width])[:, None] / width


def _mean_product(a: Array, b: Array, strict: bool) -> Array:
    if strict or a.shape[1] > _SERIAL_DOT:
        return fold(a * b) / a.shape[1]
    return np.vecdot(a, b)[:, None] / a.shape[1]


def _towards(result: Array, block: Array) -> Array:
    """16 bits are reached by way of float32: faster for bfloat16, and as the other backends do."""
    return block.astype(np.float32) if result.itemsize == 2 else block


def _blocks(x: Array) -> Iterator[slice]:
    step = max(1, _BLOCK // x.shape[1])
    return (slice(start, start + step) for start in range(0, len(x), step))


def _any_float64(*arrays: Array) -> bool:
    return any(array is not None and array.dtype == np.float64 for array in arrays)
