"""The Numba kernels are tight on the whole corpus, and on whatever Hypothesis finds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import normops
from check_support import each_dtype
from normbench.cases.values import cast, companions
from normbench.oracle.grading import judge
from normbench.testing import assert_correct
from normops.arrays import DTYPES
from normops.functional import bind
from normops.operations import DIRECTIONS, OPS, unpack

pytestmark = pytest.mark.parametrize("direction", DIRECTIONS)


@each_dtype(slow=["float16"])
def test_the_corpus(direction, dtype):
    checks = assert_correct("numba", ops=normops.Backend.ops, directions=direction, dtypes=dtype)
    assert {finding.grade for finding in checks.findings} == {"tight"}


@each_dtype(slow=["float64", "float32", "float16"])
def test_the_corpus_in_each_form(direction, dtype):
    ops = ["layer_norm:axis=1", "add_rms_norm:axis=1,offset=1", "rms_norm:offset=1"]
    ops += ["add_layer_norm:residual=float32"] * dtype.endswith("16")
    checks = assert_correct("numba", ops=ops, directions=direction, dtypes=dtype)
    assert {finding.grade for finding in checks.findings} == {"tight"}


@st.composite
def rows(draw, dtype):
    """Arbitrary finite bit patterns, or noise of any size around any level."""
    shape = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 8, 17, 33, 64, 100, 700]))
    bits = hnp.arrays(f"u{DTYPES[dtype].itemsize}", shape).map(lambda a: a.view(DTYPES[dtype]))
    x = draw(bits)
    with np.errstate(all="ignore"):
        if draw(st.booleans()):
            noise = np.random.default_rng(draw(st.integers(0, 999))).standard_normal(shape)
            level = x[:, :1].astype(np.float64)
            x = cast(level * (1 + noise * 2.0 ** draw(st.integers(-55, 8))), dtype)
        return np.where(np.isfinite(x), x, np.ones_like(x))


@each_dtype(slow=["float16"])
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_finite_input(direction, dtype, data):
    op = data.draw(st.sampled_from([op for op in OPS.values() if op.direction == direction]))
    # Without eps the scale of dx can overflow, and with it the error that `tight` allows.
    least = 0.0 if direction == "forward" else 1e-60
    x, eps = data.draw(rows(dtype)), data.draw(st.sampled_from([least, 1e-12, 1e-5, 1.0]))
    operands = {"x": x, **companions(op, x.shape, dtype, np.random.default_rng(0))}
    for name in ("numba", "numpy"):
        results = unpack(bind(normops.registry.get(name), op, operands, eps)())
        verdict = judge(op, operands, eps, results)
        assert verdict.grade == "tight", (name, verdict)
    if op.has_step:
        return
    across, operands = op.given(axis=0), {name: a.T.copy() for name, a in operands.items()}
    results = unpack(bind(normops.registry.get("numba"), across, operands, eps)())
    assert judge(across, operands, eps, results).grade == "tight"
