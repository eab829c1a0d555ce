"""Threads, forks, the disk cache and other CPUs."""

import os
import platform
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import normops
from kernel_support import python
from library_cases import PLAIN
from normbench.cases.values import cast
from normbench.oracle.grading import judge
from normops.arrays import DTYPES, frameworks
from normops.functional import bind
from normops.interface import Problem
from normops.kernels.numba import bandwidth, planner
from normops.operations import OPS, unpack
from normops.runtime import builtins

RNG = np.random.default_rng(0)
X, DY = RNG.standard_normal((2, 301, 777), np.float32)


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    normops.set_num_threads(None)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_rows_bits_depend_on_neither_batch_nor_threads_nor_address(dtype):
    x, dy = cast(X + 3 * (np.arange(301) % 3 == 0)[:, None], dtype), cast(DY, dtype)

    def bits(x, dy):
        return normops.layer_norm(x).tobytes(), normops.layer_norm_backward(dy, x)[0].tobytes()

    alone = tuple(map(b"".join, zip(*map(bits, x, dy), strict=True)))
    shifted = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    shifted[...] = x
    for threads in (1, 2, 3, 7):
        normops.set_num_threads(threads)
        assert bits(x, dy) == bits(shifted, dy) == bits(np.asfortranarray(x), dy) == alone


@pytest.mark.parametrize("op", OPS.values(), ids=lambda op: f"{op.name}-{op.direction}")
@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", 1031), ("bfloat16", 777), ("float32", 64)]
)
def test_results_that_bypass_the_cache_are_tight(op, dtype, width, monkeypatch):
    monkeypatch.setattr(planner, "STREAMING_BYTES", 0)
    monkeypatch.setattr(planner, "SHARED_STREAMING_BYTES", 0)
    shape = 1, 1, 203, width
    operands = {
        name: cast(RNG.normal(size=shape[-1:] if name in ("gamma", "beta") else shape), dtype)
        for name in op.inputs
    }
    results = unpack(bind(normops.registry.get("numba"), op, operands, 1e-5)())
    assert judge(op, operands, 1e-5, results).grade == "tight"


@pytest.mark.parametrize("op", PLAIN, ids=lambda op: f"{op.name}-{op.direction}")
@pytest.mark.parametrize("streaming_bytes", [0, 1 << 30])
@pytest.mark.parametrize(
    ("dtype", "parameters", "rows"),
    [("float32", "float32", 1), ("float32", "float32", 12), ("bfloat16", "float32", 9)],
)
def test_rows_in_strips_are_tight_and_keep_their_bits(
    op, dtype, parameters, rows, streaming_bytes, monkeypatch
):
    monkeypatch.setattr(planner, "STREAMING_BYTES", streaming_bytes)
    monkeypatch.setattr(planner, "SHARED_STREAMING_BYTES", streaming_bytes)
    monkeypatch.setattr(planner, "ELEMENTS_PER_THREAD", 1)
    monkeypatch.setattr(planner, "STRIP_BYTES", 1024)
    width = 1301
    operands = {
        name: cast(RNG.normal(size=width), parameters)
        if name in ("gamma", "beta")
        else cast(RNG.normal(size=(2 * rows, width + 5)), dtype)[::2, 3:-2]
        for name in op.inputs
    }
    operands["x"][1::4] *= 1e30
    operands["x"][2::4] += 100
    operands["x"][3::4] = 7

    def run(wide_bytes, threads):
        monkeypatch.setattr(planner, "WIDE_BYTES", wide_bytes)
        normops.set_num_threads(threads)
        problem = Problem.of(op, frameworks.get("numpy"), operands)
        assert planner.choose_variant(problem).in_strips == (wide_bytes == 0)
        kernel = normops.registry.get("numba").plan(problem)
        return unpack(kernel(operands, 1e-5, None))

    whole, alone, shared = run(1 << 30, 1), run(0, 1), run(0, 3)
    assert judge(op, operands, 1e-5, shared).grade == "tight"
    assert [a.tobytes() for a in shared] == [a.tobytes() for a in alone]
    assert shared[0].tobytes() == whole[0].tobytes()


