"""Tensors whose memory does not simply hold their values are never misread."""

import pytest

import normops
from library_cases import FORWARD, UNQUANTIZED, call, on, op_id, operands_for
from normops.arrays import keys

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close
every_op = pytest.mark.parametrize("op", UNQUANTIZED, ids=op_id)
backends = pytest.mark.parametrize("backend", [None, "numpy", "torch"])


class Marked(torch.Tensor):
    pass


def wrapped(tensor):
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(tensor, tensor.clone())


def escaped(tensor):
    kept = []
    torch.func.grad(lambda inner: kept.append(inner) or inner.sum())(tensor)
    return kept[0]


DISGUISES = {
    "negated": lambda t: (-t)._neg_view(),
    "imaginary": lambda t: torch.complex(t, -t).conj().imag,
    "functional": torch._to_functional_tensor,
    "escaped": escaped,
    "subclass": lambda t: t.as_subclass(Marked),
    "wrapped": wrapped,
    "mkldnn": torch.Tensor.to_mkldnn,
}


def values(tensor):
    if torch._is_functional_tensor(tensor):
        torch._sync(tensor)
        return torch._from_functional_tensor(tensor)
    return getattr(tensor, "a", tensor)


@pytest.fixture(params=["compiled key", "python key"])
def _either_key(request, monkeypatch):
    if request.param == "python key":
        monkeypatch.setattr(keys, "fingerprint", keys.signature)
        monkeypatch.setattr("normops.runtime.builtins.fingerprinter", lambda _: keys.signature)


@every_op
@backends
@pytest.mark.usefixtures("_either_key")
def test_each_operand_may_be_in_disguise(op, backend):
    given = on("torch", operands_for(op))
    for _ in range(2):  # With a plan in the cache.
        expected = call(op, given, backend=backend)
    for name, tensor in given.items():
        for disguise in DISGUISES.values():
            results = call(op, {**given, name: disguise(tensor)}, backend=backend)
            assert_close(tuple(map(values, results)), expected, rtol=1e-5, atol=1e-5)
        zeros = torch._efficientzerotensor(2, *tensor.shape)[1]
        assert_close(*(call(op, {**given, name: z}, backend=backend) for z in (zeros, 0 * tensor)))


@every_op
@backends
@pytest.mark.parametrize("disguise", ["negated", "imaginary", "subclass", "wrapped"])
def test_out_may_be_in_disguise(op, backend, disguise):
    given = on("torch", operands_for(op))
    for _ in range(2):
        expected = call(op, given, backend=backend, out=torch.empty(2, 3, 40))[0]
    out = DISGUISES[disguise](torch.zeros(2, 3, 40))
    assert call(op, given, backend=backend, out=out)[0] is out
    assert torch.equal(values(out), expected)


def test_a_zero_tensor_is_not_written():
    with pytest.raises(RuntimeError, match="immutable"):
        normops.layer_norm(torch.ones(3, 40), out=torch._efficientzerotensor(3, 40))


def cut_short(tensor, size):
    """A copy that starts inside its storage, of which `size` bytes are left."""
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(size % (2 * tensor.nbytes))
    return view


@every_op
@backends
@pytest.mark.parametrize("size", [0, -1])
@pytest.mark.usefixtures("_either_key")
def test_freed_and_shrunk_storage_is_refused(op, backend, size):
    given = {**on("torch", operands_for(op)), "out": torch.empty(2, 3, 40)}
    for _ in range(2):
        call(op, given, backend=backend)
    for name, tensor in given.items():
        with pytest.raises(normops.UnsupportedError, match=f"^{name} has no memory of its own"):
            call(op, {**given, name: cut_short(tensor, size)}, backend=backend)


@pytest.mark.parametrize("size", [0, -1])
def test_a_module_refuses_a_freed_weight_in_both_directions(size):
    layer, x = normops.nn.LayerNorm(40), torch.ones(3, 40)
    for _ in range(3):
        layer(x).sum().backward()
    y = layer(x)
    layer.weight.untyped_storage().resize_(size % 160)
    for use in (lambda: layer(x), y.sum().backward):
        with pytest.raises(RuntimeError, match="gamma has no memory of its own"):
            use()


@pytest.mark.parametrize("op", FORWARD, ids=op_id)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "disguise",
    [
        *(DISGUISES[name] for name in ("negated", "imaginary", "subclass", "wrapped")),
        torch.Tensor.to_sparse,
    ],
)
def test_gradients_may_be_in_disguise(op, create_graph, disguise):
    given = {name: a.requires_grad_() for name, a in on("torch", operands_for(op)).items()}
    results, inputs = call(op, given), list(given.values())
    incoming = [result.detach().cos() for result in results]
    expected, found = (
        torch.autograd.grad(results, inputs, gradients, True, create_graph)
        for gradients in (incoming, list(map(disguise, incoming)))
    )
    assert_close([values(g).as_subclass(torch.Tensor) for g in found], expected)


@backends
def test_fake_tensors_give_shapes(backend):
    from torch._subclasses import FakeTensorMode

    x = torch.ones(3, 40)
    for _ in range(2):
        normops.layer_norm(x, backend=backend)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    results = [normops.layer_norm(mode.from_tensor(x), backend=backend)]
    with mode:
        results.append(normops.layer_norm(x, backend=backend))
    assert [(type(y).__name__, y.shape) for y in results] == [("FakeTensor", x.shape)] * 2


@pytest.mark.parametrize("by_name", [False, True])
def test_the_kernels_run_under_a_mode(by_name):
    from torch.utils.flop_counter import FlopCounterMode

    op, backend = FORWARD[0], "numba" if by_name else normops.registry.get("numba")
    given = on("torch", operands_for(op))
    with FlopCounterMode(display=False):
        results = call(op, given, backend=backend)
    assert_close(results, call(op, given), rtol=0, atol=0)


def test_a_shrunk_out_is_refused_under_a_mode_too():
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.ones(3, 40)
    out = cut_short(x, -1)
    with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="out has no memory"):
        normops.layer_norm(x, out=out)
