"""The right answers and their error scales, a block of rows at a time.

It shares no code with any backend. docs/accuracy.md derives the bounds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from normbench.cases.inputs import signs_of_copies
from normbench.oracle import codes, steps
from normbench.oracle.expected import Expected
from normbench.oracle.numbers import Number, Plain, Ranged, system_for
from normbench.oracle.sums import Column, Rows, holds_infinity, size
from normops.arrays import Array
from normops.operations import Op, Shape

_BLOCK = 1 << 14


def as_rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def expect(
    op: Op, operands: Mapping[str, Array], eps: float, round_sum: bool = True, repeats: int = 1
) -> Iterator[Expected]:
    """Every element of every result, for operands whose rows are along the last axis.

    The caller silences floating-point warnings.
    `round_sum` is whether a fused operation rounds x + residual before it normalises it.
    `repeats` is how often the middle entry of the first axis counts in dgamma and dbeta.
    """
    shape, given = operands["x"].shape, {n: a for n, a in operands.items() if a is not None}
    arrays = {name: _for_each_row(op, name, a, shape) for name, a in given.items()}
    count, width = arrays["x"].shape
    step = max(1, _BLOCK // max(1, width))
    blocks = [slice(start, start + step) for start in range(0, count if width else 0, step)]
    system: Number = Plain
    if any(array.dtype == np.float64 for array in arrays.values()):
        parts = (a[rows].astype(np.float64) for a in arrays.values() for rows in blocks)
        system = system_for(itertools.chain([np.float64(op.offset)], parts), eps)
    if op.gated and (arrays["gate"] < steps.LOWEST_COMFORTABLE_GATE).any():
        system = Ranged
    along = Rows(system, op, arrays, eps)
    if op.direction == "forward":
        return _forward(op, arrays, blocks, along, round_sum)
    found = _backward(op, arrays, blocks, along, _weights(shape, repeats))
    return itertools.chain(found, steps.modulation_gradients(along, given) if op.modulated else ())


def _for_each_row(op: Op, name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """An operand as rows. One that is broadcast over the rows of x is repeated for each."""
    if name in op.inputs and op.operand(name).shape in (Shape.PER_BATCH, Shape.PER_ROW):
        array = np.broadcast_to(array, (*shape[:-1], *(array.shape[-1:] or (1,))))
    return as_rows(array)


def _weights(shape: tuple[int, ...], repeats: int) -> Array:
    """For each row: the sum of its copies' signs, and their number."""
    weights = np.ones((2, *shape[:-1]))
    if repeats > 1:
        weights[0, shape[0] // 2], weights[1, shape[0] // 2] = (
            signs_of_copies(repeats).sum(),
            repeats,
        )
    return weights.reshape(2, math.prod(shape[:-1]), 1)


def _forward(
    op: Op, arrays: Mapping[str, Array], blocks: list[slice], along: Rows, round_sum: bool
) -> Iterator[Expected]:
    for rows in blocks:
        x = along.lift(arrays["x"][rows])
        if op.fused:
            residual = arrays["residual"][rows]
            total = rounded_sum(arrays["x"][rows], residual).astype(np.float64)
            zero = np.zeros(total.shape)
            yield Expected("sum", rows, total, None, zero, zero, zero, zero, zero)
            x = along.lift(total) if round_sum else x + along.lift(residual)
        strips = _result(op, arrays, rows, along, x)
        if op.quantized:
            yield from codes.expected(op, list(strips), arrays.get("scale"))
        else:
            yield from strips


def _result(
    op: Op, arrays: Mapping[str, Array], rows: slice, along: Rows, x: Number
) -> Iterator[Expected]:
    """y for some rows, a strip at a time."""
    dtype, width = arrays["x"].dtype, arrays["x"].shape[1]
    gammas, betas = arrays.get("gamma"), np.broadcast_to(arrays.get("beta", 0.0), (1, width))
    source = steps.Source(op, along, x, arrays, rows)
    row, infinite = source.statistics, source.infinite
    for start in range(0, width, _BLOCK):
        strip = slice(None), slice(start, start + _BLOCK)
        xhat = row.deviation[strip] * row.rstd
        gamma = along.scale(None if gammas is None else gammas[strip])
        beta, weight = along.lift(betas[strip]), gamma.times_roughly(along.one)
        y, scale = gamma * xhat + beta, size(gamma, xhat, row.rms) + beta.times_roughly(along.one)
        from_mean = weight * along.mean_error(row, xhat, along.slack)
        spare = weight * source.xhat_error[strip] if op.gate_first else 0.0
        if factor := steps.factor(op, along, arrays, (rows, strip[1])):
            # The plain result is a number of the accumulator's type, with that type's range.
            plain = factor.times(gamma, xhat, row.rms, beta)
            y, spare = y * factor.value, factor.error * scale + along.flushed * (1 + factor.size)
            scale, from_mean = (
                np.fmax(plain, along.least_normal * factor.size),
                from_mean * factor.size,
            )
        if op.modulated:
            shift = along.lift(arrays["shift"][rows, strip[1]])
            y, scale = y + shift, scale + shift.times_roughly(along.one)
        found = along.graded("y", rows, y, scale, from_mean, dtype, spare)
        yield replace(found, may_be_nan=infinite, first_column=start)