def test_a_column_sum_that_leaves_the_range_in_one_strip_is_redone():
    x, dy = RNG.standard_normal((2, 3, 70_000), np.float32)
    x[:, 50_000], dy[:, 50_000] = 0, [1e-35, 1e-35, 1e-40]
    operands = {"x": x, "dy": dy}
    results = normops.layer_norm_backward(dy, x, eps=1e-5)
    assert judge(OPS["layer_norm", "backward"], operands, 1e-5, results).grade == "tight"
    reference = normops.layer_norm_backward(dy, x, eps=1e-5, backend="numpy")
    assert results[1].tobytes() == reference[1].tobytes()


def test_many_python_threads_get_the_same_bits():
    def both(scale):
        return [
            a.tobytes()
            for a in (normops.layer_norm(X * scale), *normops.layer_norm_backward(DY, X * scale))
        ]

    normops.set_num_threads(3)
    scales = list(range(1, 9)) * 6
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(both, scales)) == list(map(both, scales))


def test_it_works_after_a_fork_and_leaves_torchs_threads_alone():
    pytest.importorskip("torch")
    code = """
import torch
torch.set_num_threads(2)
t = torch.from_numpy(x)
before = normops.layer_norm(x), normops.layer_norm(t).numpy(), (t + t).sum()
if os.fork() == 0:
    after = normops.layer_norm(x), normops.layer_norm(t).numpy()
    os._exit(0 if numpy.array_equal(after, before[:2]) else 1)
print(os.wait()[1], (before[0] == before[1]).all(), torch.get_num_threads())
"""
    assert python(code) == "0 True 2"


def test_the_cache_serves_later_processes_but_not_changed_or_damaged_code(tmp_path):
    shutil.copytree(Path(normops.__file__).parent, tmp_path / "normops")
    variables = {"PYTHONPATH": str(tmp_path), "NORMOPS_CACHE_DIR": str(tmp_path / "cache")}
    code = "print(round(float(normops.layer_norm(x)[0, 0]), 2), 'numba' in sys.modules)"
    assert python(code, **variables) == "-1.73 True"
    assert python(code, **variables) == "-1.73 False"
    min((tmp_path / "cache").iterdir(), key=lambda path: path.stat().st_size).write_bytes(b"torn")
    assert python(code, **variables) == "-1.73 True"
    helper = tmp_path / "normops/kernels/numba/source/statistics.py"
    helper.write_text(helper.read_text() + "# Edited.\n")
    assert python(code, **variables) == "-1.73 True"


@pytest.mark.parametrize(
    ("file", "old", "new", "kept"),
    [
        ("kernels/numba/source/statistics.py", "1.0 / sqrt(total)", "2.0 / sqrt(total)", 1),
        ("runtime/compiled/objects.py", "in (1, 2, 3, 5)", "in (1, 2, 2, 5)", 0),
    ],
)
def test_code_that_is_wrong_on_a_known_row_is_neither_used_nor_cached(
    tmp_path, file, old, new, kept
):
    source = shutil.copytree(Path(normops.__file__).parent, tmp_path / "normops") / file
    source.write_text(source.read_text().replace(old, new))
    code = """
        try:
            normops.layer_norm(x)
        except normops.UnavailableError as error:
            print(error)
    """
    said = python(code, PYTHONPATH=tmp_path, NORMOPS_CACHE_DIR=tmp_path / "cache")
    assert "a wrong result on a known row" in said
    assert len(list(tmp_path.glob("cache/*"))) == kept


