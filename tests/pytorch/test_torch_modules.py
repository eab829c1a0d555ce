"""normops.nn's layers in place of PyTorch's."""

import copy
import inspect
import multiprocessing
import pickle
from contextlib import nullcontext

import pytest

import normops
from library_cases import run_python
from normops.operations import OPS

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close
both = pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])


def pair(name, *arguments, **options):
    """Ours and torch's, with the same random parameters."""
    torch.manual_seed(0)
    ours, theirs = (getattr(nn, name)(*arguments, **options) for nn in (normops.nn, torch.nn))
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def test_nn_imports_torch_only_when_used():
    code = """
        import sys, normops
        print("torch" in sys.modules, normops.nn.LayerNorm.__name__, hasattr(normops, "other"))
    """
    assert run_python(code) == "False LayerNorm False"


@both
def test_constructor_and_repr_are_torchs(name):
    ours, theirs = pair(name, 40)
    own, torchs = (
        [(p.name, p.default) for p in inspect.signature(type(layer)).parameters.values()]
        for layer in (ours, theirs)
    )
    assert own == [*torchs, ("offset", 0.0), ("axis", None)]
    assert repr(ours) == repr(theirs)
    assert isinstance(ours, type(theirs))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False, "eps": 0.5}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"elementwise_affine": False, "eps": 1}),
    ],
)
@pytest.mark.parametrize("shape", [40, (3, 40), [2, 3, 40]])
def test_results_and_gradients_are_torchs(name, options, shape):
    layers = pair(name, shape, **options)
    x, dy = torch.randn(2, 3, 40, requires_grad=True), torch.randn(2, 3, 40)
    ours, theirs = ((f(x), *torch.autograd.grad(f(x), (x, *f.parameters()), dy)) for f in layers)
    assert_close(ours, theirs)


@both
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 3e-4), (torch.float64, 1e-8), (torch.bfloat16, 3e-4)]
)
def test_default_eps_is_torchs(name, dtype, scale):
    ours, theirs = pair(name, 40, dtype=dtype, elementwise_affine=False)
    x = torch.randn(3, 40, dtype=dtype) * scale
    assert_close(ours(x), theirs(x))


@both
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast(name):
    layers, x = pair(name, 40), torch.randn(3, 40)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(*(layer(x) for layer in layers))
        ours, theirs = (layer(x @ torch.eye(40)) for layer in layers)
    assert ours.dtype == torch.bfloat16
    assert_close(ours, theirs)
    ours.sum().backward()
    exact = copy.deepcopy(layers[1]).double()
    exact(x.bfloat16().double()).sum().backward()
    assert_close(layers[0].weight.grad, exact.weight.grad.float())


@both
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_cuda_autocast_gives_torchs_dtype(name, dtype):
    from torch._subclasses import FakeTensorMode  # It has CUDA tensors without a GPU.

    from normops.pytorch.layers import _autocast

    theirs = pair(name, 40, elementwise_affine=False)[1]
    op = OPS["layer_norm" if name == "LayerNorm" else "rms_norm", "forward"]
    torch.set_autocast_enabled("cuda", True)  # torch.autocast would decline without one.
    try:
        with FakeTensorMode():
            x = torch.empty(3, 40, dtype=dtype, device="cuda")
            assert _autocast(op, {"x": x})["x"].dtype == theirs(x).dtype
    finally:
        torch.set_autocast_enabled("cuda", False)


@both
def test_inference_mode_then_training(name):
    ours, theirs = pair(name, 41)
    x = torch.randn(3, 41)
    with torch.inference_mode():
        for _ in range(3):
            y = ours(x.clone())
        assert y.is_inference()
        assert_close(y, theirs(x))
    y = ours(x)
    assert y.requires_grad
    assert not y.is_inference()


@both
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(name, clone):
    layer, x = pair(name, 40)[0], torch.randn(3, 40)
    expected, twin = layer(x), clone(layer)
    torch.nn.init.zeros_(layer.weight)
    assert type(twin) is type(layer)
    assert torch.equal(twin(x), expected)


