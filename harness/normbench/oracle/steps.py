"""The gate and the modulation: their exact values, their gradients, and what rounding them costs.

An `error` here is the most that an honest kernel is off, if it rounds each step to x's dtype.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from normbench.oracle.expected import Expected
from normbench.oracle.numbers import Number
from normbench.oracle.sums import Column, Rows, holds_infinity, size
from normops.arrays import Array
from normops.operations import Op

LOWEST_COMFORTABLE_GATE = -60.0
"""Below this, silu is so small that its products need an exponent of their own."""
_LOWEST_GATE = {False: -400.0, True: -4000.0}
"""Inside the sigmoid, a lower gate counts as this. The second is for calls with float64."""
_BLOCK = 1 << 14


class Factor:
    """What a step multiplies by."""

    def __init__(self, along: Rows, value: Number, error: Array) -> None:
        self.along, self.value, self.error = along, value, error
        self.size = value.times_roughly(along.one)

    def times(self, gamma: Number, xhat: Number, rms: Number, beta: Number) -> Array:
        """The size of its product with the plain result."""
        return size(gamma * self.value, xhat, rms) + beta.times_roughly(self.value)


class Gate(Factor):
    """silu(gate)."""

    def __init__(self, along: Rows, gate: Array) -> None:
        self.dtype, gate = gate.dtype, gate.astype(np.float64)
        # sigmoid(gate) = up / (up + down), where one of the two is 1 and the other is smaller.
        lowest = _LOWEST_GATE[along.has_float64]
        up = along.exp(np.where(gate == -math.inf, math.nan, gate.clip(lowest, 0)))
        down = along.exp((-gate).clip(-200, 0))
        root = (up + down).inverse_root()
        self._gate, self._sigmoid, self._rest = (
            gate,
            up * root * root,
            down * root * root * along.lift(gate < 200),
        )
        value = along.lift(gate) * self._sigmoid
        # A fast exp is off in proportion to its argument, and a sigmoid underflows early.
        self._relative = 1.5 * along.rounding + 2 * along.precision * np.maximum(-gate, 0)
        self._lost = along.flushed * np.maximum(-gate, 1)
        super().__init__(along, value, self._relative * value.times_roughly(along.one) + self._lost)

    def gradient(
        self,
        rows: slice,
        dsilu: Number,
        left: Number,
        sizes: Any,
        more: Array = 1.0,
        error: Array = 0.0,
    ) -> Expected:
        """dgate. `dsilu` is as large as `more * left * max(sizes)`, and is off by `error`."""
        along, gate = self.along, self.along.lift(self._gate)
        slope = self._sigmoid * (along.one + gate * self._rest)
        terms = self._sigmoid * (along.one + along.lift(np.abs(self._gate)) * self._rest)
        scale, steepest = more * size(left * terms, *sizes), terms.times_roughly(along.one)
        # 1 - sigmoid(gate) cancels, and is then multiplied by the gate.
        cancelled = (
            self._relative * (1 + np.abs(self._gate)) * self._sigmoid.times_roughly(along.one)
        )
        spare = more * size(left, *sizes) * (cancelled + self._lost) + error * steepest
        return along.graded(
            "dgate", rows, dsilu * slope, scale, 0.0, self.dtype, spare + 2 * along.flushed
        )


def factor(op: Op, along: Rows, arrays: Mapping[str, Array], place: tuple[slice, slice]) -> Any:
    """The `Factor` of the plain result, or None."""
    if op.modulated:
        scale = along.lift(arrays["scale"][place])
        error = along.rounding * (1 + scale.times_roughly(along.one))
        return Factor(along, along.one + scale, error)
    return Gate(along, arrays["gate"][place]) if op.gated and not op.gate_first else None


def across_the_row(errors: Array) -> Array:
    """An error in one element also moves the row's means, and so every other element."""
    return errors + np.hypot.reduce(errors, axis=1, keepdims=True) / math.sqrt(errors.shape[1])


