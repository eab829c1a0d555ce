"""patch on layers that compute a norm with torch's operators, and on those that only seem to."""

import copy
import functools
import inspect
import pickle
import random

import pytest

import normops

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
WIDTH, SWITCH, LOG = 24, False, []


class Llama(nn.Module):
    def __init__(self, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.linspace(-1, 2, WIDTH)), eps

    def forward(self, hidden):
        wide = hidden.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(hidden.dtype)


class Base(Llama):
    def xhat(self, x):
        return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + self.eps)


class Gemma(Base):
    def forward(self, x, gate=None):
        y = (self.xhat(x) * (1.0 + self.weight.float())).type_as(x)
        return y if gate is None else y * gate


class Bare(nn.Module):
    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], eps=1e-3)


class Permuting(nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH)

    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Channels(nn.Module):
    def __init__(self):
        super().__init__()
        self.b, self.g = (nn.Parameter(torch.randn(1, WIDTH, 1, 1)) for _ in "bg")

    def forward(self, x):
        deviation = x - x.mean(1, keepdim=True)
        return deviation / (deviation.pow(2).mean(1, keepdim=True) + 1e-5).sqrt() * self.g + self.b


def steps(layer, x):
    with torch.profiler.profile() as profile:
        layer(x)
    return {event.name for event in profile.events()}


def runs_ours(layer, x):
    layer(x), layer(x)  # The first call in a process is planned twice.
    return not any(word in name for name in steps(layer, x) for word in ("mean", "layer_norm"))


@pytest.mark.parametrize("cls", [Llama, Gemma, Bare, Permuting, Channels])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (1, 0, 2, 3)])
def test_a_norm_keeps_its_results_their_layout_and_its_gradients(cls, dtype, order):
    torch.manual_seed(0)
    original = cls()
    layer, x = copy.deepcopy(original), torch.randn([WIDTH] * 4).to(dtype).permute(order)
    assert normops.nn.patch(layer) == 1
    assert runs_ours(layer, x)
    dy = torch.randn(x.shape).to(dtype)

    def results(each, x):
        y = each(leaf := x.clone().requires_grad_())
        return [y, *torch.autograd.grad(y, [leaf, *each.parameters()], dy.to(y.dtype))]

    found, own = results(layer, x), results(original, x)
    assert found[0].stride() == own[0].stride()
    assert [each.dtype for each in found] == [each.dtype for each in own]
    # In x's own dtype, torch's sums over this many rows are too coarse to compare with.
    for ours, exact in zip(found, results(original.double(), x.double()), strict=True):
        assert (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


def written(self, x):
    self.calls = 1
    return self.xhat(x) * self.weight


LOOKALIKES = {
    "clamp": lambda s, x: (s.xhat(x) * s.weight).clamp(-1e4, 1e4),
    "mask": lambda s, x: torch.where(x.isnan(), 0, s.xhat(x) * s.weight),
    "dropout": lambda s, x: F.dropout(s.xhat(x) * s.weight, 0.1, s.training),
    "training": lambda s, x: s.xhat(x) * s.weight * 2 if s.training else s.xhat(x) * s.weight,
    "no gradient": lambda s, x: s.xhat(x) * s.weight.detach(),
    "a value": lambda s, x: s.xhat(x) * s.weight if x.sum() < 1e9 else x,
    "a global": lambda s, x: x if SWITCH else s.xhat(x) * s.weight,
    "a log": lambda s, x: LOG.append(1) or s.xhat(x) * s.weight,
    "chance": lambda s, x: s.xhat(x) * s.weight if random.random() < 2 else x,
    "noise": lambda s, x: s.xhat(x) * s.weight + 0 * torch.randn_like(x),
    "a buffer": lambda s, x: s.xhat(x) * s.weight * s.ones,
    "a config": lambda s, x: s.xhat(x) * s.weight if s.config["on"] else x,
    "a counter": written,
    "eps outside": lambda s, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-9) * s.weight,
    "d - 1": lambda s, x: (
        (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-6).sqrt() * s.weight
    ),
    "a factor": lambda s, x: s.xhat(x) * s.weight * 1.0001,
    "a leak": lambda s, x: s.xhat(x) * s.weight + 1e-8 * x,
    "weight first": lambda s, x: s.xhat(x * s.weight),
    "16 bits": lambda s, x: s.xhat(x).half().float() * s.weight,
    "in place": lambda s, x: x.mul_(x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()) * s.weight,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_norm_is_left_alone_and_untouched(name):
    layer = type("Layer", (Base,), {"forward": LOOKALIKES[name]})().eval()
    layer.config = {"on": True}
    layer.register_buffer("ones", torch.ones(WIDTH))
    before = dict(vars(layer)), torch.get_rng_state().tolist(), random.getstate(), []
    assert normops.nn.patch(layer) == 0
    assert (vars(layer), torch.get_rng_state().tolist(), random.getstate(), LOG) == before


class Moody(Base):
    enabled = True

    def forward(self, x):
        y = self.xhat(x) * self.weight
        return y if self.enabled and x.shape[0] < 50 else 2 * y


class ThirdAxis(Llama):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(2, keepdim=True) + self.eps) * self.weight


