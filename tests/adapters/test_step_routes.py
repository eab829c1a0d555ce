"""Gated, modulated and quantized kernels by the routes other than a NumPy function."""

import shutil

import pytest
import torch
from torch.nn import functional

import normops
from normbench.testing import assert_correct

KINDS = ["ordinary", "parameters", "ranks", "empty", "gates", "modulation", "codes"]


def rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class Gated(torch.nn.Module):
    def __init__(self, hidden_size, group_size, eps=1e-6):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(hidden_size)), eps

    def forward(self, hidden_states, gate=None):
        gated = hidden_states.float() * functional.silu(gate.float())
        return self.weight * rms(gated, self.eps).to(hidden_states.dtype)


class Modulated(torch.nn.Module):
    def __init__(self, dim, eps):
        super().__init__()
        self.norm = torch.nn.LayerNorm(dim, eps, elementwise_affine=False)

    def forward(self, x, shift, scale):
        return self.norm(x) * (1 + scale) + shift


class Quantized(torch.nn.Module):
    def __init__(self, dim, eps):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(dim)), eps

    def forward(self, x):
        y = self.weight * rms(x.float(), self.eps)
        scale = y.abs().amax(-1, keepdim=True) / 448
        return (y / scale.clamp(min=1e-30)).clamp(-448, 448).to(torch.float8_e4m3fn), scale


class GatedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, g, weight, eps):
        ctx.save_for_backward(x, g, weight)
        ctx.eps = eps
        return functional.rms_norm(x, x.shape[-1:], weight, eps) * functional.silu(g)

    @staticmethod
    def backward(ctx, dy):
        return *normops.gated_rms_norm_backward(dy, *ctx.saved_tensors, ctx.eps), None


def modulated(x, scale, shift, gamma, beta, eps):
    return functional.layer_norm(x, x.shape[-1:], gamma, beta, eps) * (1 + scale) + shift


def subjects(checks):
    return {(f.op, f.direction) for f in checks.findings if f.status == "ok"}


@pytest.mark.parametrize(
    ("kernel", "label", "directions"),
    [
        (Gated, "gated_rms_norm:gate_first=True", 2),
        (Modulated, "modulated_layer_norm:affine=False", 2),
        (Quantized, "quantized_rms_norm", 1),
        (GatedFunction, "gated_rms_norm", 2),
        (
            normops.backend(arrays="torch", op="modulated_layer_norm")(modulated),
            "modulated_layer_norm",
            2,
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_torch_kernel_needs_no_adapter(kernel, label, directions):
    checks = assert_correct(kernel, kinds=KINDS, dtypes=["float32", "bfloat16"])
    assert subjects(checks) == {(label, way) for way in ("forward", "backward")[:directions]}


def test_a_wrong_gradient_of_the_gate_is_found():
    @normops.backend(arrays="torch", op="gated_rms_norm", dtypes="float32")
    def kernel(x, gate, gamma, eps):
        return gamma * rms(x, eps) * gate * gate.detach().sigmoid()

    with pytest.raises(AssertionError, match="dgate"):
        assert_correct(kernel, kinds=["ordinary"])


def test_a_jax_function_is_differentiated():
    jax = pytest.importorskip("jax")

    @normops.backend(arrays="jax", op="gated_rms_norm", dtypes="float32")
    def kernel(x, gate, gamma, eps):
        return gamma * x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * jax.nn.silu(gate)

    assert len(subjects(assert_correct(kernel, kinds=["ordinary"]))) == 2


C_SOURCE = """
#include <math.h>
#include <stdint.h>
static double rstd_of(const float *x, long width, double mean, double eps) {
    double squares = 0;
    for (long i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
    return 1 / sqrt(squares / width + eps);
}
void modulate(float *y, float *x, float *scale, float *shift, long rows, long width, long tokens,
              float eps) {
    for (long r = 0; r < rows; r++, x += width, y += width) {
        double mean = 0;
        for (long i = 0; i < width; i++) mean += x[i] / (double)width;
        double rstd = rstd_of(x, width, mean, eps);
        for (long i = 0, at = r / tokens * width; i < width; i++)
            y[i] = (x[i] - mean) * rstd * (1.0 + scale[at + i]) + shift[at + i];
    }
}
void quantize(int8_t *q, float *scale, float *x, float *gamma, long rows, long width, float eps) {
    for (long r = 0; r < rows; r++, x += width, q += width) {
        double rstd = rstd_of(x, width, 0, eps), top = 0;
        for (long i = 0; i < width; i++) top = fmax(top, fabs(x[i] * rstd * gamma[i]));
        scale[r] = top / 127;
        for (long i = 0; i < width; i++) q[i] = top ? rint(x[i] * rstd * gamma[i] / scale[r]) : 0;
    }
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("op", "statement"),
    [
        (
            "modulated_layer_norm:affine=False",
            "modulate(y, x, scale, shift, rows, width, tokens, eps)",
        ),
        ("quantized_rms_norm:to=int8", "quantize(q, scale, x, gamma, rows, width, eps)"),
    ],
)
def test_c_code_gets_each_operand_by_name(tmp_path, op, statement):
    (tmp_path / "steps.c").write_text(C_SOURCE)
    kernel = normops.native(tmp_path / "steps.c", forward=statement, op=op)
    assert subjects(assert_correct(kernel, kinds=KINDS)) == {(op, "forward")}
