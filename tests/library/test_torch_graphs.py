"""Compilers and tracers record the custom operators, and eager calls never use them."""

import io

import numpy as np
import pytest
from library_cases import EPS, FORWARD, call, on, op_id, operands_for, run_python

import normops
from normops.ops import OPS

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


def model():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(normops.nn.LayerNorm(40), normops.nn.RMSNorm((3, 40)))
    for parameter in layers.parameters():
        torch.nn.init.normal_(parameter)
    return layers


def outcome(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize("op", OPS.values(), ids=op_id)
def test_opcheck(op):
    from normops import custom_ops  # noqa: F401

    given = on("torch", operands_for(op, ndims=2))
    for tensor in given.values():
        tensor.requires_grad_(op.direction == "forward")
    arguments = (op.name, *map(given.get, op.slots), EPS, 2, None)
    for name in (op.direction, f"{op.direction}_kernel"):
        report = torch.library.opcheck(getattr(torch.ops.normops, name).default, arguments)
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", FORWARD, ids=op_id)
def test_compiled_functions_give_the_bits_of_eager_ones(op):
    given = {name: a.requires_grad_() for name, a in on("torch", operands_for(op)).items()}

    def function(given):
        return call(op, given)

    def everything(function):
        results = function(given)
        loss = sum(result.square().sum() for result in results)
        return *results, *torch.autograd.grad(loss, list(given.values()))

    torch.testing.assert_close(everything(compiled(function)), everything(function), rtol=0, atol=0)


def test_modules_compile_once_for_any_batch():
    layers = model()
    fast = compiled(layers, dynamic=True)
    for batch, stance in [(2, "default"), (5, "fail_on_recompile")]:
        x = torch.randn(batch, 3, 40)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(outcome(fast, x), outcome(layers, x), rtol=0, atol=0)


def test_the_first_call_of_a_process_may_be_compiled_by_inductor():
    code = """
        import sys, torch, normops
        print("normops.nn" in sys.modules)
        x = torch.randn(40, 3, requires_grad=True)
        y = torch.compile(lambda x: normops.layer_norm(x.t(), eps=1e-5), fullgraph=True)(x)
        expected = torch.layer_norm(x.t(), (40,))
        gradients = [torch.autograd.grad(r.exp().sum(), x)[0] for r in (y, expected)]
        print(torch.allclose(y, expected, atol=1e-5), torch.allclose(*gradients, atol=1e-5))
    """
    assert run_python(code) == "False\nTrue True"


def test_compiled_backward_function_with_out():
    op, out = OPS["add_layer_norm", "backward"], torch.empty(2, 3, 40)
    given = on("torch", operands_for(op))
    results = compiled(lambda: call(op, given, out=out))()
    torch.testing.assert_close((out, *results[1:]), call(op, given), rtol=0, atol=0)


def test_lists_and_arrays_break_the_graph_and_stay_right():
    def function(x):
        return normops.layer_norm(x * 2, [3.0] * 40, backend="numpy")

    for x in (torch.randn(3, 40), np.random.default_rng(0).standard_normal((3, 40))):
        np.testing.assert_array_equal(compiled(function, fullgraph=False)(x), function(x))


def jit_trace(layers, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(layers, x), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def export(layers, x):
    return torch.export.export(layers, (x,)).module()


def make_fx(function, x):
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor.make_fx(lambda x: function(x))(x)


@pytest.mark.parametrize("trace", [jit_trace, export, make_fx])
@pytest.mark.parametrize("grad", [False, True])
def test_a_trace_follows_new_input(trace, grad):
    layers, x, other = model(), torch.randn(2, 3, 40), torch.randn(2, 3, 40)
    layers(x), layers(x)  # With a plan in the cache.
    with torch.set_grad_enabled(grad):
        traced = trace(layers, x)
    torch.testing.assert_close(outcome(traced, other), outcome(layers, other))


def test_a_trace_records_the_backward_pass():
    layers, x, other = model(), torch.randn(2, 3, 40), torch.randn(2, 3, 40)
    outcome(layers, x), outcome(layers, x)
    traced = make_fx(lambda x: outcome(layers, x), x)
    torch.testing.assert_close(traced(other), outcome(layers, other))


def test_forward_mode_raises_in_a_graph_too():
    layers, x = model().requires_grad_(False), torch.randn(2, 3, 40)
    with pytest.raises(normops.UnsupportedError, match="no forward-mode derivative"):
        torch.func.jvp(export(layers, x), (x,), (x,))


def test_script_and_symbolic_tracing_raise():
    with pytest.raises(torch.fx.proxy.TraceError):
        torch.fx.symbolic_trace(model())
    with pytest.raises((RuntimeError, torch.jit.frontend.NotSupportedError)):
        torch.jit.script(model())


def test_meta_tensors_give_shapes():
    y, dx = outcome(model().to("meta"), torch.empty(2, 3, 40, device="meta"))
    assert (y.shape, dx.shape, y.is_meta) == ((2, 3, 40), (2, 3, 40), True)


def test_eager_calls_use_no_operator():
    with torch.profiler.profile() as profile, torch.device("cpu"):
        outcome(model(), torch.randn(2, 3, 40))
    names = {event.name for event in profile.events()}
    assert "aten::sum" in names
    assert not [name for name in names if "normops::" in name or "layer_norm" in name]
