"""Kinds that turn on the values of the operands."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from importlib import resources

import numpy as np

from normbench.cases.corpus.kinds import VECTOR_WIDTH, Case, CaseMaker, Kinds
from normbench.cases.inputs import Placed
from normbench.cases.values import INPUTS, cast
from normops.operations import PARAMETERS

KINDS = Kinds()


@KINDS.core
def examples(make: CaseMaker) -> Iterator[Case]:
    """The formula differs from the documented one."""
    documented = json.loads(resources.files("normbench").joinpath("examples.json").read_bytes())
    exact = (make.op.label, make.op.direction, make.dtype) == ("layer_norm", "forward", "float64")
    for example in documented["examples"]:
        parameters = {name: np.ravel(example[name]) for name in PARAMETERS}
        step = make.step(np.array(example["x"]), documented["eps"], **parameters)
        published = np.array(example["y"]), example["atol"]
        yield make.case(example["name"], step, documented=published if exact else None)


@KINDS.core
def ordinary(make: CaseMaker) -> Iterator[Case]:
    """The formula is wrong, or part of it is computed in too narrow a type."""
    for shape in [(2, 5, 8), (2, 8, 64), (2, 16, 768), (1, 4, 4096)]:
        yield make.sized("normal values", *shape)
    yield make.of("0 to 9", np.arange(10), gamma=np.ones(10), beta=np.zeros(10))
    yield make.of("uniform in [0, 1)", make.rng.random((6, 256)))


@KINDS.core
def offset(make: CaseMaker) -> Iterator[Case]:
    """Cancellation: the variance is computed as E[x^2] - mean^2. Subtract the mean first."""
    for level in (10, 100, -1000, 10_000):
        spread = max(1, 4 * abs(level) * make.ulp)
        for rows, width in [(6, 16), (6, 768), (2, 8192)]:
            yield make.of(f"normal + {level}", spread * make.normal(rows, width) + level)
    if not make.half:  # In 16 bits these are one number.
        yield make.of("40000 to 40003", np.arange(40_000, 40_004))


@KINDS.core
def constant(make: CaseMaker) -> Iterator[Case]:
    """A constant row has no variance: rounding made it negative, or left x - mean nonzero."""
    yield make.of("256 times 1234", np.full(256, 1234))
    yield make.of("zeros", np.zeros((3, 128)))
    levels = np.array([[0.1], [-0.7], [1], [3.3], [-9.9]])
    for width in (3, 100):
        yield make.of("a constant in each row", levels * np.ones(width))
    yield make.of("constants whose sums are exact", np.round(8 * levels) / 8 * np.ones(777))


@KINDS.core
def nearly_constant(make: CaseMaker) -> Iterator[Case]:
    """A variance near or below eps is lost in rounding, or is clamped."""
    for level in (1, -7.3):
        steps = make.rng.integers(-2, 3, (4, 320))
        yield make.of(f"within two steps of {level}", level * (1 + steps * make.ulp))
    yield make.of("one value differs", 2 + np.eye(4, 130, 63) / 16)
    yield make.of("5 + normal / 1000", 5 + make.normal(4, 512) / 1000)


@KINDS.core
def outliers(make: CaseMaker) -> Iterator[Case]:
    """One large value spoils the sums, or a shift taken from the first values is poor."""
    yield make.of("outlier channels", INPUTS["outliers"](make.normal(8, 768)))
    for width in (96, 4096):
        x = make.normal(4, width)
        x[range(4), [0, 1, width // 2, width - 1]] = [10_000, -3000, 8000, 10_000]
        yield make.of("one value near 1e4", x)
    yield make.of("a high first block", make.normal(3, 2048) + 500 * (np.arange(2048) < 32))
    yield make.of("a ramp", np.linspace(-50, 400, 1500))


@KINDS.core
def accumulator(make: CaseMaker) -> Iterator[Case]:
    """Sums or squares are held in too narrow a type: 16 bits, or float32 for float64."""
    yield make.of("64 times 4096", np.full(64, 4096))
    yield make.of("normal * 300", 300 * make.normal(4, 1024))
    yield make.of("normal + 3", make.normal(2, 8192) + 3)
    yield make.of("normal / 1e4", make.normal(4, 256) / 1e4, 1e-12, dy=make.normal(1, 4, 256) / 64)


@KINDS.core
def eps(make: CaseMaker) -> Iterator[Case]:
    """eps is ignored, fixed, added outside the root, or rounded away in 16 bits."""
    yield make.of("1e-3 and -1e-3", [1e-3, -1e-3], 1e-5)
    wide = {"gamma": make.master(64)} if make.backward else {}
    yield make.of("zeros", np.zeros((2, 64)), 1e-12, dy=make.normal(1, 2, 64) / 1024, **wide)
    for value in (1e-8, 1e-6, 1e-3, 0.5, 10.0):
        x, dy = math.sqrt(value) * make.normal(3, 96), make.normal(1, 3, 96) / 8
        yield make.of("a variance near eps", x, value, dy=dy)
    yield make.of("no eps", make.normal(3, 96) / 100, 0.0)


@KINDS.core
def non_finite(make: CaseMaker) -> Iterator[Case]:
    """NaN or infinity is dropped, as fast-math and max() do, or it spreads to other rows."""
    for width in (5, VECTOR_WIDTH, 200):
        for value in (math.nan, math.inf, -math.inf):
            x = make.normal(7, width)
            x[[1, 3, 5], [0, width // 2, width - 1]] = value
            yield make.of(f"{value} in every other row", x)


@KINDS.core
def parameters(make: CaseMaker) -> Iterator[Case]:
    """gamma or beta is ignored, swapped, misindexed, or required where it may be absent."""
    for width in (200, VECTOR_WIDTH):
        x = make.normal(5, width)
        wild = make.normal(width) * 10.0 ** make.rng.integers(-2, 3, width)
        yield make.of("gamma of many sizes", x, gamma=wild, beta=np.zeros(width))
        yield make.of("zeros in gamma", x, gamma=np.arange(width) % 3 - 1)
        yield make.of("no gamma", x, gamma=None)
        if "beta" in make.op.inputs:
            yield make.of("beta of many sizes", x, beta=wild)
            yield make.of("no beta", x, beta=None)
            yield make.of("neither", x, gamma=None, beta=None)


@KINDS.core
def mixed_dtypes(make: CaseMaker) -> Iterator[Case]:
    """gamma and beta are read as if they had x's dtype, or the result takes theirs."""
    for dtype in [make.other_dtype] + ["float16"] * (make.dtype == "float32"):
        for width in (24, VECTOR_WIDTH, 515):
            given = {name: Placed.of(cast(make.normal(width), dtype)) for name in PARAMETERS}
            yield make.of(f"{dtype} gamma and beta", make.normal(5, width), None, **given)
            if make.op.modulated:
                given |= {
                    n: Placed.of(cast(make.normal(2, 1, width), dtype)) for n in ("scale", "shift")
                }
                yield make.of(f"{dtype} parameters", make.normal(2, 5, width), None, **given)


