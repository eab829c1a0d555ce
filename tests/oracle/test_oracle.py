"""The oracle against arithmetic that is exact for the purpose."""

import itertools
import json
from importlib import resources

import mpmath
import numpy as np
import pytest

from normbench.cases.values import cast
from normbench.oracle.formulas import expect
from normops.operations import OPS
from planted import ALL

_OPS = dict.fromkeys(
    op.given(gate_first=first) for op in OPS.values() if not op.quantized for first in (False, True)
)
FORWARD, BACKWARD = ([op for op in _OPS if op.direction == d] for d in ("forward", "backward"))
ROWS, WIDTH = 2, 5
exactly = np.vectorize(lambda value: mpmath.mpf(float(value)), otypes=[object])


@pytest.fixture(autouse=True)
def enough_bits():
    with mpmath.workprec(6000), np.errstate(all="ignore"):  # float64 spans 2,098 bits.
        yield


def operands_of(op, dtype, level=0, spread=1, **sizes):
    rng = np.random.default_rng(0)
    found = {}
    for name in op.inputs:
        values = rng.standard_normal(WIDTH if name in ("gamma", "beta") else (ROWS, WIDTH))
        values = level + spread * values if name in ("x", "residual") else values
        found[name] = cast(values * sizes.get(name, 1), dtype)
    return found


def formula(x, gamma, beta, eps, centred):
    deviation = x - x.sum(1, keepdims=True) / x.shape[1] if centred else x
    variance = (deviation * deviation).sum(1) / x.shape[1]
    std = np.array([[mpmath.sqrt(v + eps)] for v in variance])
    return gamma * deviation / std + beta


def with_steps(op, x, gamma, beta, eps, gate=None, scale=0, shift=0):
    silu = 1 if gate is None else gate / (1 + np.vectorize(mpmath.exp)(-gate))
    if op.gate_first:
        return formula(x * silu, gamma, beta, eps, op.centred)
    return formula(x, gamma, beta, eps, op.centred) * silu * (1 + scale) + shift


def assert_close(expected, truth):
    """Within 1/1000 of a unit; a float64 near underflow has no room for a remainder."""
    value = exactly(expected.value)
    value = value if expected.remainder is None else value + exactly(expected.remainder)
    assert np.isfinite(expected.unit).all()
    assert (abs(value - truth) <= exactly(expected.unit) / 1000 + 2.0**-1074).all()


RANGES = [
    *((dtype, 1e-5, {}) for dtype in ALL),
    ("float16", 1e-12, {"level": 1000}),
    ("bfloat16", 1e-5, {"spread": 1e37}),
    ("float32", 1e-12, {"level": 1e6}),
    ("float32", 0.0, {"spread": 1e-42, "dy": 1e-20}),
    ("float64", 1e-5, {"level": 1e15}),
    ("float64", 0.0, {}),
    ("float32", 0.0, {"gate": 100}),
    ("float64", 1e-5, {"gate": 300, "gamma": 1e100}),
    ("float64", 1e-5, {"spread": 1e307}),
    ("float64", 1e-5, {"level": 4e307, "spread": 1e293, "dy": 1e300}),
    ("float64", 0.0, {"spread": 1e-320, "dy": 1e-300}),
    ("float64", 1e-300, {"spread": 1e-150, "gamma": 1e-300, "beta": 0}),
    ("float64", 1e300, {"spread": 1e-10, "gamma": 1e300}),
]
each_range = pytest.mark.parametrize(("dtype", "eps", "sizes"), RANGES, ids=str)


@each_range
def test_forward_matches_the_formula(dtype, eps, sizes):
    for op in FORWARD:
        operands = operands_of(op, dtype, **sizes)
        found = {expected.output: expected for expected in expect(op, operands, eps)}
        x = operands["x"] + operands["residual"] if op.fused else operands["x"]
        gamma, beta = exactly(operands["gamma"]), exactly(operands.get("beta", 0))
        steps = {n: exactly(operands[n]) for n in ("gate", "scale", "shift") if n in operands}
        assert_close(found["y"], with_steps(op, exactly(x), gamma, beta, eps, **steps))
        assert not op.fused or np.array_equal(found["sum"].value, x.astype(np.float64))


def central_differences(loss, point):
    step, slopes = mpmath.ldexp(1, -1500), np.empty(point.shape, object)
    for index in np.ndindex(point.shape):
        above, below = point.copy(), point.copy()
        above[index] += step
        below[index] -= step
        slopes[index] = (loss(above) - loss(below)) / (2 * step)
    return slopes


def slopes(op, operands, eps):
    """The gradients of sum(dy * y) + sum(dresidual * x)."""
    given = {name: exactly(values) for name, values in operands.items()}
    point = {"x": given["x"], "gamma": given["gamma"], "beta": exactly(np.zeros(WIDTH))}
    point |= {name: given[name] for name in ("beta", "gate", "scale") if name in given}
    point |= {"shift": given["scale"]} if op.modulated else {}

    def loss(x, **others):
        y = with_steps(op, x, eps=eps, **others)
        return (given["dy"] * y + given.get("dresidual", 0) * x).sum()

    return {
        f"d{name}": central_differences(lambda v, name=name: loss(**point | {name: v}), at)
        for name, at in point.items()
    }


@pytest.mark.slow
@each_range
def test_gradients_match_finite_differences(dtype, eps, sizes):
    for op in BACKWARD:
        operands = operands_of(op, dtype, **sizes)
        truth, found = slopes(op, operands, eps), list(expect(op, operands, eps))
        assert sorted(expected.output for expected in found) == sorted(op.outputs)
        for expected in found:
            assert_close(expected, truth[expected.output])


def test_sums_over_several_blocks_of_rows_are_exact():
    op, rng = OPS["layer_norm", "backward"], np.random.default_rng(0)
    dy = rng.standard_normal((9001, 2)) * 10.0 ** rng.integers(-8, 8, (9001, 1))
    x = np.tile([1.0, -1.0], (9001, 1))
    *blocks, dgamma, dbeta = expect(op, {"x": x, "dy": dy}, 0.0)
    assert [len(block.value) for block in blocks] == [8192, 809]
    assert_close(dbeta, exactly(dy).sum(0))
    assert_close(dgamma, exactly(dy * x).sum(0))


DOCUMENTED = json.loads(resources.files("normbench").joinpath("examples.json").read_bytes())


@pytest.mark.parametrize("example", DOCUMENTED["examples"], ids=lambda example: example["name"])
def test_the_documented_examples_need_their_eps(example):
    operands = {name: np.array(example[name]) for name in ("x", "gamma", "beta")}

    def gap(eps):
        (expected,) = expect(FORWARD[0], operands, eps)
        return np.abs(expected.value.ravel() - np.ravel(example["y"])).max()

    assert gap(DOCUMENTED["eps"]) <= example["atol"]
    assert gap(1e-5) > 1e-8


@pytest.mark.parametrize(("dtype", "odd"), list(itertools.product(ALL[:2], [np.nan, np.inf])))
def test_a_value_that_is_not_finite_stays_in_its_row(dtype, odd):
    x = cast([[1, odd, 3], [1, 1, 1]], dtype)
    (layer,), (rms,) = (expect(op, {"x": x}, 3.0) for op in FORWARD[:2])
    np.testing.assert_array_equal(layer.value, [[np.nan] * 3, [0] * 3])
    others = 0 if odd == np.inf else np.nan
    np.testing.assert_allclose(rms.value, [[others, np.nan, others], [0.5] * 3], 1e-15)
