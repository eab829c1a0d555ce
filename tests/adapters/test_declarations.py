"""Conventions and limits: a kernel that declares one passes, and one that does not is told to."""

import re

import numpy as np
import pytest

import normops
from check_support import examine, failures
from normbench.cases import corpus
from normbench.testing import assert_correct

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def plain(x, gamma, beta, eps, centred=True):
    deviation = x.astype("f8") - centred * x.astype("f8").mean(-1, keepdims=True)
    variance = (deviation * deviation).mean(-1, keepdims=True)
    return (deviation / np.sqrt(variance + eps) * gamma + beta).astype(x.dtype)


def gemma(x, gamma, beta, eps):
    return plain(x, 1 + gamma.astype("f4"), beta, eps)


def no_bias(x, gamma, beta, eps):
    return plain(x, gamma, 0, eps)


def fixed_eps(x, gamma, beta, eps):
    return plain(x, gamma, beta, 1e-6)


def in_place(x, residual, gamma, eps):
    residual += x
    x[...] = plain(residual, gamma, 0, eps, centred=False)
    return x, residual


def wide_stream(x, residual, gamma, eps):
    total = x.astype("f4") + residual
    return plain(total, gamma, 0, eps, centred=False).astype(x.dtype), total


def whole_vectors(x, gamma, beta, eps):
    y, whole = np.zeros_like(x), x.shape[-1] // 16 * 16
    y[..., :whole] = plain(x, gamma, beta, eps)[..., :whole]
    return y


def one_grid(x, gamma, beta, eps):
    y = plain(x, gamma, beta, eps).reshape(-1, x.shape[-1])
    y[256:] = 0
    return y.reshape(x.shape)


def saving(x, gamma, beta, eps):
    return plain(x, gamma, beta, eps), x.mean(-1), x.std(-1)


FUSED = {"op": "add_rms_norm"}
CONVENTIONS = [
    (gemma, {}, "offset=1.0"),
    (no_bias, {}, "bias=False"),
    (fixed_eps, {}, "eps=1e-06"),
    (in_place, FUSED, 'overwrites=("x", "residual")'),
    (wide_stream, FUSED | {"dtypes": "float16"}, 'residual="float32"'),
    (whole_vectors, {}, "width_multiple=16"),
    (one_grid, {}, "max_rows=256"),
    (saving, {}, "saves=True"),
]


@pytest.mark.parametrize(("kernel", "usual", "keyword"), CONVENTIONS)
def test_the_keyword_in_the_message_makes_it_pass(kernel, usual, keyword):
    usual = {"dtypes": "float32"} | usual
    with pytest.raises(AssertionError, match=re.escape(f"declare `{keyword}`")):
        assert_correct(normops.backend(**usual)(kernel), kinds=["ordinary", "eps", "row-counts"])
    declared = normops.backend(**usual, **eval(f"dict({keyword})"))(kernel)
    findings = assert_correct(declared, kinds="core").findings
    assert [f.kind for f in findings if not f.cases] == []


def test_a_fault_gets_no_keyword():
    with pytest.raises(AssertionError) as caught:
        assert_correct(lambda x, g, b, eps: plain(x, b, g, eps), dtypes="float32", kinds="ordinary")
    assert "declare" not in str(caught.value)


def test_fitted_cases_still_find_faults():
    def one_pass(x, gamma, beta):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean**2 + 1e-6) * gamma + beta

    def eps_outside(x, gamma, beta):
        return (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-12) * gamma + beta

    limits = {"width_multiple": 48, "max_rows": 3, "mixed": False}
    for kernel, eps, kind in [(one_pass, 1e-6, "offset"), (eps_outside, 1e-12, "eps")]:
        assert failures(examine(normops.backend(eps=eps, **limits)(kernel), [kind], ["float32"]))


