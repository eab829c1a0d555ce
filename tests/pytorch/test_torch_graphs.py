"""Compilers and tracers record the custom operators, and eager calls never use them."""

import io
from pathlib import Path

import numpy as np
import pytest

import normops
from library_cases import EPS, FORWARD, call, normal, on, op_id, operands_for, run_python
from normops.operations import OPS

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


class Functions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gamma = torch.nn.Parameter(torch.randn(3, 40))

    def forward(self, x):
        return normops.rms_norm(normops.layer_norm(x, eps=EPS), self.gamma, EPS, ndims=2)


def outcome(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize("op", OPS.values(), ids=op_id)
def test_opcheck(op):
    from normops import custom_ops  # noqa: F401

    op = op.given(ndims=2, to="int8")
    given = on("torch", operands_for(op, ndims=op.ndims))
    for tensor in given.values():
        tensor.requires_grad_(op.differentiable)
    arguments = (*map(given.get, op.inputs), EPS, *op.values, None)
    operator = op.name + "_backward" * (op.direction == "backward")
    for name in (operator, f"{operator}_kernel"):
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
@pytest.mark.parametrize("make", [model, Functions])
@pytest.mark.parametrize("grad", [False, True])
def test_a_trace_follows_new_input(trace, make, grad):
    layers, x = make(), torch.randn(2, 3, 40)
    other = torch.randn(5 if trace is jit_trace else 2, 3, 40)
    layers(x), layers(x)  # With a plan in the cache.
    with torch.set_grad_enabled(grad):
        traced = trace(layers, x)
    torch.testing.assert_close(outcome(traced, other), outcome(layers, other), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 3, 40), (0, 3, 40)])
@pytest.mark.parametrize("backend", [None, "numpy", "torch"])
def test_a_trace_keeps_no_shape_that_was_seen_before(shape, backend):
    def function(x):
        return normops.layer_norm(x, ndims=2, backend=backend)

    x, other = torch.randn(shape), torch.randn(4, 2, 3, 40)
    function(x), function(x)
    torch.testing.assert_close(torch.jit.trace(function, x)(other), function(other))


@pytest.mark.parametrize("make", [model, Functions])
def test_a_trace_records_the_backward_pass(make):
    layers, x, other = make(), torch.randn(2, 3, 40), torch.randn(2, 3, 40)
    outcome(layers, x), outcome(layers, x)
    traced = make_fx(lambda x: outcome(layers, x), x)
    torch.testing.assert_close(traced(other), outcome(layers, other), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
        lambda f: lambda x: torch.vmap(f)(torch.stack([x, -x])),
        lambda f: torch.func.grad(lambda x: f(x).sin().sum()),
    ],
)
def test_transforms_see_through_the_operators(transform):
    layers, x = Functions().requires_grad_(False), torch.randn(2, 3, 40)
    expected = transform(layers)(x)
    torch.testing.assert_close(transform(export(layers, x))(x), expected)
    torch.testing.assert_close(compiled(transform(layers))(x), expected)


def test_a_saved_graph_loads_and_runs():
    """The file is from normops 0.1.0: `jit.trace` of the two calls below."""
    from normops import custom_ops  # noqa: F401

    graph = torch.jit.load(Path(__file__).parent / "saved" / "traced.pt")
    x, gamma = (torch.from_numpy(normal(shape)) for shape in ((5, 8), 8))
    y = normops.layer_norm(x, gamma, None, 1e-5)
    expected = y, *normops.rms_norm_backward(y, x, gamma, 1e-5)
    torch.testing.assert_close(graph(x, gamma), expected, rtol=0, atol=0)


def test_saved_modules_load_without_normops(tmp_path):
    layers, x = model(), torch.randn(2, 3, 40)
    torch.save((x, layers(x)), tmp_path / "expected")
    torch.jit.save(torch.jit.trace(layers, x), tmp_path / "traced")
    torch.jit.save(torch.jit.script(layers), tmp_path / "scripted")
    torch.export.save(torch.export.export(layers, (x,), strict=True), tmp_path / "exported.pt2")
    code = """
        import sys, torch
        sys.modules["normops"] = None
        x, y = torch.load("expected")
        graphs = [torch.jit.load("traced"), torch.jit.load("scripted")]
        graphs.append(torch.export.load("exported.pt2").module())
        print([torch.allclose(graph(x), y, atol=1e-5) for graph in graphs])
    """
    assert run_python(code, cwd=tmp_path) == "[True, True, True]"


def test_modules_export_to_onnx():
    pytest.importorskip("onnx")
    runtime, file = pytest.importorskip("onnxruntime"), io.BytesIO()
    layer, x = model()[0], torch.randn(2, 3, 40)
    torch.onnx.export(layer, (x,), file, input_names=["x"], dynamo=False)
    (y,) = runtime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), layer(x))


@pytest.mark.parametrize("make", [model, Functions])
def test_meta_tensors_give_shapes(make):
    y, dx = outcome(make().to("meta"), torch.empty(2, 3, 40, device="meta"))
    assert (y.shape, dx.shape, y.is_meta) == ((2, 3, 40), (2, 3, 40), True)


def test_eager_calls_use_no_operator():
    with torch.profiler.profile() as profile, torch.device("cpu"):
        outcome(model(), torch.randn(2, 3, 40))
    names = {event.name for event in profile.events()}
    assert "aten::sum" in names
    assert not [name for name in names if "normops::" in name or "layer_norm" in name]
