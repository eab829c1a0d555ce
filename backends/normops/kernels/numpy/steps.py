"""The gated, modulated and quantized operations, in float64 on blocks of rows.

The formulas here use only what NumPy, torch and CuPy have in common. So a compiled backend gets
its backward from them too, by giving its own kernels as the `Core`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from normops.arrays import Array
from normops.kernels.numpy import rows
from normops.kernels.numpy.scaled import Scaled, fold
from normops.operations import Op
from normops.operations.options import LARGEST_CODES

_BLOCK = 1 << 15
_LOWEST_GATE = {False: -400.0, True: -4000.0}
"""Inside the sigmoid, a lower gate counts as this. The second is for calls with float64."""
_HIGHEST_GATE = 200.0
"""From here on, the sigmoid and the slope of silu are 1."""
_LOWEST_PLAIN_GATE = -150.0
"""Below this, the square of x * silu(gate) may underflow even in float64."""
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10


class Core:
    """The plain norm that the steps surround, on the values of one block."""

    module: Any = np

    def __init__(self, op: Op, eps: float, has_float64: bool, strict: bool) -> None:
        """If `strict`, numbers keep their exponents apart. Only NumPy can do that."""
        self.op, self.eps, self.strict = op, eps, strict
        self.lowest_gate = _LOWEST_GATE[has_float64]

    def wide(self, array: Array) -> Array:
        return array.astype(np.float64, order="C", copy=False)

    def store(self, result: Array, values: Array) -> None:
        """From float64. Narrower types go by way of float32, as in the other backends."""
        result[...] = values.astype(np.float32) if result.itemsize < 4 else values

    def number(self, values: Array) -> Scaled:
        """From float64."""
        return Scaled(*np.frexp(values)) if self.strict else Scaled(values)

    def standardise(self, x: Scaled) -> Scaled:
        """xhat. `input_gradient` is then for this x."""
        own = _as_rows(x.aligned(axis=-1))
        exponent = own.exponent if self.strict else 0
        self._found = rows.standardise(own.value, self.eps, self.op.centred, self.strict, exponent)
        return _shaped_like(x, self._found[0])

    def input_gradient(self, g: Scaled) -> Scaled:
        g = g.aligned(axis=-1)
        return _shaped_like(g, rows.input_gradient(_as_rows(g), *self._found, self.op.centred))


def _as_rows(number: Scaled) -> Scaled:
    parts = number.value, number.exponent
    return Scaled(*(a if a is None else a.reshape(-1, a.shape[-1]) for a in parts))


def _shaped_like(model: Scaled, number: Scaled) -> Scaled:
    parts, leading = (number.value, number.exponent), model.value.shape[:-1]
    return Scaled(*(a if a is None else a.reshape(*leading, -1) for a in parts))


class _Gate:
    """sigmoid(gate) is 1 / (1 + odds), where the odds are exp(-gate)."""

    def __init__(self, core: Core, gate: Array) -> None:
        gate = gate - 0 * gate.clip(max=0)  # silu(-inf) is -inf * 0.
        power, exponent = -gate.clip(core.lowest_gate, _HIGHEST_GATE), None
        if core.strict:  # Odds that would overflow lose powers of two, which the sigmoid keeps.
            steps = np.where(power > 600, np.rint(power / _LN2_HIGH) - 100, 0)
            power, exponent = power - steps * _LN2_HIGH - steps * _LN2_LOW, -steps.astype(np.int32)
        self._gate, self._odds, self._core = gate, core.module.exp(power), core
        self._total = 1 + self._odds
        self._sigmoid = core.number(1 / self._total)
        if core.strict:
            self._sigmoid *= Scaled(1.0, exponent)
        self.silu = core.number(gate) * self._sigmoid

    def slope(self) -> Scaled:
        """The derivative of silu."""
        rest = self._gate.clip(max=_HIGHEST_GATE) * (self._odds / self._total)
        return self._sigmoid * self._core.number(1 + rest)


class _Block:
    """The steps of one block that both directions need."""

    def __init__(self, core: Core, operands: Mapping[str, Array]) -> None:
        op, number = core.op, core.number
        self.given = given = {name: core.wide(array) for name, array in operands.items()}
        self.gamma = number(given["gamma"] + op.offset) if "gamma" in given else None
        self.x = number(given["x"])
        if op.gated:
            self.gate = _Gate(core, given["gate"])
        self.xhat = core.standardise(self.x * self.gate.silu if op.gate_first else self.x)
        self.y = self.weighted(self.xhat)
        """The result of the plain norm."""
        if "beta" in given:
            self.y += number(given["beta"])
        self.factor = None
        """What that is multiplied by."""
        if op.modulated or (op.gated and not op.gate_first):
            self.factor = number(1 + given["scale"]) if op.modulated else self.gate.silu

    def weighted(self, values: Scaled) -> Scaled:
        return values if self.gamma is None else values * self.gamma


def _forward(core: Core, operands: Mapping[str, Array]) -> dict[str, Scaled]:
    block = _Block(core, operands)
    y = block.y if block.factor is None else block.y * block.factor
    if core.op.quantized:
        return _quantize(core, y, block.given.get("scale"))
    return {"y": y + core.number(block.given["shift"]) if core.op.modulated else y}


def _quantize(core: Core, y: Scaled, scale: Array) -> dict[str, Scaled]:
    """Both results are exact in their dtypes."""
    to, plain = core.op.dtype_of("q", ""), y.plus()
    if dynamic := scale is None:
        peak = np.abs(plain).max(-1, keepdims=True)
        scale = (peak / LARGEST_CODES[to]).astype(np.float32).astype(np.float64)
    ratio = plain / (np.where(scale == 0, np.inf, scale) if dynamic else scale)
    if to == "int8":
        q = np.rint(np.nan_to_num(ratio.clip(-128, 127)))
    else:  # NumPy's own conversion would round twice, by way of float32.
        ratio = ratio.clip(-LARGEST_CODES[to], LARGEST_CODES[to])
        step = np.ldexp(1.0, np.frexp(ratio)[1].clip(min=-5) - 4)
        q = np.rint(ratio / step) * step
    return {"q": Scaled(q), "scale": Scaled(scale)}


def _backward(core: Core, operands: Mapping[str, Array]) -> dict[str, Scaled]:
    """Those of the parameters are still to be summed over the rows."""
    op, block = core.op, _Block(core, operands)
    dy = core.number(block.given["dy"])
    upstream = dy if block.factor is None else dy * block.factor
    dx = core.input_gradient(block.weighted(upstream))
    found = {"dx": dx, "dgamma": upstream * block.xhat}
    if op.modulated:
        return found | {"dscale": dy * block.y, "dshift": dy, "dbeta": upstream}
    if op.gate_first:
        return found | {"dx": dx * block.gate.silu, "dgate": dx * block.x * block.gate.slope()}
    return found | {"dgate": dy * block.y * block.gate.slope()}


def _compute(
    core: Core, operands: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    """The results in float64. Those with fewer elements than x are summed to their `shapes`."""
    found = (_forward if core.op.direction == "forward" else _backward)(core, operands)
    return {name: _summed(found[name], shape) for name, shape in shapes.items()}


def _summed(terms: Scaled, shape: tuple[int, ...]) -> Array:
    sizes = terms.value.shape
    padded = (1,) * (len(sizes) - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(sizes) if size != padded[axis])
    if not axes:
        return terms.plus().reshape(shape)
    if terms.exponent is None:
        return terms.value.sum(axes).reshape(shape)
    terms = terms.aligned(axes)
    last = np.moveaxis(terms.value, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return Scaled(fold(last).reshape(shape), terms.exponent.reshape(shape)).plus()


def _blocks(shape: tuple[int, ...], size: int) -> Iterator[tuple[slice, ...]]:
    """Parts of an array, of whole rows and about that many elements."""
    steps = [max(1, size // math.prod(shape[axis + 1 :])) for axis in range(len(shape) - 1)]
    cuts = (
        [slice(i, i + step) for i in range(0, n, step)]
        for n, step in zip(shape, steps, strict=False)
    )
    return itertools.product(*cuts, [slice(None)])


def _part(array: Array, index: tuple[slice, ...]) -> Array:
    """That part of an array which is broadcast to x's shape."""
    cuts = zip(array.shape, index[len(index) - array.ndim :], strict=True)
    return array[tuple(slice(None) if size == 1 else cut for size, cut in cuts)]