def test_a_cache_that_cannot_be_written_only_costs_time():
    assert (
        python("print(normops.layer_norm(x).shape)", NORMOPS_CACHE_DIR=os.devnull) == "(300, 1000)"
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(
    ("cpu", "dtypes"), [("haswell", ["float32", "bfloat16"]), ("x86-64", ["float16"])]
)
def test_cpus_without_avx512_or_f16c(cpu, dtypes):
    code = f"""
from normbench.testing import assert_correct
kinds = ["offset", "constant", "outliers", "row-counts", "non-finite", "huge", "tiny"]
what = dict(ops="layer_norm", directions="forward", dtypes={dtypes}, kinds=kinds)
checks = assert_correct("numba", **what)
print({{finding.grade for finding in checks.findings}})
"""
    assert python(code, NUMBA_CPU_NAME=cpu) == "{'tight'}"


def test_a_call_takes_a_few_rows_beyond_its_results():
    normops.set_num_threads(2)
    for call, rows in [
        (lambda: normops.layer_norm(X), 1),
        (lambda: normops.layer_norm_backward(DY, X), 20),
    ]:
        call()
        normops.pool.release()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert X.nbytes <= peak <= X.nbytes + rows * X[0].nbytes


def test_every_way_of_copying_copies():
    target = frameworks.get("numpy").allocator(X.shape, "float32", "cpu")()
    ways = bandwidth.copies(X, target)
    assert len(ways) >= 2
    for copy in ways:
        target[...] = 0
        copy()
        assert np.array_equal(target, X)


@pytest.mark.parametrize("shape", [(5, 4), (4, 37), (15, 16), (17, 9), (35, 50), (300, 3)])
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_a_transposed_input_gives_the_bits_of_its_copy(shape, dtype):
    x = cast(RNG.normal(size=shape), dtype)
    assert normops.layer_norm(np.asfortranarray(x)).tobytes() == normops.layer_norm(x).tobytes()


def test_fingerprints_differ_exactly_where_layouts_do():
    torch = pytest.importorskip("torch")
    compiled, a = builtins.fingerprinter(True), np.zeros((4, 4), "f4")

    def fingerprint(x, out):
        return compiled(("x",), {"x": x}, out, ())

    arrays = [None, a, a.T, a[:2], a.reshape(4, 4, 1), a.view("i4"), a.view(">f4"), a.astype("f2")]
    tensor = torch.from_numpy(a)
    arrays += [tensor, tensor.T, tensor[:2], tensor.half(), tensor.bfloat16()]
    assert len({fingerprint(p, q) for p in arrays for q in arrays}) == len(arrays) ** 2
    assert fingerprint(a + 1, torch.nn.Parameter(tensor + 1)) == fingerprint(a, tensor)
    for stranger in ([1.0], tensor.to_sparse(), tensor.to("meta"), np.zeros((1,) * 9)):
        assert fingerprint(a, stranger) == b""


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_small_tensors_own_their_memory_and_give_it_back(dtype):
    torch = pytest.importorskip("torch")
    allocate = builtins.tensor_allocator((3, 50, 70), DTYPES[dtype])
    tracemalloc.start()
    held = [allocate().fill_(value)[1:] for value in range(20)]
    assert [view.unique().item() for view in held] == list(range(20))
    assert (held[0].dtype, held[0].stride()) == (getattr(torch, dtype), (3500, 70, 1))
    taken = tracemalloc.get_traced_memory()[0]
    del held
    assert taken - tracemalloc.get_traced_memory()[0] >= 20 * 10_500 * 2
    tracemalloc.stop()


@pytest.mark.parametrize("backend", ["numba", "numpy"])
def test_a_view_of_freed_storage_is_refused(backend):
    torch = pytest.importorskip("torch")
    whole = torch.ones(8, 64)
    view = whole[4:]
    normops.layer_norm(view.clone(), backend=backend)
    whole.untyped_storage().resize_(0)
    with pytest.raises(normops.UnsupportedError, match="no memory of its own"):
        normops.layer_norm(view, backend=backend)


def test_out_may_be_a_memory_map(tmp_path):
    out = np.memmap(tmp_path / "out", np.float32, "w+", shape=X.shape)
    assert normops.layer_norm(X, out=out) is out
    assert np.array_equal(out, normops.layer_norm(X))
