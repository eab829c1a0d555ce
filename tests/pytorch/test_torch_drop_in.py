"""Each use of a layer has the same outcome before and after `patch`, be it a result or an error."""

import copy
import io
import itertools
from contextlib import nullcontext

import numpy as np
import pytest

import normops

torch = pytest.importorskip("torch")
nn, func, grad = torch.nn, torch.func, torch.autograd.grad
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)
USES = []


class OwnLayerNorm(nn.LayerNorm):
    pass


class Marked(torch.Tensor):
    pass


def use(function):
    USES.append(function)
    return function


def rows(*shape):
    return torch.randn(shape or (3, 4, 16), requires_grad=True)


def trained(layer, x):
    y = layer(x)
    return y, grad(y.sin().sum(), (x, *layer.parameters()))


def attempt(function, *arguments):
    """The result with its strides, or the type of the error."""
    try:
        y = function(*arguments)
    except Exception as error:
        return facts(type(error))
    return y, y.stride()


def facts(*values):
    """Anything with a stable repr, in a form that `assert_close` compares."""
    return torch.tensor(list(repr(values).encode())) * 1000


@use
def second_derivatives(make):
    layer, x = make(16), rows()
    inputs = x, layer.weight
    first = grad(layer(x).sin().sum(), inputs, create_graph=True)
    second = grad(sum(g.square().mean() for g in first), inputs, create_graph=True)
    return first, second, torch.autograd.gradgradcheck(make(3).double(), rows(2, 3).double())


@use
def forward_mode(make):
    from torch.autograd import forward_ad

    layer, x = make((4, 16)), rows()
    y = layer(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        weight = forward_ad.make_dual(layer.weight, x[0])
        results = layer(dual), func.functional_call(layer, {"weight": weight}, x), *grad(y, x, dual)
        return [forward_ad.unpack_dual(result).tangent for result in results]


@use
def transforms(make):
    layer, x = make(16), rows(2, 16)
    plain = func.vmap, func.jacrev, func.jacfwd, func.functionalize
    scalar = func.grad, func.hessian
    return (
        [transform(layer)(x) for transform in plain],
        [transform(lambda x: layer(x).sin().sum())(x) for transform in scalar],
        func.vmap(lambda scale: scale * layer(x))(x),
    )


@use
def ensemble(make):
    layers, x = [make(16) for _ in range(3)], rows()
    parameters, _ = func.stack_module_state(layers)
    return func.vmap(lambda p: func.functional_call(layers[0], p, x))(parameters)


@use
def batched_gradients(make):
    layer, x, dys = make((4, 16)), rows(), torch.randn(5, 3, 4, 16)
    y, inputs = layer(x), (x, layer.weight)
    return (
        grad(y, inputs, dys, retain_graph=True, is_grads_batched=True),
        func.vmap(lambda dy: grad(y, inputs, dy, retain_graph=True))(dys),
        torch.autograd.functional.hessian(lambda x: layer(x).sin().sum(), x[0], vectorize=True),
    )


@use
def gradients_that_autograd_makes(make):
    layer, x = make(16), rows(4, 16)
    losses = [
        lambda y: y.sum(),
        lambda y: y.sgn().sum(),
        lambda y: torch.complex(x, y).conj().exp().real.mean(),
        lambda y: y._neg_view().sin().sum(),
    ]
    return [grad(loss(layer(x)), (x, layer.weight)) for loss in losses]


@use
def odd_inputs(make):
    layer, x = make(16), rows(4, 16)
    odd = [x._neg_view(), torch._efficientzerotensor(4, 16), x[:0], x.to_sparse(), x.to_mkldnn()]
    others = [x.detach().numpy(), x.tolist(), None, x[0, 0], x[:, :15], x.T]
    return [attempt(layer, each) for each in (x, x, x, *odd, *others)]


@use
def wrong_shapes(make):
    layers = [make((4, 16), elementwise_affine=affine) for affine in (False, True)]
    layers += [make(()), make(0), make(16)]
    layers[-1].weight = nn.Parameter(torch.ones(1, 16))
    shapes = [(4, 16), (16,), (16, 4), (5, 16), (3, 0), ()]
    return [attempt(layer, torch.randn(shape)) for layer in layers for shape in shapes]


@use
def dtypes(make):
    floats = [torch.float32, torch.float64, torch.bfloat16]
    kinds = [*floats, torch.int64, torch.complex64, torch.float8_e4m3fn]
    outcomes = []
    for of_x, of_weight, autocast in itertools.product(kinds, floats, (False, True)):
        with torch.autocast("cpu", enabled=autocast):
            y = attempt(make(16).to(of_weight), torch.randn(3, 16).to(of_x))
        outcomes.append(facts(y[0].dtype) if isinstance(y, tuple) else y)
    return outcomes


@use
def odd_eps(make):
    odd = [0, 1, -1e-3, np.inf, np.nan, np.float32(0.5), torch.tensor(0.5), None, "1", 1j]
    return [attempt(make(16, eps=eps), rows()) for eps in odd for _ in range(2)]


@use
def strides(make):
    x = rows(2, 3, 4, 16)
    views = x.transpose(1, 2), x.contiguous(memory_format=torch.channels_last), x[:1].expand_as(x)
    return [attempt(make(16), view) for view in views for _ in range(2)]


@use
def keyword(make):
    layer = make(16)
    return layer(**{"input" if isinstance(layer, nn.LayerNorm) else "x": rows()})


@use
def weights_kept_elsewhere(make):
    from torch.nn.utils import parametrizations, prune

    layers = [make(16) for _ in range(5)]
    vars(layers[0])["weight"] = torch.randn(16)
    del layers[1].weight
    layers[1].register_buffer("weight", torch.randn(16))
    prune.l1_unstructured(layers[2], "weight", 0.5)
    parametrizations.weight_norm(layers[3], dim=None)
    nn.utils.weight_norm(layers[4], dim=None)
    return [layer(rows()) for layer in layers]


@use
def results_and_gradients_are_ordinary(make):
    outcomes = []
    for shape, x in [(16, rows()), ((4, 16), rows()), (512, rows(2048, 512))]:
        layer = make(shape)
        layer(x).relu_().mean().backward()
        with torch.no_grad():
            unrecorded = layer(x)
        for tensor in (layer(x), unrecorded, x.grad, layer.weight.grad):
            outcomes += [tensor.clone(), facts(tensor._is_view())]
            tensor.detach_().resize_(2 * tensor.numel()).untyped_storage().resize_(0)
        outcomes.append(layer(x).detach().share_memory_())
    return outcomes


@use
def subclasses_of_tensor(make):
    layer, x = make(16), rows()
    results = [layer(x.as_subclass(Marked))]
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Marked))
    results.append(layer(x))
    return results, facts(*map(type, results))


