"""The checks of `offset`, `axis` and the float32 residual stream, on honest and faulty kernels."""

import numpy as np
import pytest

import normops
from check_support import invoke
from normbench.testing import assert_correct


def xhat(x, eps, axis=-1):
    wide = x.astype(np.float64)
    return wide / np.sqrt((wide * wide).mean(axis, keepdims=True) + eps)


def gemma(x, gamma, eps):
    return (xhat(x, eps) * (1 + gamma.astype(np.float64))).astype(x.dtype)


def without_the_offset(x, gamma, eps):
    return (xhat(x, eps) * gamma).astype(x.dtype)


def channels_first(x, gamma, eps):
    return (xhat(x, eps, 1) * gamma.reshape(-1, *[1] * (x.ndim - 2))).astype(x.dtype)


def one_group(x, gamma, eps):
    axes = tuple(range(1, x.ndim))
    return (xhat(x, eps, axes) * gamma.reshape(-1, *[1] * (x.ndim - 2))).astype(x.dtype)


def wide_stream(x, residual, gamma, eps):
    total = x.astype(residual.dtype) + residual
    return (xhat(total, eps) * gamma).astype(x.dtype), total


def narrow_stream(x, residual, gamma, eps):
    return wide_stream(x, residual.astype(x.dtype).astype(residual.dtype), gamma, eps)


@pytest.mark.parametrize(
    ("op", "honest", "faulty", "kind", "cause"),
    [
        ("rms_norm:offset=1", gemma, without_the_offset, "gamma-offset", "offset is not added"),
        ("rms_norm:axis=1", channels_first, one_group, "channels-first", "side by side"),
        (
            "add_rms_norm:residual=float32",
            wide_stream,
            narrow_stream,
            "float32-residual",
            "16 bits",
        ),
    ],
)
@np.errstate(all="ignore")
def test_an_honest_kernel_passes_and_a_faulty_one_is_explained(op, honest, faulty, kind, cause):
    declared = normops.backend(op=op, dtypes="bfloat16")
    findings = assert_correct(declared(honest), kinds="core").findings
    assert kind in {finding.kind for finding in findings if finding.cases}
    with pytest.raises(AssertionError, match=cause):
        assert_correct(declared(faulty), kinds=kind)


def test_a_plain_kernel_is_not_asked_for_a_form_unless_that_is_named():
    plain = normops.backend(op="rms_norm", dtypes="float32")(without_the_offset)
    findings = assert_correct(plain, kinds=["ordinary", "gamma-offset"]).findings
    assert [finding.kind for finding in findings] == ["ordinary"]
    with pytest.raises(AssertionError, match=r"incomplete.*rms_norm:offset=1"):
        assert_correct(plain, ops=["rms_norm", "rms_norm:offset=1"], kinds="ordinary")


@pytest.mark.parametrize("form", ["offset=1", "axis=1", "residual=float32"])
def test_the_backward_of_a_function_on_tensors(form):
    torch = pytest.importorskip("torch")
    axis, offset = 1 if "axis" in form else -1, float("offset" in form)

    @normops.backend(op=f"add_layer_norm:{form}", arrays="torch", dtypes="float16")
    def kernel(x, residual, gamma, beta, eps):
        total = x + residual
        rows, scale = total.movedim(axis, -1).double(), offset + gamma.double()
        y = torch.layer_norm(rows, gamma.shape, scale, beta.double(), eps)
        return y.movedim(-1, axis).to(x.dtype), total

    findings = assert_correct(kernel, kinds=["ordinary", "parameters", "empty"]).findings
    assert {finding.direction for finding in findings if finding.cases} == {"forward", "backward"}


def test_a_channels_first_file_is_checked_along_its_axis(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "a.npz", x=rng.normal(size=(2, 6, 3, 5)), gamma=rng.normal(size=6))
    given = "check", "--backend=numpy", "--input=a.npz", "--in-process"
    assert invoke(*given, "--op=layer_norm:axis=1", cwd=tmp_path).returncode == 0
    refused = invoke(*given, cwd=tmp_path)
    assert (refused.returncode, "gamma must have shape (5,)" in refused.stderr) == (2, True)
