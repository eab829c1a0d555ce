"""Gradients of the gated, modulated and quantized functions, and `patch` on gated layers."""

import pytest
import torch
from torch.nn import functional

import normops

ACTIVATIONS = {"silu": torch.nn.SiLU, "sigmoid": torch.nn.Sigmoid}


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (normops.gated_rms_norm, [(2, 3, 5), (2, 3, 5), (5,)]),
        (
            lambda *a: normops.gated_rms_norm(*a, gate_first=True, offset=1.0),
            [(3, 5), (3, 5), (5,)],
        ),
        (normops.modulated_layer_norm, [(2, 3, 5), (2, 1, 5), (2, 1, 5), (5,), (5,)]),
        (normops.modulated_layer_norm, [(2, 3, 5), (2, 1, 5), (2, 3, 5)]),
    ],
)
def test_first_and_second_derivatives(function, shapes):
    given = leaves(*shapes)
    assert torch.autograd.gradcheck(function, given, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, given)
    narrow = leaves(*shapes, dtype=torch.float32)
    for inputs in (given, narrow):
        function(*inputs).square().sum().backward()
    for wide, own in zip(given, narrow, strict=True):
        torch.testing.assert_close(own.grad, wide.grad.float(), rtol=1e-4, atol=1e-5)


def test_of_a_quantized_call_only_the_sum_has_a_gradient():
    x, residual = leaves((3, 8), (3, 8), dtype=torch.float32)
    q, scale, total = normops.quantized_rms_norm(x, residual=residual)
    assert (q.dtype, q.requires_grad, scale.requires_grad) == (torch.float8_e4m3fn, False, False)
    (3 * total).sum().backward()
    assert x.grad.eq(3).all()
    assert residual.grad.eq(3).all()


@pytest.mark.parametrize("scale", [None, 0.01])
def test_a_quantized_call_compiles_whole(scale):
    def call(x):
        return normops.quantized_rms_norm(x, to="int8", scale=scale)

    x = torch.randn(3, 40)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), call(x), rtol=0, atol=0)


class Gated(torch.nn.Module):
    def __init__(self, first=False, activation="silu"):
        super().__init__()
        self.weight, self.first = torch.nn.Parameter(torch.randn(48)), first
        self.activation = activation

    def forward(self, x, gate=None):
        dtype, x = x.dtype, x.float()
        factor = 1 if gate is None else ACTIVATIONS[self.activation]()(gate.float())
        x = x * factor if self.first else x
        x = self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return (x if self.first else x * factor).to(dtype)


class MustBeGated(Gated):
    def forward(self, x, gate):
        return functional.rms_norm(x, (48,), self.weight, 1e-6) * functional.silu(gate)


@pytest.fixture
def grad_off():
    with torch.no_grad():
        yield


@pytest.mark.usefixtures("grad_off")
@pytest.mark.parametrize(
    "layer", [Gated(), Gated(first=True), MustBeGated()], ids=["last", "first", "required"]
)
def test_patch_swaps_a_gated_layer(layer):
    x, gate = torch.randn(2, 4, 7, 48)
    own = layer(x, gate)
    assert normops.nn.patch(layer) == 1
    ours = normops.gated_rms_norm(x, gate, layer.weight, 1e-6, gate_first=layer.first)
    assert not torch.equal(own, ours)
    assert torch.equal(layer(x, gate), ours)
    assert torch.equal(layer(x, gate=gate), ours)
    torch.testing.assert_close(ours, own)


@pytest.mark.usefixtures("grad_off")
def test_a_narrower_gate_is_widened_and_other_calls_keep_their_own_code():
    layer, (x, gate) = Gated(), torch.randn(2, 4, 7, 48)
    narrow, own = gate.bfloat16(), layer(x, gate[:, :1])
    normops.nn.patch(layer)
    assert torch.equal(
        layer(x, narrow), normops.gated_rms_norm(x, narrow.float(), layer.weight, 1e-6)
    )
    assert torch.equal(layer(x, None), normops.rms_norm(x, layer.weight, 1e-6))
    assert torch.equal(layer(x, gate[:, :1]), own)
    layer.activation = "sigmoid"
    assert torch.equal(layer(x, gate), Gated.forward(layer, x, gate))


def test_training_keeps_a_gated_layers_own_code():
    layer, (x, gate) = Gated(), torch.randn(2, 4, 7, 48)
    own = layer(x, gate)
    normops.nn.patch(layer)
    assert torch.equal(layer(x, gate), own)
