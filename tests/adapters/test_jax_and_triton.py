"""JAX functions, and Triton kernels where there is no GPU."""

import importlib.util

import pytest

import normbench
import normops
from normbench.testing import assert_correct
from normops.runtime import triton_interpreter

TRITON = """
import torch, triton
import triton.language as tl
from triton.language.extra.libdevice import rsqrt

DEVICE = triton.runtime.driver.active.get_active_torch_device()

@triton.autotune([triton.Config({"BLOCK": 4096}), triton.Config({"BLOCK": 8192})], key=["width"])
@triton.jit
def kernel(Y, X, W, R, width, eps, PAD: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * width + columns, columns < width, PAD).to(tl.float32)
    rstd = rsqrt(tl.sum(x * x) / width + eps)
    tl.store(R + row, rstd)
    y = x * rstd * tl.load(W + columns, columns < width)
    tl.store(Y + row * width + columns, y, columns < width)

class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, pad=0):
        assert x.is_cuda
        y, width = torch.empty_like(x), x.shape[-1]
        rstd = torch.empty((*x.shape[:-1], 1), device="cuda")
        with torch.cuda.device(x.device):
            kernel[(rstd.numel(),)](y, x, weight, rstd, width, eps, pad)
        ctx.save_for_backward(x, weight, rstd)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, rstd = ctx.saved_tensors
        xhat, g = x * rstd, dy.cuda() * weight
        dx = rstd * (g - xhat * (g * xhat).mean(-1, keepdim=True))
        return dx, (dy * xhat).reshape(-1, len(weight)).sum(0), None, None
"""


@pytest.fixture
def in_triton(tmp_path, monkeypatch):
    if not importlib.util.find_spec("triton") or triton_interpreter._has_gpu():
        pytest.skip("needs Triton, and no GPU")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(TRITON)
    return "k.py:Norm"


def test_triton_is_checked_in_the_interpreter(in_triton):
    kinds = ["ordinary", "many-rows"]
    result = normbench.check(in_triton, kinds=kinds, dtypes="float32", params={"pad": [0, 0.01]})
    statuses = result.checks.groupby(["backend", "kind"]).status.agg(set).to_dict()
    assert statuses["k.py:Norm[pad=0]", "ordinary"] == {"ok"}
    assert statuses["k.py:Norm[pad=0]", "many-rows"] == {"unsupported"}
    assert statuses["k.py:Norm[pad=0.01]", "ordinary"] == {"wrong"}
    text = " ".join(repr(result).split())
    assert "ran in Triton's interpreter" in text
    assert "many-rows (too large or slow for the interpreter)" in text


def test_a_store_outside_the_tensors_is_stopped_and_named(in_triton, tmp_path):
    (tmp_path / "k.py").write_text(TRITON.replace("y, columns < width)", "y, columns < 128)"))
    (finding,) = normbench.check(
        in_triton, kinds="examples", dtypes="float32", directions="forward"
    ).checks.detail
    assert finding == "kernel writes outside its tensors, nearest to Y"


def test_triton_is_never_timed_there(in_triton):
    result = normbench.run(in_triton, shapes="2x64")
    assert (result.status, list(result.results.status)) == (2, ["unsupported"])
    assert "never timed" in result.problem


def test_a_jax_function_gets_its_own_arrays_in_every_dtype_and_has_a_backward():
    jax = pytest.importorskip("jax")

    @normops.backend(arrays="jax", op="add_rms_norm", dtypes=["float64", "bfloat16"])
    @jax.jit
    def kernel(x, residual, gamma, eps):
        total = x + residual
        wide = total.astype(jax.numpy.promote_types(x.dtype, "float32"))
        y = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + eps) * gamma
        return y.astype(x.dtype), total

    findings = assert_correct(kernel, kinds="examples").findings
    assert [finding.status for finding in findings] == ["ok"] * 4


def test_both_addends_of_a_jax_function_need_their_gradient():
    jax = pytest.importorskip("jax")

    @normops.backend(arrays="jax", op="add_rms_norm", dtypes="float32")
    def kernel(x, residual, gamma, eps):
        total = jax.lax.stop_gradient(x) + residual
        return total * jax.lax.rsqrt((total * total).mean(-1, keepdims=True) + eps) * gamma, total

    with pytest.raises(AssertionError, match="add_rms_norm backward"):
        assert_correct(kernel, kinds="examples")


def test_a_jax_call_is_waited_for():
    jax = pytest.importorskip("jax")
    x = jax.numpy.ones((512, 512)).__array__()
    slow = normops.backend(arrays="jax")(jax.jit(lambda x, gamma, beta, eps: x @ x @ x @ x))
    call = slow.bind(slow.declared.op, {"x": x}, 1e-5)
    assert all(call().is_ready() for _ in range(5))
