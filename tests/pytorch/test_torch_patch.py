"""normops.nn.patch on small models."""

import copy
import io
import pickle

import pytest

import normops

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Preset(nn.LayerNorm):
    def __init__(self):
        super().__init__(40, eps=1e-3)

    def describe(self):
        return "preset"


class Shifted(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + 1


def runs_normops(layer):
    """Only normops is accurate at this offset."""
    x = 1e6 + torch.randn(4, 40, generator=torch.Generator().manual_seed(0))
    return torch.equal(layer(x), normops.layer_norm(x, layer.weight, layer.bias, layer.eps))


def transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(40, 2, 64, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(40))


def test_layers_parameters_and_hooks_stay():
    shared = nn.LayerNorm(40)
    model = nn.Sequential(shared, nn.Sequential(nn.RMSNorm(40), nn.Linear(40, 40)), shared).eval()
    model[1][0].weight = shared.weight
    seen, parameters, keys = [], list(model.parameters()), list(model.state_dict())
    handle = shared.register_forward_hook(lambda *_: seen.append("forward"))
    shared.bias.register_hook(lambda _: seen.append("gradient"))

    assert normops.nn.patch(model) == 2
    assert normops.nn.patch(model) == 0
    assert (type(model[2]), type(model[1][0])) == (normops.nn.LayerNorm, normops.nn.RMSNorm)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert (list(model.state_dict()), model[0].training) == (keys, False)
    model(torch.randn(3, 40)).sum().backward()
    handle.remove()
    assert runs_normops(shared)
    assert seen == ["forward", "forward", "gradient"]


def test_the_model_may_be_the_layer():
    layer = nn.LayerNorm(40)
    assert not runs_normops(layer)
    assert normops.nn.patch(layer) == 1
    assert runs_normops(layer)


def test_a_forward_of_its_own_is_left_alone():
    wrapped = nn.LayerNorm(40)
    wrapped.forward = lambda x: x
    model = nn.Sequential(Shifted(40), wrapped, nn.GroupNorm(1, 40))
    assert normops.nn.patch(model) == 0
    assert [type(layer) for layer in model] == [Shifted, nn.LayerNorm, nn.GroupNorm]


def test_other_subclasses_keep_their_methods():
    layer = Preset()
    assert normops.nn.patch(layer) == 1
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, Preset)
        assert each.describe() == "preset"
        assert runs_normops(each)


def test_a_parametrization_stays_and_can_be_removed():
    from torch.nn.utils import parametrize

    layer = parametrize.register_parametrization(nn.LayerNorm(40), "weight", nn.Softplus())
    assert normops.nn.patch(layer) == 1
    assert runs_normops(layer)
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is normops.nn.LayerNorm


def test_only_modules_are_patched():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        normops.nn.patch({})


def test_a_transformer_trains_alike_with_an_earlier_optimiser():
    x, target, curves = torch.randn(4, 6, 40), torch.randn(4, 6, 40), []
    for patched in (False, True):
        model, losses = transformer(), []
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        if patched:
            assert normops.nn.patch(model) == 5
        for _ in range(8):
            optimiser.zero_grad()
            losses.append(nn.functional.mse_loss(model(x), target))
            losses[-1].backward()
            optimiser.step()
        assert losses[-1] < 0.8 * losses[0]
        curves.append((losses, [parameter.grad for parameter in model.parameters()]))
    assert_close(*curves)


@pytest.mark.parametrize("padded", [False, True])
def test_the_fused_inference_path_does_not_bypass_the_patch(padded):
    model, x = transformer().eval(), torch.randn(2, 6, 40)
    mask = torch.arange(6) >= torch.tensor([[6], [4]]) if padded else None

    def run():
        with torch.no_grad(), torch.profiler.profile() as profile:
            y = model(x, src_key_padding_mask=mask)
        return y, {event.name for event in profile.events()}

    expected, before = run()
    normops.nn.patch(model)
    y, after = run()
    assert "aten::_transformer_encoder_layer_fwd" in before
    assert not [name for name in after if "layer_norm" in name or "encoder_layer" in name]
    assert_close(y, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "rebuild",
    [
        torch.jit.script,
        lambda model: torch.jit.freeze(torch.jit.script(model)),
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: nn.TransformerEncoder(model.layers[0], 2).eval(),
    ],
)
def test_a_patched_transformer_pads_alike(rebuild):
    original, model, x = transformer().eval(), transformer().eval(), torch.randn(2, 6, 40)
    normops.nn.patch(model)
    mask = torch.arange(6) >= torch.tensor([[5], [4]])
    with torch.no_grad():
        assert_close(*(rebuild(m)(x, src_key_padding_mask=mask) for m in (model, original)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_parts_are_left_alone():
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(transformer()), file)  # Its ModuleList has no forward.
    model = nn.Sequential(torch.jit.load(io.BytesIO(file.getvalue())), nn.LayerNorm(40))
    assert normops.nn.patch(model) == 1
    assert runs_normops(model[1])