@use
def modes_see_the_layer(make):
    from torch.utils._python_dispatch import TorchDispatchMode

    layer, x, seen = make(16), rows(), []

    def watch(self, function, types, args=(), kwargs=None):
        seen.append(function.__name__)
        return function(*args, **kwargs or {})

    layer(x), layer(x)
    for base, method in [
        (torch.overrides.TorchFunctionMode, "__torch_function__"),
        (TorchDispatchMode, "__torch_dispatch__"),
    ]:
        with type("Watching", (base,), {method: watch})():
            y = layer(x)
    return y, facts(seen)


@use
def checkpoints(make):
    from torch.utils.checkpoint import checkpoint
    from torch.utils.flop_counter import FlopCounterMode

    layer, x, outcomes = make(16), rows(), []
    contexts = nullcontext, lambda: FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu
    for forward, backward in itertools.product(contexts, repeat=2):
        with forward():
            loss = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False).sum()
        with backward():
            loss.backward()
        outcomes.append(x.grad.clone())
    return outcomes


@use
def hooks(make):
    layer, seen = make(16), []
    layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    layer.register_forward_hook(lambda _, inputs, y: y.mul_(3))
    layer.register_full_backward_hook(lambda _, dx, dy: seen.append((dx, dy)))
    return trained(layer, rows()), seen


@use
def saved_whole(make):
    file = io.BytesIO()
    torch.save(make(16), file)
    return copy.deepcopy(torch.load(io.BytesIO(file.getvalue()), weights_only=False))(rows())