def rounded_sum(x: Array, residual: Array) -> Array:
    """x + residual in the residual's dtype. Rounding to float64 first does no harm."""
    return (x.astype(np.float64) + residual.astype(np.float64)).astype(residual.dtype)


def _backward(
    op: Op, arrays: Mapping[str, Array], blocks: list[slice], along: Rows, weights: Array
) -> Iterator[Expected]:
    x, gamma = arrays["x"], along.scale(arrays.get("gamma"))
    dgamma, dbeta = Column(along, x, x.shape[1]), Column(along, x, x.shape[1])
    for rows in blocks:
        source = steps.Source(op, along, along.lift(x[rows]), arrays, rows)
        row, infinite, incoming = source.statistics, source.infinite, along.lift(arrays["dy"][rows])
        factor = steps.factor(op, along, arrays, (rows, slice(None)))
        dy = incoming * factor.value if factor else incoming
        xhat, from_means = row.deviation * row.rstd, [0.0, 0.0]
        if x.shape[1] > 1:  # The mean of one value is exact.
            from_means = [
                along.mean_error(row, xhat, along.slack + saved) for saved in (0, along.saving)
            ]
        g = dy * gamma
        inner = g - xhat * along.mean(g * xhat)
        dx = (inner - along.mean(g) if op.centred else inner) * row.rstd
        h, g_rms = size(along.one, xhat, row.rms), along.root(along.mean(g * g))
        scale, spare = size(row.rstd, g, g_rms) * (1 + h), 0.0
        net, copies = weights[:, rows]
        may_be_nan = infinite | holds_infinity(dy.high)
        if factor:
            dy_error = factor.error * incoming.times_roughly(along.one) + along.flushed
            spare = (1 + h) * steps.across_the_row(gamma.times_roughly(row.rstd) * dy_error)
            dgamma.allow(dy_error * h, copies)
            dbeta.allow(dy_error, copies)
        if op.gated:
            if op.gate_first:
                dgamma.allow(dy.times_roughly(along.one) * source.xhat_error, copies)
                found_dx, dgate = source.gradients(dx, (g * row.rstd, g_rms * row.rstd), h)
                yield replace(found_dx, may_be_nan=may_be_nan)
            else:
                weighted = incoming * gamma
                dgate = factor.gradient(rows, weighted * xhat, weighted, (xhat, row.rms))
            yield replace(dgate, may_be_nan=may_be_nan)
        from_mean, coarse_from_mean = (
            np.where(d == 0, 0, scale * np.minimum(d, 0.25)) for d in from_means
        )
        if "dresidual" in arrays:
            dresidual = along.lift(arrays["dresidual"][rows])
            dx, scale = dx + dresidual, scale + dresidual.times_roughly(along.one)
        if not op.gate_first:
            found = along.graded("dx", rows, dx, scale, from_mean, x.dtype, spare)
            coarse = np.fmax(found.stable, found.stable + (coarse_from_mean - from_mean))
            yield replace(found, coarse=coarse, may_be_nan=may_be_nan)
        dy_size = dy.times_roughly(along.one)
        summed = dy * along.lift(net) if (copies > 1).any() else dy
        dgamma.add(summed * xhat, size(dy, xhat, row.rms), copies)
        dgamma.from_mean += (copies * dy_size * from_means[0]).sum(0)
        dgamma.coarse_from_mean += (copies * dy_size * from_means[1]).sum(0)
        dgamma.may_be_nan |= bool(infinite.any())  # A row of NaN in xhat reaches every column.
        dbeta.add(summed, dy_size, copies)
    for output, column in (("dgamma", dgamma), ("dbeta", dbeta)):
        if output in op.outputs:
            yield column.graded(output, arrays.get(output[1:], arrays.get("gamma", x)).dtype)
