"""The peers compute the right thing, on the terms that the harness sets."""

import os
import sys

import numpy as np
import psutil
import pytest

import normops
from library_cases import EPS, call, grade, host, on, op_id, operands_for, run_python
from normops import registry
from normops.arrays import DTYPES, frameworks
from normops.functional import bind
from normops.interface import Problem
from normops.operations import OPS

LAYER_NORM = OPS["layer_norm", "forward"]
RUNTIMES = ["onnxruntime", "openvino", "jax"]
PEERS = [*RUNTIMES, "torch-compile"]


def peer(name):
    """Asking imports nothing, so a library is first imported with its telemetry off."""
    backend = registry.get(name)
    if reason := backend.unavailable("cpu"):
        pytest.skip(reason)
    return backend


def bound(backend, op, operands):
    return bind(backend, op, on(backend.frameworks[0], operands), EPS)


def takes(name, op, dtype):
    problem = Problem.of(op, frameworks.get("numpy"), operands_for(op, dtype=dtype))
    return not registry.get(name).unsupported(problem)


def cases():
    """Each operation in float32, and each other dtype on a plain and a fused one."""
    plain, fused = LAYER_NORM, OPS["add_rms_norm", "forward"]
    others = [(op, dtype) for op in (plain, fused) for dtype in DTYPES if dtype != "float32"]
    every = [(op, "float32") for op in OPS.values()] + others
    # Inductor takes seconds for each, and the fused forms contain the plain ones.
    few = [(op, "float32") for op in OPS.values() if op.fused] + [(fused, "bfloat16")]
    return [
        pytest.param(name, op, dtype, id=f"{name}-{op_id(op)}-{dtype}")
        for name in PEERS
        for op, dtype in (every if name in RUNTIMES else few)
        if takes(name, op, dtype)
    ]


def with_exact_sum(op, dtype):
    """Without AVX-512, OpenVINO misrounds to bfloat16. These sums need no rounding."""
    operands = operands_for(op, dtype=dtype)
    if "residual" in operands and dtype == "bfloat16":
        for name in ("x", "residual"):
            operands[name] = (np.round(operands[name] * 16) / 16).astype(DTYPES[dtype])
    return operands


@pytest.mark.parametrize(("name", "op", "dtype"), cases())
def test_results_are_right_fresh_and_follow_the_operands(name, op, dtype):
    backend, operands = peer(name), with_exact_sum(op, dtype)
    function = bound(backend, op, operands)
    first, second = host(function()), host(function())
    assert not any(map(np.shares_memory, first, second))
    for array in operands.values():
        array *= -2
    assert grade(op, operands, bound(backend, op, operands)()) != "wrong"
    assert grade(op, with_exact_sum(op, dtype), tuple(first)) != "wrong"


@pytest.mark.parametrize("name", RUNTIMES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_public_function_on_a_read_only_view_without_parameters(name, dtype):
    backend, x = peer(name), operands_for(LAYER_NORM, (4, 80), dtype)["x"][:, ::2]
    x.flags.writeable = False
    if not takes(name, LAYER_NORM, dtype):
        with pytest.raises(normops.UnsupportedError, match=f"not {dtype}"):
            call(LAYER_NORM, {"x": x}, backend=backend)
        return
    (y,) = call(LAYER_NORM, {"x": x}, backend=backend)
    assert type(y) is np.ndarray
    assert grade(LAYER_NORM, {"x": x}, y) != "wrong"


def test_peers_run_only_when_named():
    assert not any(registry.get(name).by_default for name in PEERS)


@pytest.mark.parametrize("switch", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"])
def test_torch_compile_never_stands_for_eager_mode(switch, monkeypatch):
    monkeypatch.setenv(switch, "1")
    assert "eager mode" in registry.get("torch-compile").unavailable("cpu")


@pytest.mark.parametrize("count", [1, 2])
def test_runtimes_take_the_thread_count(count, monkeypatch):
    def compiled(name):
        backend = type(peer(name))()
        backend.set_threads(count)
        monkeypatch.setattr(backend, "call", lambda compiled, *_: compiled)
        return bound(backend, LAYER_NORM, operands_for(LAYER_NORM))

    assert compiled("onnxruntime").get_session_options().intra_op_num_threads == count
    cores = len(psutil.Process().cpu_affinity())
    assert compiled("openvino").get_property("INFERENCE_NUM_THREADS") == min(count, cores)


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread names")
def test_jax_takes_the_thread_count():
    peer("jax")
    code = """
        import pathlib, normops
        normops.registry.get("jax").set_threads(3)
        normops.layer_norm([1, 2], backend="jax")
        names = pathlib.Path("/proc/self/task").glob("*/comm")
        print(sum("XLAEigen" in name.read_text() for name in names))
    """
    assert run_python(code) == "3"


def test_telemetry_is_off_before_a_runtime_is_imported():
    peer("onnxruntime"), peer("openvino")
    code = """
        import os, sys, normops
        for name in ("onnxruntime", "openvino"):
            normops.registry.get(name).unavailable("cpu")
            assert name not in sys.modules
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
        assert sys.modules["openvino_telemetry"] is None
        from openvino.tools.ovc import telemetry_utils
        print(telemetry_utils.tm.__name__)
    """
    clean = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert run_python(code, env=clean).endswith("telemetry_stub")
