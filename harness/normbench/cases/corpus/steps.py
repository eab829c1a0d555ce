"""Kinds for a gate, a modulation and a quantized result. Other operations have no such cases."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from normbench.cases.corpus.kinds import VECTOR_WIDTH, Case, CaseMaker, Kinds
from normbench.cases.inputs import Placed
from normops.arrays import dtype_named

KINDS = Kinds()
_WIDTHS = 37, VECTOR_WIDTH, 1100


@KINDS.core
def gates(make: CaseMaker) -> Iterator[Case]:
    """The sigmoid overflows, or is cut off."""
    for width in _WIDTHS if make.op.gated else ():
        x, ordinary = make.normal(1, 6, width), 2 * make.normal(1, 6, width)
        yield make.of("gates from -20 to 20", x, gate=make.rng.uniform(-20, 20, x.shape))
        for size in (100, 1000):
            gate = make.rng.choice([-size, size, 0, 0], x.shape)
            yield make.of(f"gates of {size} and -{size}", x, gate=np.where(gate, gate, ordinary))
        levels = np.array([[0], [1e-3], [-8], [-100], [100], [1]])
        yield make.of("one gate in each row", x, gate=levels * np.ones(x.shape))
        ordinary[0, 2, width // 2] = math.nan
        yield make.of("NaN in one gate", x, gate=ordinary)


@KINDS.in_form(gate_first=True)
def gate_first(make: CaseMaker) -> Iterator[Case]:
    """The gate is applied after the norm, where it was asked for before."""
    yield make.sized("normal values", 2, 9, 300)
    yield from gates(make)


@KINDS.extreme
def extreme_steps(make: CaseMaker) -> Iterator[Case]:
    """A product inside the step leaves the range, though the result does not."""
    shape, top = (1, 4, VECTOR_WIDTH), make.largest
    x, gamma = make.normal(*shape), top / 2 * make.rng.uniform(-1, 1, VECTOR_WIDTH)
    dy = make.normal(*shape) / 1024
    if make.op.gated:
        yield make.of("huge gamma", x, gate=make.rng.uniform(-110, -5, shape), gamma=gamma, dy=dy)
        yield make.of("huge gates", x, gate=top / 64 * make.rng.uniform(-1, 1, shape), dy=dy)
        yield make.of("low gates, no eps", x, 0.0, gate=make.normal(*shape) - 300)
    if make.op.modulated:
        scale = make.normal(1, 1, VECTOR_WIDTH) / 64 - 1
        yield make.of("huge gamma", x, scale=scale, gamma=gamma, dy=dy)
    if make.op.quantized:
        yield make.of("huge gamma", x, gamma=gamma)
        yield make.of("tiny gamma", x, gamma=make.smallest * make.normal(VECTOR_WIDTH))


@KINDS.core
def modulation(make: CaseMaker) -> Iterator[Case]:
    """A row gets the scale and shift of another batch or token, or 1 + scale loses its bits."""
    for width in _WIDTHS if make.op.modulated else ():
        for batch, tokens in [(3, 5), (4, 4), (2, 67)]:
            yield make.sized("a modulation for each batch", batch, tokens, width)
        x, each = make.normal(3, 5, width), (3, 1, width)
        near = make.rng.integers(-4, 5, each) * make.ulp - 1
        yield make.of("scales near -1", x, scale=near, shift=np.zeros(each))
        yield make.of("large scales", x, scale=30 * make.normal(*each))
        parts = {
            n: Placed.of(make.cast(make.normal(*each)), (6 * width, 6 * width, 1))
            for n in ("scale", "shift")
        }
        yield make.of("parts of one projection", x, None, **parts)
        own = {name: make.normal(*x.shape) / 2 for name in ("scale", "shift")}
        yield make.of("a modulation for each token", x, None, **own)


@KINDS.core
def codes(make: CaseMaker) -> Iterator[Case]:
    """Values are truncated or wrap around, or a row gets a wrong scale."""
    if not make.op.quantized:
        return
    for width in _WIDTHS:
        x = make.normal(12, width)
        x[range(4), [0, 1, width // 2, width - 1]] = [40, -40, 25, -90]
        yield make.of("a peak in some rows", x)
        x[1::3] = 0
        yield make.of("rows of zeros", x)
    # xhat is exactly 1 or -1, so gamma holds each code, and a value on each side of each tie.
    every = (
        np.arange(128, dtype=np.uint8).view(dtype_named(make.op.dtype_of("q", ""))).astype(float)
    )
    ladder = every[~np.isnan(every)]
    values = np.concatenate(
        [ladder, *(ladder[:-1] + np.diff(ladder) * share for share in (0.3, 0.7))]
    )
    gamma = np.resize(values, 3 * VECTOR_WIDTH) / 64 - make.op.offset
    signs, scale = make.rng.choice([-1.0, 1.0], (4, len(gamma))), np.full((1, 1, 1), 1 / 64)
    yield make.of("every code", signs, 1e-12, gamma=gamma, scale=scale)
    for factor in (1.5, 4, 1000) if "static" in make.op.form else ():
        x = make.normal(5, VECTOR_WIDTH)
        yield make.of("values that saturate", x, scale=np.full((1, 1, 1), 1 / factor / ladder[-1]))


@KINDS.in_form(to="int8")
def int8_codes(make: CaseMaker) -> Iterator[Case]:
    """As `codes`, in int8."""
    yield from codes(make)


@KINDS.in_form(static=True)
def static_scale(make: CaseMaker) -> Iterator[Case]:
    """As `codes`, with a given scale."""
    yield from codes(make)


@KINDS.in_form(static=True, to="int8")
def static_int8(make: CaseMaker) -> Iterator[Case]:
    """As `codes`, in int8 with a given scale."""
    yield from codes(make)
