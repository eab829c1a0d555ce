"""What rounding may cost: a bias, sums in 16 bits, and the conventions of honest kernels."""

import numpy as np
import pytest

import honest_kernels
import normops
from check_support import examine, findings_of
from faulty_gradients import running_sum
from honest_kernels import affine, gradients, standardised, textbook_backward, two_pass, widened
from normbench.cases.values import cast, companions
from normbench.oracle.grading import judge
from normbench.testing import assert_correct
from normops.operations import OPS
from planted import ALL, HALF


def stepped(exact, dtype, way):
    """Rounds toward zero if `way` is 0, and else toward that infinity."""
    nearest = cast(exact, dtype.name)
    overshot = np.abs(nearest) > np.abs(exact) if way == 0 else (nearest - exact) * way < 0
    return np.where(overshot, np.nextafter(nearest, dtype.type(way)), nearest)


def directed(way):
    def kernel(x, gamma, beta, eps):
        return stepped(two_pass(x.astype(np.float64), gamma, beta, eps), x.dtype, way)

    return kernel


@pytest.mark.parametrize("dtype", ALL[1:])
@pytest.mark.parametrize(("way", "said"), [(0, "toward zero"), (np.inf, "upward")])
def test_a_bias_is_measured_and_is_tight_on_no_kind(dtype, way, said):
    found = findings_of(directed(way), dtypes=dtype, kinds=["examples", "eps"]).values()
    assert [(f.grade, f.reason) for f in found] == [("stable", "bias")] * 2
    assert [f.bias for f in found] == pytest.approx([0.5, 0.5], abs=0.03)
    with pytest.raises(AssertionError, match=f"y errs {said}(?s:.*)Round to nearest"):
        assert_correct(directed(way), dtypes=dtype, kinds="examples", tight=True)


@pytest.mark.parametrize(
    "path",
    [
        lambda x, gamma: x.shape[-1] > 4096,
        lambda x, gamma: gamma.dtype != x.dtype,
        lambda x, gamma: not x.flags.c_contiguous,
    ],
)
def test_a_bias_on_one_path_is_found(path):
    def kernel(x, gamma, beta, eps):
        return (directed(0) if path(x, gamma) else two_pass)(x, gamma, beta, eps)

    assert findings_of(kernel, dtypes="bfloat16", kinds="eps")["forward", "eps"].bias > 0.4


def test_a_truncated_intermediate_is_a_bias():
    @normops.backend(op="rms_norm", dtypes=HALF)
    def kernel(x, gamma, eps):
        xhat = stepped(standardised(*widened(x), eps, centred=False)[0], x.dtype, 0)
        return affine(x, *widened(xhat), gamma)

    assert all(f.bias > 0.3 for f in assert_correct(kernel, kinds="eps").findings)


@pytest.mark.parametrize("truncated", [0, 1, 2])
def test_each_gradient_may_be_the_biased_one(truncated):
    @normops.backend(direction="backward", dtypes="bfloat16")
    def kernel(dy, x, gamma, eps):
        exact = gradients(*(a.astype(np.float64) for a in (dy, x, gamma)), eps)
        return tuple(
            stepped(r, x.dtype, 0) if n == truncated else cast(r, "bfloat16")
            for n, r in enumerate(exact)
        )

    (finding,) = assert_correct(kernel, kinds="ordinary").findings
    assert finding.detail.startswith(f"{('dx', 'dgamma', 'dbeta')[truncated]} errs toward zero")


@pytest.mark.parametrize("seed", range(3))
def test_honest_kernels_have_no_bias(seed):
    for kernel in (*honest_kernels.FORWARD, *honest_kernels.OTHERS):
        assert [f.bias for f in examine(kernel, ["examples"], ALL, seed).findings] == [0] * 4


@normops.backend(direction="backward", dtypes="bfloat16")
def narrow_sums(dy, x, gamma, eps):
    return gradients(dy, x, gamma, eps, total=running_sum(x.dtype))


def test_sums_in_16_bits_are_coarse_with_their_relative_error():
    op, rng = OPS["layer_norm", "backward"], np.random.default_rng(0)
    x = cast(rng.standard_normal((8192, 64)), "bfloat16")
    operands = {"x": x, **companions(op, x.shape, "bfloat16", rng)}
    right, narrow = (kernel(eps=1e-5, **operands) for kernel in (textbook_backward, narrow_sums))
    errors = [
        np.linalg.norm(a.astype(float) - b.astype(float)) / np.linalg.norm(b.astype(float))
        for a, b in zip(narrow, right, strict=True)
    ]
    verdict = judge(op, operands, 1e-5, narrow)
    assert verdict.grade == "coarse"
    assert verdict.relative_error == pytest.approx(max(errors), rel=0.05)
    assert verdict.relative_error > 0.05


def test_coarse_fails_only_if_strict():
    assert findings_of(narrow_sums, kinds="row-counts")["backward", "row-counts"].grade == "coarse"
    with pytest.raises(AssertionError, match=r"is coarse on row-counts(?s:.*)% off as a whole"):
        assert_correct(narrow_sums, kinds="row-counts", strict=True)


def test_terms_rounded_to_16_bits_and_summed_in_32_are_harmless():
    @normops.backend(direction="backward", dtypes=HALF)
    def kernel(dy, x, gamma, eps):
        return gradients(dy, x, gamma, eps, total=lambda t: widened(t.astype(x.dtype))[0].sum(0))

    found = assert_correct(kernel, kinds=["row-counts", "many-rows"], strict=True).findings
    assert {finding.grade for finding in found} == {"stable"}
    assert max(finding.relative_error or 0 for finding in found) < 0.01


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("convention", ["rounded-sum", "unrounded-sum"])
def test_either_rounding_of_the_sum_is_tight_and_is_told(centred, convention):
    def kernel(x, residual, gamma, *rest):
        total = np.add(*widened(x, residual))
        stored = total.astype(x.dtype)
        (source,) = widened(stored if convention == "rounded-sum" else total)
        return affine(x, standardised(source, rest[-1], centred)[0], gamma, *rest[:-1]), stored

    backend = normops.backend(op="add_layer_norm" if centred else "add_rms_norm")(kernel)
    checks = assert_correct(backend, dtypes=HALF, kinds=["ordinary", "residual"], tight=True)
    assert {finding.conventions for finding in checks.findings} == {f"{convention} unrounded-xhat"}


def test_a_whole_row_of_nan_is_right_only_where_the_row_holds_infinity():
    op, nan = OPS["rms_norm", "forward"], np.nan
    x = np.array([[1, np.inf, 1], [1, 1, 1]], np.float32)
    for y, grade in [
        ([[0, nan, 0], [1, 1, 1]], "tight"),
        ([[nan, nan, nan], [1, 1, 1]], "tight"),
        ([[0, nan, nan], [1, 1, 1]], "wrong"),
        ([[0, 0, 0], [1, 1, 1]], "wrong"),
        ([[nan, nan, nan], [nan, nan, nan]], "wrong"),
    ]:
        assert judge(op, {"x": x}, 0.0, [np.array(y, np.float32)]).grade == grade


def test_such_a_row_may_reach_all_of_dgamma():
    @normops.backend(op="rms_norm", direction="backward")
    def kernel(dy, x, gamma, eps):
        spoilt = np.where(np.isinf(x).any(-1, keepdims=True), x.dtype.type(np.nan), x)
        return gradients(dy, spoilt, gamma, eps, centred=False)

    found = assert_correct(kernel, kinds="non-finite").findings
    assert [finding.conventions for finding in found] == ["nan-rows"] * 4