def test_no_call_leaves_the_limits():
    calls = []

    @normops.backend(eps=1e-3, width_multiple=48, max_rows=5, max_width=1000, dtypes="float32")
    def kernel(x, gamma, beta, eps):
        calls.append((x.size // x.shape[-1] <= 5, x.shape[-1] in range(48, 1000, 48), eps))
        return plain(x, gamma, beta, eps)

    findings = examine(kernel, list(corpus.select(())), ["float32"], properties=True).findings
    assert set(calls) == {(True, True, 1e-3)}
    assert {f.kind for f in findings if not f.cases} == {"wide", "very-wide"}


def test_in_place_allows_only_the_named_operands_and_not_their_neighbours():
    def overrun(x, gamma, beta, eps):
        y = plain(x, gamma, beta, eps)
        np.lib.stride_tricks.as_strided(x, (x.size + 1,), (x.itemsize,))[-1] = 0
        return y

    only_x = normops.backend(op="add_rms_norm", overwrites="x")(in_place)
    for kernel, victim in [(only_x, "residual"), (normops.backend(overwrites="x")(overrun), "x's")]:
        (found,) = failures(examine(kernel, ["inputs-intact"], ["float32"]))
        assert f"wrote to the memory of {victim}" in found


def test_the_library_never_lets_a_kernel_change_its_arguments():
    x, residual = np.random.default_rng(0).standard_normal((2, 3, 8))
    kernel = normops.backend(op="add_rms_norm", overwrites=("x", "residual"))(in_place)
    before = x.copy(), residual.copy()
    got = normops.add_rms_norm(x, residual, backend=kernel)
    np.testing.assert_array_equal((x, residual), before)
    np.testing.assert_allclose(got, normops.add_rms_norm(x, residual, backend="numpy"))


def test_the_library_refuses_a_call_outside_the_declaration():
    x, kernel = np.eye(2, 16), normops.backend(bias=False, eps=1e-6)(no_bias)
    expected = normops.layer_norm(x, eps=1e-6, backend="numpy")
    np.testing.assert_allclose(normops.layer_norm(x, eps=1e-6, backend=kernel), expected)
    with pytest.raises(normops.UnsupportedError, match="fixed at 1e-06"):
        normops.layer_norm(x, backend=kernel)
    with pytest.raises(normops.UnsupportedError, match="bias=False"):
        normops.layer_norm(x, x[0], x[0], 1e-6, backend=kernel)


def test_a_backward_gets_what_the_forward_saved():
    @normops.backend(op="add_rms_norm", saves=True, overwrites=("x", "residual"), dtypes="float64")
    def kernel(x, residual, gamma, eps):
        y, total = in_place(x, residual, gamma, eps)
        return y, total, ((total * total).mean(-1, keepdims=True) + eps) ** -0.5

    @kernel.backward
    def kernel(dy, x, gamma, dresidual, eps, rstd):
        xhat, g = x * rstd, dy * gamma
        dx = rstd * (g - xhat * (g * xhat).mean(-1, keepdims=True)) + dresidual
        return dx, (dy * xhat).reshape(-1, x.shape[-1]).sum(0)

    findings = assert_correct(kernel, kinds=["ordinary", "new-values", "layouts"]).findings
    assert {f.direction for f in findings if f.cases} == {"forward", "backward"}


@pytest.mark.parametrize("fault", ["with beta", "the residual alone", "one buffer", None])
def test_what_is_saved_must_be_right_in_a_real_forward(fault):
    scratch = {}

    @normops.backend(op="add_layer_norm", saves=True, dtypes="float64")
    def kernel(x, residual, gamma, beta, eps):
        total = residual if fault == "the residual alone" else x + residual
        xhat = plain(total, 1, beta * (fault == "with beta"), eps)
        if fault == "one buffer":
            xhat = np.add(xhat, 0, out=scratch.setdefault(x.shape, xhat))
        return plain(x + residual, gamma, beta, eps), x + residual, xhat

    @kernel.backward
    def gradients(dy, x, gamma, dresidual, eps, xhat):
        dx, _, dbeta = normops.layer_norm_backward(dy, x, gamma, eps, backend="numpy")
        return dx + dresidual, (dy * xhat).sum((0, 1)), dbeta

    assert bool(failures(examine(kernel, ["ordinary"], ["float64"]))) == bool(fault)


@pytest.mark.parametrize("op", ["layer_norm:bias=False", "add_layer_norm:affine=False"])
def test_any_backend_takes_a_form_without_parameters(op):
    findings = assert_correct("numpy", ops=op, kinds=["ordinary", "combinations"], dtypes="float16")
    assert all(f.cases for f in findings.findings)


def test_a_plain_name_stands_for_the_declared_form():
    checks = assert_correct(
        normops.backend(offset=1)(gemma), ops="layer_norm", kinds="examples", dtypes="float32"
    )
    assert [(f.op, f.status) for f in checks.findings] == [("layer_norm:offset=1", "ok")]


def test_either_rounding_of_xhat_passes_and_is_told():
    def early(x, gamma, beta, eps):
        return (plain(x, 1, 0, eps).astype("f8") * gamma + beta).astype(x.dtype)

    for kernel, convention in [(early, "rounded-xhat"), (plain, "unrounded-xhat")]:
        (finding,) = assert_correct(kernel, dtypes="float16", kinds="ordinary").findings
        assert finding.conventions == convention


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ofset": 1}, "did you mean offset"),
        ({"overwrites": "y"}, "overwrites must be among"),
        ({"residual": "float32"}, "layer_norm has no residual"),
        ({"eps": -1}, "eps must be"),
        ({"max_rows": 0}, "max_rows must be a positive integer"),
        ({"width_multiple": 2.5}, "width_multiple must be"),
        ({"saves": True, "direction": "backward"}, "@kernel.backward"),
    ],
)
def test_a_bad_declaration_names_its_cause(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        normops.backend(**keywords)
