"""A row beyond the compiled kernels' range is right, and only that row is computed again."""

import numpy as np
import pytest

import normops
from normbench.cases.values import companions
from normbench.oracle.grading import judge
from normops.functional import bind
from normops.kernels.numpy import rows
from normops.operations import OPS, unpack

SHAPE, HARD, EPS = (70, 96), 41, 1e-5


@pytest.fixture
def redone(monkeypatch):
    """The shapes of x that reach the NumPy kernels."""
    shapes, backward = [], rows.backward

    def spy(norm, dy, x, *others):
        shapes.append(x.shape)
        return backward(norm, dy, x, *others)

    monkeypatch.setattr(rows, "backward", spy)
    return shapes


def drawn(name):
    op, rng = OPS[name, "backward"], np.random.default_rng(0)
    x = rng.standard_normal(SHAPE, np.float32)
    return op, {"x": x, **companions(op, SHAPE, "float32", rng)}


def run(op, operands, backend="numba"):
    return unpack(bind(normops.registry.get(backend), op, operands, EPS)())


@pytest.mark.parametrize(("operand", "factor"), [("dy", 1e-38), ("x", 1e-42), ("dy", 1e33)])
@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm"])
def test_a_row_at_the_end_of_the_range(redone, name, operand, factor):
    op, operands = drawn(name)
    operands[operand][HARD] *= np.float32(factor)
    assert judge(op, operands, EPS, run(op, operands)).grade == "tight"
    assert redone == [(1, SHAPE[1])]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", ["dy", "x"])
@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm"])
def test_a_row_that_is_not_finite(redone, name, operand, value):
    op, operands = drawn(name)
    clean = run(op, operands)
    operands[operand][HARD, 5] = value
    results = run(op, operands)
    assert redone == [(1, SHAPE[1])]
    assert np.array_equal(np.delete(results[0], HARD, 0), np.delete(clean[0], HARD, 0))
    for got, expected in zip(results, run(op, operands, "numpy"), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