def in_blocks(
    core_for: Callable[[Mapping[str, Array]], Core],
    operands: Mapping[str, Array],
    results: Mapping[str, Array],
    size: int,
) -> None:
    """Write the results, `size` elements at a time. `core_for` gives each block's `Core`."""
    shape, totals = tuple(operands["x"].shape), dict[str, Array]()
    for index in _blocks(shape, size):
        given = {name: _part(array, index) for name, array in operands.items()}
        places = {name: _part(array, index) for name, array in results.items()}
        core = core_for(given)
        found = _compute(core, given, {name: place.shape for name, place in places.items()})
        for name, values in found.items():
            if core.op.direction == "forward" or tuple(results[name].shape) == shape:
                core.store(places[name], values)
            else:
                if name not in totals:
                    totals[name] = core.wide(core.module.zeros_like(results[name]))
                _part(totals[name], index)[...] += values
    for name, total in totals.items():
        core.store(results[name], total)


def fill(op: Op, operands: Mapping[str, Array], eps: float, results: Sequence[Array]) -> None:
    given = {name: operands[name] for name in op.inputs if operands.get(name) is not None}
    named = dict(zip(op.outputs, results, strict=True))
    if op.fused:
        given["x"] = np.add(given["x"], given.pop("residual"), out=named.pop("sum"))
    has_float64 = any(array.dtype == np.float64 for array in given.values())

    def core_for(block: Mapping[str, Array]) -> Core:
        low = op.gate_first and (block["gate"] < _LOWEST_PLAIN_GATE).any()
        return Core(op, eps, has_float64, has_float64 or low)

    # A float64 sum over rows needs all its terms, to find their largest exponent.
    whole = has_float64 and op.direction == "backward"
    in_blocks(core_for, given, named, given["x"].size if whole else _BLOCK)
