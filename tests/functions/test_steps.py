"""The gated, modulated and quantized functions, on NumPy arrays."""

import ml_dtypes
import numpy as np
import pytest

import normops
from library_cases import EPS, normal
from normbench.oracle.grading import judge
from normops.operations import find

each_backend = pytest.mark.parametrize("backend", ["numba", "numpy"])
X, GATE, GAMMA = normal((3, 5, 70)), 3 * normal((3, 5, 70), seed=1), normal(70, seed=2)


def rms_norm(x):
    x = x.astype(np.float64)
    return GAMMA * x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


@each_backend
def test_the_gate_is_on_the_side_that_was_asked_for(backend):
    silu = GATE / (1 + np.exp(-GATE.astype(np.float64)))
    for first, expected in [(False, rms_norm(X) * silu), (True, rms_norm(X * silu))]:
        y = normops.gated_rms_norm(X, GATE, GAMMA, EPS, gate_first=first, backend=backend)
        np.testing.assert_allclose(y, expected, rtol=1e-6)


@each_backend
@pytest.mark.parametrize(
    "shapes",
    [[(2, 1, 1, 70)] * 2, [(2, 3, 4, 70), (1, 1, 1, 70)], [(2, 1, 4, 70), (1, 3, 1, 70)]],
    ids=["for each batch", "like x, and one for all", "behind three strides"],
)
def test_a_modulation_is_broadcast(backend, shapes):
    x, (scale, shift) = normal((2, 3, 4, 70)), (normal(s, seed=i + 1) for i, s in enumerate(shapes))
    y = normops.modulated_layer_norm(x, scale, shift, eps=EPS, backend=backend)
    expected = normops.layer_norm(x.astype(np.float64), eps=EPS) * (1.0 + scale) + shift
    np.testing.assert_allclose(y, expected, atol=2e-6)
    operands = {"dy": x[::-1], "x": x, "scale": scale}
    results = normops.modulated_layer_norm_backward(**operands, eps=EPS, backend=backend)
    assert judge(find("modulated_layer_norm", "backward"), operands, EPS, results).grade == "tight"
    summed = tuple(axis for axis in range(3) if scale.shape[axis] == 1)
    np.testing.assert_allclose(results[2], x[::-1].sum(summed, keepdims=True), atol=1e-5)


@each_backend
@pytest.mark.parametrize(("to", "top"), [("float8_e4m3fn", 448), ("int8", 127)])
def test_each_row_gets_its_scale_and_the_nearest_codes(backend, to, top):
    q, scale, total = normops.quantized_rms_norm(
        X, GAMMA, EPS, to=to, residual=GATE, backend=backend
    )
    y = rms_norm(X + GATE)
    assert (q.dtype.name, scale.dtype.name, scale.shape) == (to, "float32", (3, 5, 1))
    assert np.array_equal(total, X + GATE)
    np.testing.assert_allclose(scale, np.abs(y).max(-1, keepdims=True) / top, rtol=1e-6)
    assert np.array_equal(q, (np.rint(y / scale) if to == "int8" else y / scale).astype(q.dtype))


@each_backend
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_ties_go_to_even_and_values_saturate(backend, dtype):
    codes = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(dtype)
    ties = (codes[1:] + codes[:-1]) / 2
    gamma = np.concatenate([ties, -ties, np.array([449, 1e30, -500, 2.5, -127.5, 126.5], dtype)])
    options = {"eps": 0.0, "scale": 1.0, "backend": backend}
    q, scale = normops.quantized_rms_norm(np.ones_like(gamma), gamma, **options)
    assert q.tobytes() == gamma.clip(-448, 448).astype(np.float32).astype(q.dtype).tobytes()
    assert (scale.dtype, float(scale)) == (np.float32, 1.0)
    q, _ = normops.quantized_rms_norm(np.ones_like(gamma), gamma, to="int8", **options)
    assert np.array_equal(q, np.rint(gamma).clip(-128, 127))


@each_backend
@pytest.mark.parametrize("to", ["float8_e4m3fn", "int8"])
def test_zeros_get_a_scale_of_zero_and_nan_one_of_nan(backend, to):
    x = X.copy()
    x[0, 1], x[1, 2, 3] = 0, np.nan
    q, scale = normops.quantized_rms_norm(x, to=to, backend=backend)
    assert (scale[0, 1, 0], q[0, 1].any()) == (0, False)
    assert np.argwhere(np.isnan(scale)).tolist() == [[1, 2, 0]]


@each_backend
@pytest.mark.parametrize("scale", [0.01, np.float64(0.01), [0.01], np.full((3, 5, 1), 0.01)])
def test_a_given_scale_is_returned_in_float32(backend, scale):
    out = np.zeros(X.shape, np.int8)
    q, used = normops.quantized_rms_norm(
        X, GAMMA, EPS, to="int8", scale=scale, out=out, backend=backend
    )
    assert q is out
    assert (used.dtype, used.shape) == (np.float32, np.shape(scale))
    assert np.array_equal(q, np.rint(rms_norm(X) / used).clip(-128, 127))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: normops.gated_rms_norm(X, GATE[0]), ValueError, "gate must have x's shape"),
        (lambda: normops.gated_rms_norm(X, None), TypeError, "gate must be an array"),
        (lambda: normops.gated_rms_norm(X, X, gate_first=1), TypeError, "gate_first must be True"),
        (
            lambda: normops.modulated_layer_norm(X, X[:, 0], X),
            ValueError,
            r"scale must have shape \(3, 1, 70\)",
        ),
        (lambda: normops.modulated_layer_norm(X, X, X[:2]), ValueError, "shift must have shape"),
        (lambda: normops.quantized_rms_norm(X, to="int4"), ValueError, "to must be"),
        (lambda: normops.quantized_rms_norm(X, scale=0.0), ValueError, "scale must be above zero"),
        (
            lambda: normops.quantized_rms_norm(X, scale=GAMMA),
            ValueError,
            "scale must have one value",
        ),
        (
            lambda: normops.quantized_rms_norm(X, out=X.copy()),
            TypeError,
            "out must have the dtype float8",
        ),
        (lambda: find("quantized_rms_norm", "backward"), ValueError, "has no backward"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