@pytest.mark.parametrize("cls", [Moody, ThirdAxis])
def test_it_follows_later_changes_and_other_shapes(cls):
    layer, original = cls(), cls()
    assert normops.nn.patch(layer) == 1
    for change in [{}, {"eps": 0.5}, {"enabled": False}, {"enabled": True}]:
        for each in (layer, original):
            vars(each).update(change)
        for shape in [(2, 3), (60, 3), (2, WIDTH, WIDTH), (0, 3)]:
            x = torch.randn(*shape, WIDTH)
            assert_close(layer(x), original(x))
    assert runs_ours(layer, torch.randn(2, 3, WIDTH))


def test_further_arguments_go_to_the_original():
    layer, x = Gemma(), torch.randn(3, WIDTH)
    expected = layer(x, x)
    normops.nn.patch(layer)
    assert torch.equal(layer(x, x), expected)
    assert torch.equal(layer(x, gate=x), expected)
    assert torch.equal(layer(x=x), layer(x))
    assert list(inspect.signature(layer.forward).parameters) == ["x", "gate"]


def test_state_copies_and_unpatch():
    model = nn.Sequential(Llama(), nn.TransformerEncoderLayer(WIDTH, 2), normops.nn.RMSNorm(WIDTH))
    classes, keys = [type(each) for each in model.modules()], list(model.state_dict())
    x, attributes = torch.randn(2, 3, WIDTH), dict(vars(model[0]))
    assert (normops.nn.patch(model), normops.nn.patch(model)) == (3, 0)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(each[0], Llama)
        assert runs_ours(each[0], x)
    assert (list(model.state_dict()), vars(model[0])) == (keys, attributes)
    assert (normops.nn.unpatch(model), normops.nn.unpatch(model)) == (3, 0)
    assert [type(each) for each in model.modules()] == classes
    assert not any(each._forward_pre_hooks for each in model.modules())


@pytest.mark.parametrize("make", [Llama, functools.partial(nn.LayerNorm, WIDTH)])
def test_on_the_meta_device_and_under_a_wrapper_like_accelerates(make):
    with torch.device("meta"):
        layer, seen = make(), []
        layer._old_forward = layer.forward
        layer.forward = lambda x: seen.append(1) or layer._old_forward(x)
        assert normops.nn.patch(layer) == 1
    layer.load_state_dict(make().state_dict(), assign=True)
    assert runs_ours(layer, x := torch.randn(3, WIDTH))
    assert (normops.nn.unpatch(layer), runs_ours(layer, x), len(seen)) == (1, False, 6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: torch.jit.script(model)(x),
        lambda model, x: torch.jit.trace(model, x[:1])(x),
        lambda model, x: torch.fx.symbolic_trace(model)(x),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True)(x),
        lambda model, x: torch.export.export(model, (x,)).module()(x),
        lambda model, x: torch.vmap(model)(x),
        lambda model, x: torch.inference_mode()(model)(x[:2]),
        lambda model, x: torch.autocast("cpu")(model)(x[:3]),
        lambda model, x: torch.autograd.grad(
            torch.utils.checkpoint.checkpoint(model, x[1:], use_reentrant=False).sum(),
            model[0].weight,
        ),
    ],
)
def test_torchs_tools_still_work(use):
    import torch.utils.checkpoint

    model, x = nn.Sequential(Llama()), torch.randn(5, WIDTH)
    expected = use(model, x)
    normops.nn.patch(model)
    assert_close(use(model, x), expected)