class Source:
    """The rows that are normalised: x, or with `gate_first` x * silu(gate)."""

    def __init__(
        self, op: Op, along: Rows, x: Number, arrays: Mapping[str, Array], rows: slice
    ) -> None:
        self._along, self._x, self._rows = along, x, rows
        if op.gate_first:
            self._gate = Gate(along, arrays["gate"][rows])
            x = x * self._gate.value
        self.statistics, self.infinite = along.statistics(x), holds_infinity(x.high)
        if op.gate_first:
            row = self.statistics
            own = self._x.times_roughly(row.rstd) * self._gate.error
            own = own + along.flushed * row.rstd.times_roughly(along.one)
            shared = across_the_row(own) - own
            self.xhat_error = own + shared * size(along.one, x * row.rstd, row.rms)

    def gradients(self, ds: Number, sizes: Any, h: Array) -> tuple[Expected, Expected]:
        """dx and dgate, from the gated rows' gradient, whose scale is (1 + h) * max(sizes)."""
        along, gate, rows = self._along, self._gate, self._rows
        scale = (1 + h) * size(along.one, *sizes)
        error = scale * (along.rounding + 2 * across_the_row(self.xhat_error)) + along.flushed
        spare = error * gate.size + scale * gate.error
        own = (1 + h) * size(gate.value, *sizes)
        dx = along.graded("dx", rows, ds * gate.value, own, 0.0, gate.dtype, spare)
        error = error * self._x.times_roughly(along.one)
        return dx, gate.gradient(rows, ds * self._x, self._x, sizes, 1 + h, error)


def modulation_gradients(along: Rows, operands: Mapping[str, Array]) -> Iterator[Expected]:
    """dscale and dshift: sums over each group of rows that share a row of `scale`."""
    x, scale = operands["x"], operands["scale"]
    groups, width = math.prod(scale.shape[:-1]), x.shape[-1]
    if not x.size:
        for output in ("dscale", "dshift") if scale.size else ():
            yield _in_rows(Column(along, x, scale.size).graded(output, scale.dtype), 0, groups)
        return
    shared = [axis for axis in range(x.ndim - 1) if scale.shape[axis] != x.shape[axis]]
    xs, dys = (
        np.moveaxis(array, shared, range(len(shared))).reshape(-1, groups, width)
        for array in (x, operands["dy"])
    )
    gamma, beta = along.scale(operands.get("gamma")), along.lift(operands.get("beta", 0.0))
    together = max(1, _BLOCK // (len(xs) * width))
    for first in range(0, groups, together):
        count, step = min(together, groups - first), max(1, _BLOCK // width)
        dscale, dshift = Column(along, x, count * width), Column(along, x, count * width)
        for start in range(0, len(xs), step):
            place = slice(start, start + step), slice(first, first + count)
            values, dy = (along.lift(each[place].reshape(-1, width)) for each in (xs, dys))
            row, copies = along.statistics(values), np.ones((len(xs[place]), 1))
            xhat, wide = row.deviation * row.rstd, (len(copies), count * width)
            sizes = (size(dy * gamma, xhat, row.rms) + dy.times_roughly(beta)).reshape(wide)
            dscale.add((dy * (gamma * xhat + beta)).reshape(*wide), sizes, copies)
            dscale.allow(along.flushed * (1 + dy.times_roughly(along.one)).reshape(wide), copies)
            moved = (dy.times_roughly(gamma) * along.mean_error(row, xhat, along.slack)).reshape(
                wide
            )
            dscale.from_mean += moved.sum(0)
            dscale.coarse_from_mean += moved.sum(0)
            dscale.may_be_nan |= bool(holds_infinity(values.high).any())
            dshift.add(dy.reshape(*wide), dy.times_roughly(along.one).reshape(wide), copies)
        for output, column in (("dscale", dscale), ("dshift", dshift)):
            yield _in_rows(column.graded(output, scale.dtype), first, count)


def _in_rows(found: Expected, first: int, count: int) -> Expected:
    """Sums that lay side by side, as rows."""
    arrays: dict[str, Any] = {
        n: a.reshape(count, -1) for n, a in vars(found).items() if isinstance(a, np.ndarray)
    }
    return replace(found, rows=slice(first, first + count), **arrays)
