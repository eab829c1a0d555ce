"""Modules and autograd.Functions are backends as they stand."""

import re

import pytest

import normops
from normbench.testing import assert_correct
from normops import registry
from normops.errors import BuildError

torch = pytest.importorskip("torch")
nn = torch.nn
KINDS = ["ordinary", "eps", "parameters", "mixed-dtypes", "ranks", "layouts", "inputs-intact"]


def rms(x, eps):
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)


class Llama(nn.Module):
    def __init__(self, hidden_size, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(hidden_size)), eps

    def forward(self, hidden_states):
        return self.weight * rms(hidden_states, self.eps).to(hidden_states.dtype)


class Gemma(Llama):
    def forward(self, x):
        return (rms(x, self.eps) * (1 + self.weight.float())).type_as(x)


class FromConfig(Llama):
    def __init__(self, config):
        super().__init__(config.hidden_size, config.rms_norm_eps)


class Bare(nn.Module):
    def forward(self, x):
        return nn.functional.layer_norm(x, x.shape[-1:], eps=3e-6)


class Images(nn.Module):
    def __init__(self, num_channels, epsilon):
        super().__init__()
        self.inner = nn.LayerNorm(num_channels, epsilon, bias=False)

    def forward(self, x):
        return self.inner(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class SumFirst(Llama):
    def forward(self, x, residual):
        total = x.float() + residual
        return total, (rms(total, self.eps) * self.weight).to(x.dtype)


class ReusesDy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, X, normalized_shape, W, B, eps, memory_efficient=False):
        y, *statistics = torch.native_layer_norm(X, normalized_shape, W, B, eps)
        ctx.save_for_backward(X, *statistics, W, B)
        return y

    @staticmethod
    def backward(ctx, dY):
        x, *others = ctx.saved_tensors
        kernel = torch.ops.aten.native_layer_norm_backward
        dx, dgamma, dbeta = kernel(dY, x, x.shape[-1:], *others, [True] * 3)
        return dY.copy_(dx), None, dgamma, dbeta, None


@pytest.mark.parametrize(
    ("cls", "note"),
    [
        (nn.LayerNorm, "layer_norm."),
        (nn.RMSNorm, "rms_norm."),
        (Llama, "rms_norm."),
        (Gemma, "rms_norm:offset=1."),
        (FromConfig, "rms_norm."),
        (Bare, "layer_norm:affine=False; it has a fixed eps of 3e-06."),
        (Images, "layer_norm:axis=1,bias=False."),
        (SumFirst, "add_rms_norm:residual=float32."),
        (ReusesDy, "layer_norm; it works in place on dy."),
    ],
)
def test_it_is_recognised_and_passes_in_both_directions(cls, note):
    checks = assert_correct(cls, kinds=KINDS, dtypes=["float32", "bfloat16"])
    assert checks.notes[cls.__name__][0] == f"Recognised as {note}"
    assert {f.direction for f in checks.findings if f.cases} == {"forward", "backward"}


class Unbiased(nn.LayerNorm):
    def forward(self, x):
        spread = (x.var(-1, keepdim=True) + self.eps).sqrt()
        return (x - x.mean(-1, keepdim=True)) / spread * self.weight + self.bias


class Scratch(Llama):
    def forward(self, x):
        y = super().forward(x)
        x.detach().zero_()
        return y


class IgnoresEps(Llama):
    def __init__(self, dim, eps):
        super().__init__(dim)


class Detached(Llama):
    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt().detach()


class OtherInTraining(Llama):
    def forward(self, x):
        return super().forward(x) + 0.1 * x.requires_grad


class SavesOnTheClass(ReusesDy):
    @staticmethod
    def forward(ctx, X, W, B, eps):
        y, *statistics = torch.native_layer_norm(X, W.shape, W, B, eps)
        SavesOnTheClass.saved = X, W.shape, *statistics, W, B, [True] * 3
        return y

    @staticmethod
    def backward(ctx, dY):
        return *torch.ops.aten.native_layer_norm_backward(dY, *SavesOnTheClass.saved), None


@pytest.mark.parametrize(
    ("cls", "cause"),
    [
        (OtherInTraining, "the operands required gradients"),
        (SavesOnTheClass, "layer_norm backward"),
        (Unbiased, "divided by d - 1"),
        (Scratch, "uses an operand as scratch"),
        (IgnoresEps, "eps is fixed at 1e-06"),
        (Detached, "treated as constants|mean.g . xhat. is missing"),
    ],
)
def test_a_fault_is_not_taken_for_a_convention(cls, cause):
    with pytest.raises(AssertionError, match=cause):
        assert_correct(cls, kinds=["ordinary", "eps", "all-written"], dtypes="float32")


def test_op_overrides_what_is_recognised():
    with pytest.raises(AssertionError, match=re.escape("declare `offset=1.0`")):
        assert_correct(Gemma, ops="rms_norm", kinds="ordinary", dtypes="float32")
    assert "looks like rms_norm:offset=1" in registry.as_backend(Gemma, "rms_norm").notes[0]


class Grouped(Llama):
    def __init__(self, dim, groups):
        super().__init__(dim)


class NoNorm(Llama):
    def forward(self, x):
        return x.tanh() * self.weight


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mystery):
        return x


@pytest.mark.parametrize(
    ("cls", "cause"),
    [
        (Grouped, "needs the argument groups"),
        (NoNorm, "is not recognised"),
        (Opaque, "needs the argument mystery"),
    ],
)
def test_a_class_that_cannot_be_used_gets_the_lines_to_write(cls, cause):
    with pytest.raises(BuildError, match=cause) as caught:
        registry.as_backend(cls)
    lines = "if True:\n" + str(caught.value).partition("\n\n")[2]
    exec(lines, written := {"normops": normops, cls.__name__: cls})
    assert {"kernel", "Kernel"} & set(written)


def test_parameters_and_keywords_reach_a_class_and_leave_it_as_it_was():
    assert registry.as_backend(Grouped, parameters={"groups": 1}).ops == ("rms_norm",)
    declared = normops.backend(dtypes="float16", max_rows=9)(Llama)
    found = registry.as_backend(declared)
    assert (found.dtypes, found.limits.max_rows) == (("float16",), 9)
    assert registry.as_backend(Llama).limits.max_rows is None


def test_a_function_in_place_that_autograd_cannot_see_has_no_backward():
    @normops.backend(arrays="torch", op="rms_norm", overwrites="x", dtypes="float32")
    def kernel(x, gamma, eps):
        x.data.copy_(rms(x.data, eps) * gamma.data)

    findings = assert_correct(kernel, kinds="ordinary").findings
    assert [(f.direction, f.status) for f in findings] == [
        ("forward", "ok"),
        ("backward", "unsupported"),
    ]
