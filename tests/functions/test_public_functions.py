"""Every kind of input and option, through the public functions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import normops
from library_cases import (
    EPS,
    PLAIN,
    UNQUANTIZED,
    call,
    grade,
    host,
    normal,
    on,
    op_id,
    operands_for,
    run_python,
)
from normops.arrays import DTYPES
from normops.operations import OPS, PARAMETERS

every_op = pytest.mark.parametrize("op", OPS.values(), ids=op_id)
plain_ops = pytest.mark.parametrize("op", PLAIN, ids=op_id)
own_backends = pytest.mark.parametrize("backend", [None, "numpy"])
LAYER_NORM = OPS["layer_norm", "forward"]


@pytest.fixture(params=["numpy", "torch"])
def framework(request):
    pytest.importorskip(request.param)
    return request.param


@every_op
@own_backends
def test_results_are_tight_and_inputs_unchanged(op, backend, framework):
    given = on(framework, operands_for(op))
    for _ in range(3):  # Later calls take a cached plan.
        results = call(op, given, backend=backend)
        assert {type(result) for result in results} == {type(given["x"])}
        assert grade(op, operands_for(op), results) == "tight"
    for name, original in operands_for(op).items():
        assert_array_equal(given[name], original)


@every_op
@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_backend_runs_on_either_kind(op, dtype, framework):
    pytest.importorskip("torch")
    operands = operands_for(op, dtype=dtype)
    results = call(op, on(framework, operands), backend="torch")
    assert [r.dtype.name for r in host(results)] == [op.dtype_of(n, dtype) for n in op.outputs]
    if DTYPES[dtype].itemsize > 2:
        assert grade(op, operands, results) != "wrong"


@pytest.mark.parametrize("dtype", DTYPES)
def test_result_has_the_dtype_of_x(dtype, framework):
    operands = operands_for(LAYER_NORM, dtype=dtype)
    assert grade(LAYER_NORM, operands, call(LAYER_NORM, on(framework, operands))) == "tight"


@every_op
def test_parameters_may_be_absent_or_of_another_dtype(op):
    operands = operands_for(op)
    for name in set(PARAMETERS) & set(operands):
        without = {key: value for key, value in operands.items() if key != name}
        assert grade(op, without, call(op, without)) == "tight"
        mixed = {**operands, name: operands[name].astype(np.float16)}
        assert grade(op, mixed, call(op, mixed)) == "tight"


@pytest.mark.parametrize(
    "convert",
    [list, tuple, np.array, lambda rows: np.array(rows, np.uint8), lambda r: np.array(r, ">f8")],
)
def test_lists_and_integers_give_float64(convert):
    rows = [list(range(40)), list(range(80, 0, -2))]
    y = normops.layer_norm(convert(rows), [2] * 40)
    assert y.dtype == np.float64
    assert_array_equal(y, normops.layer_norm(np.array(rows, float), np.full(40, 2.0)))


def test_tensors_mix_with_lists_arrays_and_subclasses():
    torch = pytest.importorskip("torch")

    class Marked(torch.Tensor):
        pass

    x, gamma = np.arange(80).reshape(2, 40), normal(40, "float64")
    expected, tensor = normops.layer_norm(x, gamma), torch.from_numpy(x)
    for other in (gamma, gamma.tolist(), torch.from_numpy(gamma).as_subclass(Marked)):
        y = normops.layer_norm(tensor, other)
        assert y.dtype == torch.float64
        assert_array_equal(y, expected)
        assert_array_equal(normops.layer_norm(x, other), expected)


def test_default_eps():
    x = np.linspace(-1e-4, 1e-4, 40)
    assert_array_equal(normops.layer_norm(x), normops.layer_norm(x, eps=1e-8))
    assert_array_equal(normops.rms_norm(x), normops.rms_norm(x, eps=np.float64(1e-8)))
    assert not np.allclose(normops.layer_norm(x), normops.layer_norm(x, eps=0))


@every_op
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[0, 0, :40],
        lambda a: a[..., ::2],
        lambda a: a[::-1, 1:, 3:43],
        lambda a: a.transpose(1, 0, 2)[..., :40],
        lambda a: np.asfortranarray(a[..., :40]),
        lambda a: np.broadcast_to(a[0, 0, :40], (2, 1, 3, 40)),
    ],
)
def test_any_rank_and_strides(op, view, framework):
    operands = {
        name: array[::2] if name in PARAMETERS else view(array)
        for name, array in operands_for(op, (2, 3, 80)).items()
    }
    assert grade(op, operands, call(op, on(framework, operands))) == "tight"


@plain_ops
@pytest.mark.parametrize(("ndims", "leading"), [(1, (1, 1)), (2, ()), (2, (1,)), (3, ())])
def test_several_axes_and_leading_ones(op, ndims, leading, framework):
    operands = operands_for(op, (2, 3, 40), ndims=ndims)
    width = operands["gamma"].size
    flat = {n: a.reshape(width if n in PARAMETERS else (-1, width)) for n, a in operands.items()}
    for name in set(PARAMETERS) & set(operands):
        operands[name] = operands[name].reshape(*leading, *operands[name].shape)
    results = host(call(op, on(framework, operands), ndims=ndims))
    for name, result, expected in zip(op.outputs, results, call(op, flat), strict=True):
        assert result.shape == operands["gamma" if name in ("dgamma", "dbeta") else "x"].shape
        assert_array_equal(result.ravel(), expected.ravel())


@plain_ops
@pytest.mark.parametrize("backend", [None, "numpy", "torch"])
@pytest.mark.parametrize("ndims", [1, 2])
@pytest.mark.parametrize("step", [1, 2])
def test_out_takes_the_first_result(op, backend, ndims, step, framework):
    pytest.importorskip(backend or "numba")
    given = on(framework, operands_for(op, ndims=ndims))
    expected = call(op, given, ndims=ndims, backend=backend)
    for _ in range(2):
        buffer = np.full((2, 3, 40 * step), np.nan, np.float32)
        out = on(framework, {"out": buffer[..., ::step]})["out"]
        results = call(op, given, ndims=ndims, backend=backend, out=out)
        assert results[0] is out
        assert np.isnan(buffer).sum() == buffer.size - buffer.size // step
        for result, wanted in zip(results, expected, strict=True):
            assert_array_equal(result, wanted)


def test_out_may_lie_between_the_rows_of_x(framework):
    buffer = normal((3, 80))
    expected = normops.layer_norm(buffer[:, :40])
    normops.layer_norm(**on(framework, {"x": buffer[:, :40], "out": buffer[:, 40:]}))
    assert_array_equal(buffer[:, 40:], expected)


@pytest.mark.parametrize("op", UNQUANTIZED, ids=op_id)
@pytest.mark.parametrize("shape", [(0, 40), (3, 0, 40), (3, 0)])
def test_empty_input(op, shape, framework):
    results = host(call(op, on(framework, operands_for(op, shape))))
    for name, result in zip(op.outputs, results, strict=True):
        expected = np.zeros(shape[-1:] if name in ("dgamma", "dbeta") else shape, np.float32)
        assert_array_equal(result, expected, strict=True)


@own_backends
def test_fused_forms_have_the_bits_of_two_steps(backend):
    x, residual = normal((5, 40), "bfloat16"), normal((5, 40), "bfloat16", 1)
    for fused, plain in [
        (normops.add_layer_norm, normops.layer_norm),
        (normops.add_rms_norm, normops.rms_norm),
    ]:
        y, total = fused(x, residual, eps=EPS, backend=backend)
        assert total.tobytes() == (x + residual).tobytes()
        assert y.tobytes() == plain(x + residual, eps=EPS, backend=backend).tobytes()


def test_numpy_users_import_no_other_framework():
    code = """
        import sys, numpy, normops
        normops.layer_norm(numpy.ones((2, 40), "float32"))
        print(sorted({"torch", "cupy", "jax", "normbench"} & set(sys.modules)))
    """
    assert run_python(code) == "[]"