@both
def test_pruned_weights_and_functional_call(name):
    from torch.nn.utils import prune

    layers, x = pair(name, 40), torch.randn(3, 40)
    other = {"weight": torch.randn(40)}
    assert_close(*(torch.func.functional_call(layer, other, x) for layer in layers))
    assert_close(*(prune.l1_unstructured(layer, "weight", 0.5)(x) for layer in layers))


@both
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("kind", ["strided", "jagged", "gaps"])
def test_nested_tensors_even_where_torch_takes_none(name, affine, kind):
    ours, theirs = pair(name, 40, elementwise_affine=affine)
    rows = torch.randn(8, 40, requires_grad=True)
    parts = [rows[:2], rows[3:]]
    if kind == "gaps":
        offsets, lengths = torch.tensor([0, 3, 8]), torch.tensor([2, 5])
        x = torch.nested.nested_tensor_from_jagged(rows, offsets, lengths)
    else:
        x = torch.nested.as_nested_tensor(parts, layout=getattr(torch, kind))
    outcomes = [
        (*ys, *torch.autograd.grad(sum(y.sin().sum() for y in ys), rows, retain_graph=True))
        for ys in (ours(x).unbind(), list(map(theirs, parts)))
    ]
    assert_close(*outcomes)


@both
@pytest.mark.parametrize(
    "context", [nullcontext, lambda: torch.device("cpu"), torch.autograd.forward_ad.dual_level]
)
@pytest.mark.parametrize("shape", [(40,), (3, 40)])
def test_plain_calls_have_the_bits_of_the_functions(name, context, shape):
    layer = pair(name, shape, eps=1e-5)[0]
    function = normops.layer_norm if name == "LayerNorm" else normops.rms_norm
    x = (1e5 + torch.randn(2, 3, 40)).requires_grad_()
    inputs, dy = (x, *layer.parameters()), torch.randn(2, 3, 40)
    y = function(*inputs, eps=1e-5, ndims=len(shape))
    expected = y, torch.autograd.grad(y, inputs, dy)
    for _ in range(3):
        with context():
            y = layer(x)
            assert_close((y, torch.autograd.grad(y, inputs, dy)), expected, rtol=0, atol=0)


def test_a_device_without_kernels_gets_torchs(monkeypatch):
    monkeypatch.setattr("normops.pytorch.layers._devices", {})
    monkeypatch.setattr("normops.pytorch.layers._plans", {})
    monkeypatch.setattr(normops.registry.get("numba"), "requires", {"not_installed": "remedy"})
    (ours, theirs), x = pair("LayerNorm", 40), 1e5 + torch.randn(3, 40)
    assert torch.equal(ours(x), theirs(x))


def test_rows_left_to_numpy_leave_every_storage_resizable(monkeypatch):
    from normops.kernels.numba import deferred

    calls, complete = [], deferred.complete
    monkeypatch.setattr(deferred, "complete", lambda *call: calls.append(complete(*call)))
    layer, x = pair("LayerNorm", 40, eps=1e30)[0], (1e-42 * torch.randn(3, 40)).requires_grad_()
    y = layer(x)
    y.backward(torch.full_like(y, 1e-42))
    assert calls
    assert_close(y, layer.bias.expand(3, 40))
    assert all(t.untyped_storage().resizable() for t in (x, y, x.grad, *layer.parameters()))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_data_loader_workers():
    code = """
        import torch, normops
        layer, x = normops.nn.LayerNorm(1024).requires_grad_(False), torch.randn(6, 512, 1024)
        expected = layer(x)  # Starts the threads that a forked child loses.
        loader = torch.utils.data.DataLoader(
            x, None, num_workers=2, collate_fn=layer, multiprocessing_context="fork", timeout=60
        )
        print(torch.equal(torch.stack(list(loader)), expected))
    """
    assert run_python(code) == "True"
