"""The cupy backend on a real GPU, through CuPy arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_support import assert_tight, call, cupy, needs_gpu, operands, to_gpu, to_host

import normops
from normbench.cases import corpus
from normbench.cases.inputs import Placed
from normops.arrays import DTYPES, frameworks
from normops.operations import OPS

pytestmark = needs_gpu
each_op = pytest.mark.parametrize("op", OPS.values(), ids=lambda op: f"{op.name}-{op.direction}")
FORWARD, BACKWARD = OPS["layer_norm", "forward"], OPS["add_layer_norm", "backward"]


def placed_on_gpu(placed):
    arrays = frameworks.get("cupy")
    return arrays.view(arrays.from_numpy(placed.buffer, "cuda"), placed.layout, placed.offset)


@pytest.mark.parametrize("dtype", DTYPES)
@each_op
def test_corpus(op, dtype):
    for kind in corpus.select(()):
        for case in corpus.cases(kind, op, dtype, 1e-5, 0, "cuda"):
            for step in case.steps:
                own = step.for_kernel
                given = {name: placed_on_gpu(placed) for name, placed in own.operands.items()}
                results = call(own.op, given, own.eps)
                assert_tight(own.op, own.arrays, results, own.eps, f"{kind.name}, {case}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each_op
def test_each_path_under_a_sanitizer(op, dtype):
    """Without a pool, each array is an allocation of its own, whose ends a sanitizer knows."""
    with cupy.cuda.using_allocator(None):
        for shape in [(2, 70, 64), (2, 5, 777), (2, 9, 4096), (1, 2, 40_000)]:
            host = operands(op, shape, dtype)
            host["x"][0, 1] += 100
            host["x"][-1, 0] *= 1e30
            assert_tight(op, host, call(op, to_gpu(host)))


@pytest.mark.parametrize("shape", [(20_000, 128), (4000, 1024), (300, 8192), (1500, 1001)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_full_gpu_gives_tight_gradients_and_the_same_bits_each_time(dtype, shape):
    host = operands(BACKWARD, shape, dtype)
    given = to_gpu(host)
    first = call(BACKWARD, given)
    assert_tight(BACKWARD, host, first)
    expected = [to_host(result).tobytes() for result in first]
    for _ in range(10):
        assert [to_host(result).tobytes() for result in call(BACKWARD, given)] == expected


@pytest.mark.parametrize("width", [64, 768, 8192])
@each_op
def test_a_row_has_the_same_bits_alone_and_misaligned(op, width):
    host = operands(op, (33, width), "float32")
    expected = to_host(call(op, to_gpu(host))[0])[5:6]
    alone = {name: a[5:6] if a.ndim == 2 else a for name, a in host.items()}
    given = {name: placed_on_gpu(Placed.of(a, skew=1)) for name, a in alone.items()}
    assert to_host(call(op, given)[0]).tobytes() == expected.tobytes()


@pytest.mark.parametrize("op", [FORWARD, BACKWARD], ids=["forward", "backward"])
def test_a_call_queues_behind_its_stream_and_does_not_wait(op):
    host = operands(op, (64, 768), "float32")
    given = to_gpu(host)
    x = given["x"].copy()
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin(long long cycles) '
        "{ for (long long start = clock64(); clock64() - start < cycles;) {} }",
        "spin",
    )
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for cycles in (1, 10**9):  # The first round compiles, loads and allocates.
            results = None
            given["x"].fill(0)
            stream.synchronize()
            spin((1,), (1,), (np.int64(cycles),))
            given["x"][...] = x
            results = call(op, given)
        assert not stream.done
        assert_tight(op, host, results)


@pytest.mark.parametrize(
    "op",
    [op for op in OPS.values() if op.direction == "forward" or not op.step],
    ids=lambda op: f"{op.name}-{op.direction}",
)
def test_a_graph_replays_on_new_values(op):
    given = to_gpu(operands(op, (300, 768), "float32"))
    call(op, given)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        results = call(op, given)
        graph = stream.end_capture()
        for seed in (1, 2):
            host = operands(op, (300, 768), "float32", seed)
            for name, array in host.items():
                given[name].set(array)
            graph.launch(stream)
            assert_tight(op, host, results)


def test_a_new_thread_needs_no_set_up():
    host = operands(FORWARD, (8, 768), "float16")
    given = to_gpu(host)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: call(FORWARD, given), range(16)):
            cupy.cuda.Device().synchronize()
            assert_tight(FORWARD, host, results)


def test_another_device_than_the_current_one():
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    host = operands(BACKWARD, (40, 768), "float32")
    results = call(BACKWARD, to_gpu(host, "cuda:1"))
    assert cupy.cuda.runtime.getDevice() == 0
    assert {result.device.id for result in results} == {1}
    assert_tight(BACKWARD, host, results)


def test_subnormal_parameters_survive_a_change_of_dtype():
    host = operands(BACKWARD, (4, 64), "float64")
    host["gamma"] = (host["gamma"] * 1e-40).astype(np.float32)
    host["dy"], host["dresidual"] = host["dy"] * 1e-40, np.zeros((4, 64))
    assert_tight(BACKWARD, host, call(BACKWARD, to_gpu(host)))


def test_more_elements_than_32_bits_count():
    rows, width = 2**22 + 8, 1024
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.runtime.memGetInfo()[0] < 5 * rows * width:
        pytest.skip("needs 22 GB of GPU memory")
    x, host = cupy.zeros((rows, width), np.float16), operands(FORWARD, (8, width), "float16")
    x[-8:] = cupy.asarray(host["x"])
    assert_tight(FORWARD, {"x": host["x"]}, [normops.layer_norm(x, eps=1e-5)[-8:]])