@use
def fx(make):
    model, x = nn.Sequential(make(16)), rows()
    graphs = [torch.fx.symbolic_trace(root) for root in (model, model[0])]
    nodes = [(node.op, node.name) for graph in graphs for node in graph.graph.nodes]
    return [graph(x) for graph in graphs], facts(nodes)


@use
def torchscript(make):
    model, x = nn.Sequential(make((4, 16)), make(16, elementwise_affine=False)).eval(), rows()
    model(x), model(x)
    graphs = [torch.jit.script(model), torch.jit.trace(model, x)]
    return [graph(rows(2, 5, 4, 16)) for graph in (*graphs, *map(torch.jit.freeze, graphs))]


@use
def compiled(make):
    torch.compiler.reset()
    layer, x = make(16), rows(2, 3, 4, 16)
    functions = layer, func.vmap(lambda x: layer(x)), func.grad(lambda x: layer(x).sin().sum())
    whole, *others = (torch.compile(f, backend="aot_eager", fullgraph=True) for f in functions)
    last = x.contiguous(memory_format=torch.channels_last)
    return trained(whole, x), whole(last).stride(), [other(x) for other in others]


@use
def jagged(make):
    x = torch.nested.nested_tensor([torch.randn(n, 4, 16) for n in (3, 5)], layout=torch.jagged)
    return [(view + make(16)(view)).unbind() for view in (x, x.transpose(1, 2))]


def quantizable(make):
    from torch.ao import quantization

    layers = quantization.QuantStub(), make(16), nn.Linear(16, 16), quantization.DeQuantStub()
    return nn.Sequential(*layers).eval()


@use
def eager_quantization(make):
    from torch.ao import quantization

    model, x = quantizable(make), rows()
    dynamic = quantization.quantize_dynamic(model)
    model.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(model)
    prepared(x)
    return dynamic(x), attempt(quantization.convert(prepared), x)


@use
def fx_quantization(make):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    x, mapping = rows(), get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = quantize_fx.prepare_fx(quantizable(make), mapping, (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)(x)


def maker(kind, patched):
    def make(*arguments, **options):
        layer = kind(*arguments, **options)
        for parameter in layer.parameters():
            nn.init.normal_(parameter)
        assert not patched or normops.nn.patch(layer) == 1
        return layer

    return make


def compare(use, kind, *arguments):
    outcomes = []
    for patched in (True, False):
        torch.manual_seed(0)
        outcomes.append(use(maker(kind, patched), *arguments))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4, equal_nan=True)


kinds = pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm, OwnLayerNorm])


@kinds
@pytest.mark.parametrize("use", USES)
def test_the_outcome_is_torchs(use, kind):
    compare(use, kind)


@pytest.fixture(scope="module")
def mesh():
    """One process, which needs no peers."""
    from torch import distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def sequence_parallel(make, mesh):
    from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

    layer, x = parallelize_module(make(16), mesh, SequenceParallel()), rows()
    y = layer(x)
    y.to_local().sin().sum().backward()
    return y.to_local(), facts(y.placements), x.grad, layer.weight.grad.to_local()


def fully_sharded(make, mesh):
    from torch.distributed.fsdp import fully_shard

    model, x = nn.Sequential(make((4, 16)), make(16)), rows()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    y = model(x).relu_()
    y.sin().sum().backward()
    return y, x.grad, [parameter.grad.to_local() for parameter in model.parameters()]


def data_parallel(make, mesh):
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    model, x = nn.parallel.DistributedDataParallel(make(16), gradient_as_bucket_view=True), rows()
    model.register_comm_hook(None, noop_hook)
    for _ in range(3):
        model(x).sin().sum().backward()
    return x.grad, model.module.weight.grad


@kinds
@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed")
@pytest.mark.parametrize("use", [sequence_parallel, fully_sharded, data_parallel])
def test_the_distributed_outcome_is_torchs(use, kind, mesh):
    compare(use, kind, mesh)


def test_per_sample_gradients():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    x, found = torch.randn(4, 3, 16), []
    for layer in (torch.nn.LayerNorm(16), normops.nn.LayerNorm(16)):
        call_for_per_sample_grads(layer)(x).square().sum().backward()
        found.append(layer.weight.grad_sample)
    torch.testing.assert_close(*found)
