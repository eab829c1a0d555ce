"""`offset`, `axis` and the float32 residual stream, against formulas written out here."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import normops
from library_cases import EPS, PLAIN, call, grade, normal, op_id
from normops.operations import OPS, PARAMETERS, find

OURS = ["numpy", "numba"]


@pytest.fixture(params=[*OURS, "torch"])
def backend(request):
    pytest.importorskip(request.param)
    return request.param


def standardised(x, axis=-1, centred=True):
    wide = x.astype(np.float64)
    wide = wide - centred * wide.mean(axis, keepdims=True)
    return wide / np.sqrt((wide * wide).mean(axis, keepdims=True) + EPS)


def order(array):
    return [axis for axis in np.argsort(array.strides) if array.shape[axis] > 1]


def operands_for(op, shape, dtype):
    width = shape[-1 if op.axis is None else op.axis]
    return {
        name: normal(width if name in PARAMETERS else shape, op.dtype_of(name, dtype), seed)
        for seed, name in enumerate(op.inputs)
    }


def test_the_scale_is_offset_plus_gamma(backend):
    x, gamma = normal((3, 40)), normal(40, seed=1)
    y = normops.rms_norm(x, gamma, EPS, offset=1, backend=backend)
    assert_allclose(y, standardised(x, centred=False) * (1 + gamma), atol=2e-6)


def test_without_gamma_the_scale_is_one(backend):
    x = normal((3, 40))
    y = normops.layer_norm(x, eps=EPS, offset=3.0, backend=backend)
    dx, dgamma, _ = normops.layer_norm_backward(x[::-1], x, eps=EPS, offset=3.0, backend=backend)
    plain = normops.layer_norm_backward(x[::-1], x, eps=EPS, backend="numpy")
    assert_allclose(y, standardised(x), atol=1e-6)
    assert_allclose(dx, plain[0], atol=1e-5)
    assert_allclose(dgamma, plain[1], atol=1e-5)


@pytest.mark.parametrize("backend", OURS)
def test_an_offset_that_float32_cannot_hold_cancels_exactly(backend):
    x, gamma = normal((3, 40)), np.full(40, -0.1, np.float32)
    y = normops.layer_norm(x, gamma, eps=EPS, offset=0.1, backend=backend)
    assert_allclose(y, standardised(x) * (0.1 + gamma.astype(np.float64)), rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1, -2, 3])
def test_any_axis_in_any_memory_order(backend, axis):
    values = normal((2, 19, 3, 7))
    gamma = normal(values.shape[axis], seed=1)
    expected = standardised(values, axis) * gamma.reshape(-1, *[1] * (3 - axis % 4))
    for permutation in itertools.permutations(range(4)):
        x = values.transpose(permutation).copy().transpose(np.argsort(permutation))
        y = normops.layer_norm(x, gamma, eps=EPS, axis=axis, backend=backend)
        assert_allclose(y, expected, atol=2e-4)
        assert order(y) == order(x)


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("op", PLAIN, ids=op_id)
def test_all_options_together_are_tight(backend, op):
    op = op.given(offset=1.0, axis=1, residual="float32")
    operands = operands_for(op, (3, 50, 5, 9), "bfloat16")
    results = call(op, operands, offset=1.0, axis=1, backend=backend)
    assert grade(op, operands, results) == "tight"


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize(
    "view", [lambda a: a[:, ::2], lambda a: a[..., ::-1], lambda a: np.broadcast_to(a[:1], a.shape)]
)
def test_views_of_a_channels_first_array(backend, view):
    x = view(normal((3, 20, 5, 6)))
    y = normops.layer_norm(x, eps=EPS, axis=1, backend=backend)
    assert_allclose(y, standardised(x, 1), atol=1e-6)


@pytest.mark.parametrize("x_order", "CF")
@pytest.mark.parametrize("out_order", "CF")
def test_out_may_have_another_memory_order(backend, x_order, out_order):
    x, out = np.array(normal((3, 20, 6)), order=x_order), np.empty((3, 20, 6), "f4", out_order)
    assert normops.layer_norm(x, eps=EPS, axis=1, out=out, backend=backend) is out
    assert_allclose(out, standardised(x, 1), atol=1e-6)


@pytest.mark.parametrize("shape", [(20,), (20, 1, 1), (1, 20, 1, 1)])
def test_gamma_may_be_lined_up_with_the_axis(shape):
    x, gamma = normal((3, 20, 5, 6)), normal(20).reshape(shape)
    assert_array_equal(
        normops.rms_norm(x, gamma, axis=1), normops.rms_norm(x, gamma.ravel(), axis=1)
    )
    assert normops.rms_norm_backward(x, x, gamma, axis=1)[1].shape == shape


def test_a_rows_bits_do_not_depend_on_its_neighbours_or_the_threads():
    x = normal((6, 96, 700))
    x[:, :, 5::7] += 1000
    whole = normops.layer_norm(x, axis=1)
    assert_array_equal(normops.layer_norm(x[2:3, :, 3:40].copy(), axis=1), whole[2:3, :, 3:40])


def test_an_empty_batch_with_an_axis():
    dx, dgamma, _ = normops.layer_norm_backward(*np.zeros((2, 0, 5, 3)), axis=1)
    assert (dx.shape, dgamma.tolist()) == ((0, 5, 3), [0] * 5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_float32_stream_has_the_bits_of_the_two_steps(backend, dtype):
    x, residual, gamma = normal((9, 130), dtype), normal((9, 130), seed=1), normal(130, dtype, 2)
    y, total = normops.add_rms_norm(x, residual, gamma, EPS, backend=backend)
    assert (y.dtype, total.dtype) == (x.dtype, np.float32)
    assert_array_equal(total, x.astype(np.float32) + residual)
    apart = normops.rms_norm(total, gamma.astype(np.float32), EPS, backend=backend)
    assert_array_equal(y, apart.astype(x.dtype))


@pytest.mark.parametrize("with_dresidual", [False, True])
def test_backward_takes_a_float32_sum_with_a_16_bit_dy(backend, with_dresidual):
    dy, total = normal((9, 130), "bfloat16"), normal((9, 130), seed=1)
    options = {"eps": EPS, "dresidual": total[::-1].copy() if with_dresidual else None}
    found = normops.layer_norm_backward(dy, total, backend=backend, **options)
    expected = normops.layer_norm_backward(dy.astype("f4"), total, backend="numpy", **options)
    for got, wanted in zip(found, expected, strict=True):
        assert got.dtype == np.float32
        assert_allclose(got, wanted, atol=1e-5)


X = normal((2, 3, 4))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": 3}, ValueError, "axis must be between -3 and 2"),
        ({"axis": 1.0}, TypeError, "axis must be an integer"),
        ({"axis": True}, TypeError, "axis must be an integer"),
        ({"axis": 1, "ndims": 2}, ValueError, "ndims must be 1"),
        ({"axis": 1, "gamma": np.ones(4)}, ValueError, r"gamma must have shape \(3,\)"),
        ({"offset": float("nan")}, ValueError, "offset must be finite"),
        ({"offset": "1"}, TypeError, "offset must be a real number"),
        ({"offset": np.ones(4)}, ValueError, "offset must be one finite number"),
    ],
)
def test_a_bad_option_is_named_even_after_a_good_call(options, error, message):
    normops.layer_norm(X, axis=1)
    with pytest.raises(error, match=message):
        normops.layer_norm(X, **options)


@pytest.mark.parametrize(("x", "residual"), [("float32", "float16"), ("float16", "float64")])
def test_no_other_mix_of_x_and_residual_is_taken(x, residual):
    with pytest.raises(TypeError, match="residual must have x's dtype"):
        normops.add_rms_norm(normal(4, x), normal(4, residual))


def test_a_backend_gets_only_the_forms_that_it_lists():
    @normops.backend(op="rms_norm:offset=1")
    def gemma(x, gamma, eps):
        return (standardised(x, centred=False) * (1 + gamma)).astype(x.dtype)

    assert_allclose(normops.rms_norm(X, offset=1, backend=gemma), normops.rms_norm(X), atol=1e-3)
    for options in ({}, {"offset": 2}, {"offset": 1, "axis": 1}):
        with pytest.raises(normops.UnsupportedError, match="takes rms_norm:offset=1, not rms_norm"):
            normops.rms_norm(X, backend=gemma, **options)


def test_a_label_has_one_spelling():
    assert (
        find("add_rms_norm: residual=float32, offset=1.0").label
        == "add_rms_norm:offset=1,residual=float32"
    )
    assert find("layer_norm:offset=0") is OPS["layer_norm", "forward"]


@pytest.mark.parametrize("form", ["residual=float32", "axis=one", "ndims=2", "axis=1,axis=2", "x"])
def test_a_bad_label_is_refused(form):
    with pytest.raises(ValueError, match=f"rms_norm:{form}"):
        find(f"rms_norm:{form}")
