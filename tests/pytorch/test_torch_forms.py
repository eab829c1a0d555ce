"""`offset`, `axis` and the float32 residual stream through autograd, graphs and modules."""

import copy
import io
import pickle

import pytest

import normops

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close
FORMS = [{"offset": 1.0}, {"axis": 1}, {"offset": -0.5, "axis": -2}]


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def by_hand(x, weight, bias, offset=0.0, axis=-1):
    rows = torch.layer_norm(x.movedim(axis, -1), weight.shape, offset + weight, bias, 1e-5)
    return rows.movedim(-1, axis)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_first_and_second_derivatives(form):
    def function(*operands):
        return normops.add_layer_norm(*operands, eps=1e-5, **form)

    operands = leaves((2, 4, 4, 4), (2, 4, 4, 4), 4, 4)
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_beta_alone_gets_its_gradient_beside_an_offset():
    def function(x, beta):
        return normops.layer_norm(x, None, beta, 1e-5, offset=2.0)

    assert torch.autograd.gradcheck(function, leaves((3, 5), 5))


@pytest.mark.parametrize("compiled", [False, True])
def test_each_operand_of_a_float32_stream_gets_a_gradient_in_its_own_dtype(compiled):
    x, gamma = leaves((5, 48), 48, dtype=torch.bfloat16)
    (residual,) = leaves((5, 48), dtype=torch.float32)
    function = normops.add_rms_norm
    function = (
        torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    )
    y, total = function(x, residual, gamma, 1e-5, offset=1.0)
    exact = torch.rms_norm(x.float() + residual, (48,), 1 + gamma.float(), 1e-5).bfloat16()
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)
    dy, operands = torch.randn_like(y), (x, residual, gamma)
    assert_close(torch.autograd.grad(y, operands, dy), torch.autograd.grad(exact, operands, dy))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_an_operator_with_an_axis_announces_its_strides(memory_format):
    import normops.custom_ops  # noqa: F401

    x = torch.randn(2, 6, 3, 5).contiguous(memory_format=memory_format).requires_grad_()
    arguments = x, *leaves(6, 6, dtype=torch.float32), 1e-5, 1, 1, 1.0, None
    report = torch.library.opcheck(torch.ops.normops.layer_norm_kernel.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


def through_a_file(layer):
    torch.jit.save(torch.jit.script(layer), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


WAYS = {
    "eager": lambda layer: layer,
    "compiled": lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "scripted": through_a_file,
    "exported": lambda layer: torch.export.export(layer, (torch.ones(2, 6, 6, 6),)).module(),
    "pickled": lambda layer: pickle.loads(pickle.dumps(copy.deepcopy(layer))),
    "mapped": lambda layer: lambda x: torch.vmap(layer)(x[None])[0],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_layer_keeps_its_form(form, way):
    layer, (x,) = normops.nn.LayerNorm(6, **form), leaves((2, 6, 6, 6), dtype=torch.float32)
    assert_close(layer.weight, torch.full((6,), 1 - form.get("offset", 0.0)))
    torch.nn.init.normal_(layer.weight)
    y, expected = WAYS[way](layer)(x), by_hand(x, layer.weight, layer.bias, **form)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(each, x, x.detach().cos()) for each in (y, expected)))


def test_a_layer_gives_the_memory_order_of_its_input():
    layer, x = normops.nn.RMSNorm(6, axis=1), torch.randn(2, 6, 3, 5)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        y = layer(x.contiguous(memory_format=memory_format))
        assert y.is_contiguous(memory_format=memory_format)
        assert not y._is_view()


def test_the_layers_with_a_residual():
    layer = normops.nn.AddLayerNorm(8, dtype=torch.bfloat16, offset=1.0)
    x, residual = torch.randn(3, 8).bfloat16(), torch.randn(3, 8)
    y, total = layer(x, residual)
    assert_close((y, total), (torch.layer_norm(x + residual, (8,)).bfloat16(), x + residual))
    with pytest.raises(ValueError, match="does not have"):
        normops.nn.AddRMSNorm(8, elementwise_affine=False)(x[:, :4], x[:, :4])


def test_a_patched_layer_may_use_the_names_for_something_else():
    layer, x = torch.nn.LayerNorm(6), torch.randn(2, 6, 6)
    layer.axis, layer.offset, expected = 1, 5.0, layer(x)
    assert normops.nn.patch(layer) == 1
    assert_close(layer(x), expected)


def test_skip_init_and_reset_parameters():
    layer = torch.nn.utils.skip_init(normops.nn.RMSNorm, 4, offset=1.0)
    layer.reset_parameters()
    assert (layer.weight.tolist(), "offset=1.0" in repr(layer)) == ([0] * 4, True)


def test_quantization_does_not_drop_a_form():
    model = torch.nn.Sequential(normops.nn.LayerNorm(4, axis=1)).eval()
    model.qconfig = torch.ao.quantization.default_qconfig
    torch.ao.quantization.prepare(model, inplace=True)(torch.randn(2, 4, 4))
    with pytest.raises(TypeError, match="cannot quantize"):
        torch.ao.quantization.convert(model)