@KINDS.core
def residual(make: CaseMaker) -> Iterator[Case]:
    """The sum is taken in too narrow a type, or dresidual is added too early."""
    for shape in [(1, 4, 200), (1, 4, VECTOR_WIDTH)] if make.op.fused else ():
        if make.backward:
            yield make.of("dy = 0", 3 * make.normal(*shape), dy=np.zeros(shape))
        else:
            operands = make.ordinary(*shape)
            yield make.case("a residual that cancels", make.call(operands, residual=-operands["x"]))
            yield make.case("a sum that rounds", make.call(operands, residual=np.full(shape, 50)))


@KINDS.core
def gradient_sums(make: CaseMaker) -> Iterator[Case]:
    """dgamma or dbeta drops the last block of rows, or is summed in too narrow a type."""
    if make.backward:
        for rows, width in [(33, 40), (257, 40), (1025, 40), (1025, VECTOR_WIDTH)]:
            dy = np.zeros((1, rows, width))
            dy[0, [0, rows // 2, -1]] = 1
            yield make.of("dy = 1 in three rows", make.normal(rows, width), dy=dy)
        if not make.half:
            yield from _long_sums(make)


def _long_sums(make: CaseMaker, master: bool = False) -> Iterator[Case]:
    for name, dy in [
        ("dy = 1", np.ones((1, 1025, VECTOR_WIDTH))),
        ("dy near 1", 1 + make.normal(1, 20_000, 16) / 4),
    ]:
        gamma = {"gamma": make.master(dy.shape[-1])} if master else {}
        yield make.of(name, make.normal(*dy.shape), None, dy=dy, **gamma)


@KINDS.extreme
def narrow_gradients(make: CaseMaker) -> Iterator[Case]:
    """dgamma and dbeta are summed in 16 bits, or rstd is saved in them. Use float32."""
    if make.backward and make.half:
        yield from _long_sums(make)
        yield from _long_sums(make, master=True)
        yield make.of("zeros", np.zeros((2, 64)), 1e-12, dy=make.normal(1, 2, 64) / 1024)


@KINDS.extreme
def large_offset(make: CaseMaker) -> Iterator[Case]:
    """Rounding the mean costs more than the spread of the row."""
    for level in (1e5, 1e6, 1e12, 1e30):
        if level * level < make.largest:
            spread = max(1, 8 * level * make.ulp)
            yield make.of(f"normal + {level:g}", spread * make.normal(4, 768) + level)
    for width in (777, 16_384):
        yield make.of("constant 1234.567", np.full((2, width), 1234.567))
    yield make.of("one step above 1e4", 1e4 * (1 + make.ulp * np.eye(2, 3000, 5)), 1e-12)


@KINDS.extreme
def huge(make: CaseMaker) -> Iterator[Case]:
    """The squares, the sum or a product overflow. Scale the row first."""
    top, root = make.largest, math.sqrt(make.largest)
    yield make.of("a pair", np.array([1, -1]) * min(1e30, top))
    for size in (root, top / 8):
        yield make.of(f"normal * {size:.0e}", size * make.normal(3, 300))
    yield make.of("a huge offset", top / 1000 * (1 + 8 * make.ulp * make.normal(3, 300)))
    yield make.of("the sum overflows", np.full(768, top / 4))
    yield make.of("the largest values", top * make.rng.choice([-1, 1, 1], (3, 70)))
    yield make.of("one huge value", np.where(np.eye(3, 100), top / 2, make.normal(3, 100)))
    yield make.of("huge eps", make.normal(2, 50) * root, min(top, 1e38))
    gamma, dy = top / 4 * make.rng.uniform(-1, 1, 64), make.normal(1, 3, 64) / 64
    yield make.of("huge gamma", make.normal(3, 64), gamma=gamma, dy=dy)
    if not make.backward:
        yield make.of("y overflows", np.eye(2, 64), gamma=np.full(64, top / 2))


@KINDS.extreme
def tiny(make: CaseMaker) -> Iterator[Case]:
    """The squares underflow, or subnormal numbers are flushed to zero."""
    low, root = make.smallest, math.sqrt(make.smallest)
    for size in (root / 1000, 4 * low, low / 16):
        x, dy = size * make.normal(3, 130), root * make.normal(1, 3, 130)
        yield make.of(f"normal * {size:.0e}", x, beta=np.zeros(130))
        yield make.of(f"normal * {size:.0e}, no eps", x, 0.0, dy=dy)
    x = make.normal(3, VECTOR_WIDTH)
    gamma, beta = low / 4 * make.normal(VECTOR_WIDTH), np.zeros(VECTOR_WIDTH)
    yield make.of("subnormal gamma", x, gamma=gamma, beta=beta)
    yield make.of("zeros, tiny eps", np.zeros((2, 40)), 1e-60, dy=np.zeros((1, 2, 40)))
    yield make.of("zeros, no eps", np.zeros((2, 40)), 0.0)
    if make.backward:
        yield make.of("subnormal dy", x, dy=low / 4 * make.normal(1, *x.shape))
