"""The cupy backend on a real GPU, through torch tensors."""

import pytest
from gpu_support import assert_tight, call, cupy, needs_gpu, operands, to_gpu, to_host

import normops
from normops.arrays import DTYPES, frameworks
from normops.operations import OPS

torch = pytest.importorskip("torch")
pytestmark = [
    needs_gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA in torch"),
]
each_op = pytest.mark.parametrize("op", OPS.values(), ids=lambda op: f"{op.name}-{op.direction}")
FORWARD, BACKWARD = OPS["layer_norm", "forward"], OPS["layer_norm", "backward"]


def tensors(host, device="cuda"):
    return to_gpu(host, device, "torch")


@pytest.mark.parametrize("dtype", DTYPES)
@each_op
def test_tensors_in_and_out(op, dtype):
    host = operands(op, (3, 50, 768), dtype)
    results = call(op, tensors(host))
    assert all(isinstance(result, torch.Tensor) and result.is_cuda for result in results)
    assert_tight(op, host, results)


def test_a_slice_is_not_copied():
    x = torch.randn(64, 16, 3, 8, 128, device="cuda").flatten(0, 1)[:, 0]
    normops.rms_norm(x)
    torch.cuda.reset_peak_memory_stats()
    before, y = torch.cuda.memory_allocated(), normops.rms_norm(x)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * y.nbytes
    assert torch.equal(y, normops.rms_norm(x.contiguous()))


@pytest.mark.parametrize("op", [FORWARD, BACKWARD], ids=["forward", "backward"])
def test_a_call_queues_behind_its_stream_and_does_not_wait(op):
    host = operands(op, (64, 768), "float32")
    given, stream = tensors(host), torch.cuda.Stream()
    x, work = given["x"].clone(), torch.zeros(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for products in (1, 100):  # The first round compiles, loads and allocates.
            results = None
            given["x"].zero_()
            stream.synchronize()
            for _ in range(products):
                work = work @ work
            given["x"].copy_(x)
            results = call(op, given)
        assert not stream.query()
        assert_tight(op, host, results)


@each_op
def test_a_graph_replays_on_new_values(op):
    given, graph = tensors(operands(op, (300, 768), "bfloat16")), torch.cuda.CUDAGraph()
    call(op, given)
    with torch.cuda.graph(graph):
        results = call(op, given)
    for seed in (1, 2):
        host = operands(op, (300, 768), "bfloat16", seed)
        for name, tensor in tensors(host).items():
            given[name].copy_(tensor)
        graph.replay()
        assert_tight(op, host, results)


def test_autograd():
    host = operands(BACKWARD, (40, 768), "float32")
    given = tensors(host)
    leaves = [t.requires_grad_() for t in (given["x"], given["gamma"], given["x"].new_zeros(768))]
    gradients = torch.autograd.grad(normops.layer_norm(*leaves, 1e-5), leaves, given["dy"])
    assert_tight(BACKWARD, host, gradients)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("autocast", [False, True])
def test_modules_give_torchs_dtype_and_values(name, autocast):
    torch.manual_seed(0)
    x = torch.randn(40, 768, device="cuda", dtype=torch.float16)
    layers = [getattr(nn, name)(768).to(x) for nn in (normops.nn, torch.nn)]
    with torch.autocast("cuda", enabled=autocast):
        for _ in range(3):
            torch.testing.assert_close(*(layer(x) for layer in layers))


def test_a_negated_view_is_not_misread():
    x = torch.randn(40, 768, device="cuda")
    for _ in range(2):
        expected = normops.layer_norm(-x)
    assert torch.equal(normops.layer_norm(x._neg_view()), expected)


def test_another_device_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    host = operands(BACKWARD, (40, 768), "float32")
    results = call(BACKWARD, tensors(host, "cuda:1"))
    assert torch.cuda.current_device() == 0
    assert {result.device.index for result in results} == {1}
    assert_tight(BACKWARD, host, results)


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_and_cupy_share_memory(dtype):
    ours, theirs = frameworks.get("torch"), frameworks.get("cupy")
    tensor = tensors(operands(FORWARD, (6, 40), dtype))["x"][1:, ::2]
    array = frameworks.share(tensor, ours, theirs)
    back = frameworks.share(array, theirs, ours)
    assert isinstance(array, cupy.ndarray)
    assert theirs.layout(array) == ours.layout(tensor) == ours.layout(back)
    assert array.data.ptr == tensor.data_ptr() == back.data_ptr()


def test_torchs_kernel_takes_cupy_arrays():
    host = operands(FORWARD, (6, 40), "float32")
    (y,), (expected,) = (call(FORWARD, put(host), backend="torch") for put in (to_gpu, tensors))
    assert isinstance(y, cupy.ndarray)
    assert (to_host(y) == to_host(expected)).all()
