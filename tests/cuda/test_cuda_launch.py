"""The path from a CuPy array to the driver, with the driver's functions replaced.

The arrays are CuPy's own, over host memory, and a launch runs in the emulator.
"""

import ctypes
import inspect
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_emulator import Memory
from cuda_support import PLAIN, label, maker

import normops
from normbench.cases.inputs import Inputs, Placed
from normbench.oracle import grading
from normbench.workers.buffers import Buffers
from normops import dispatch, registry
from normops.arrays import Layout, dtype_named, frameworks
from normops.kernels.cuda.backend import CupyBackend
from normops.kernels.cuda.job import JOB_BYTES
from normops.operations import OPS, unpack

cupy = pytest.importorskip("cupy")
compiler = pytest.importorskip("normops.kernels.cuda.compiler")
device = pytest.importorskip("normops.kernels.cuda.device")
driver, runtime = cupy.cuda.driver, cupy.cuda.runtime


class Machine:
    """Two GPUs. Each method has the name and the arguments of the CuPy function it replaces."""

    def __init__(self, emulated):
        self.emulated, self.current, self.capturing = emulated, 0, False
        self.buffers, self.modules, self.log = [], [], []

    def allocate(self, size):
        self.buffers.append(buffer := Memory().allocator((size // 8 + 1,), "float64", "cpu")())
        memory = cupy.cuda.UnownedMemory(buffer.ctypes.data, size, buffer, self.current)
        return cupy.cuda.MemoryPointer(memory, 0)

    def upload(self, array, index=0):
        with cupy.cuda.Device(index):
            made = cupy.ndarray(array.shape, array.dtype, self.allocate(array.nbytes))
        on_host(made)[...] = array
        return made

    def getDevice(self):
        return self.current

    def setDevice(self, device):
        self.current = device

    def driverGetVersion(self):
        return 13_000

    def getDeviceCount(self):
        return 2

    def deviceGetAttribute(self, attrib, device):
        limits = self.emulated.hardware
        return {
            runtime.cudaDevAttrMultiProcessorCount: limits.multiprocessors,
            runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin: limits.shared_bytes,
        }[attrib]

    def streamIsCapturing(self, stream):
        return self.capturing

    def mallocAsync(self, size, stream):
        self.log.append(("malloc", self.current, stream))
        return self.allocate(size).ptr

    def freeAsync(self, ptr, stream):
        self.log.append(("free", self.current, stream))

    def moduleLoadData(self, image):
        self.modules.append(SimpleNamespace(variant=image, device=self.current, shared=0))
        return len(self.modules) - 1

    def moduleGetFunction(self, module, funcname):
        assert funcname == self.modules[module].variant.entry
        return module

    def funcSetAttribute(self, f, attribute, value):
        assert attribute == driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.modules[f].shared = value

    def launchKernel(
        self, f, grid_dim_x, grid_dim_y, grid_dim_z, block_dim_x, block_dim_y, block_dim_z,
        shared_mem_bytes, stream, kernel_params, extra,
    ):  # fmt: skip
        module = self.modules[f]
        assert (grid_dim_y, grid_dim_z, block_dim_y, block_dim_z, extra) == (1, 1, 1, 1, 0)
        assert module.device == self.current
        assert shared_mem_bytes <= module.shared
        self.log.append((module.variant.kernel, self.current, stream))
        job = ctypes.string_at(ctypes.c_void_p.from_address(kernel_params).value, JOB_BYTES)
        launch = SimpleNamespace(
            variant=module.variant,
            blocks=grid_dim_x,
            threads=block_dim_x,
            shared_bytes=shared_mem_bytes,
        )
        self.emulated.launch(launch, job, regions=[])


def on_host(array):
    memory = (ctypes.c_char * array.nbytes).from_address(array.data.ptr)
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


@pytest.fixture
def machine(emulated, monkeypatch):
    made = Machine(emulated)

    class Device:
        compute_capability = "90"

        def __init__(self, index=None):
            self.id = made.current if index is None else index

        def __enter__(self):
            self.previous, made.current = made.current, self.id

        def __exit__(self, *error):
            made.current = self.previous

    for module in (driver, runtime):
        for name in vars(Machine).keys() & {n for n in vars(module) if not n.startswith("_")}:
            ours, signature = getattr(made, name), getattr(module, name).__doc__.splitlines()[0]
            assert list(inspect.signature(ours).parameters) == re.findall(r" (\w+)[,)]", signature)
            monkeypatch.setattr(module, name, ours)
    monkeypatch.setattr(cupy.cuda, "Device", Device)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda i: SimpleNamespace(ptr=100 + i))
    monkeypatch.setattr(compiler, "image", lambda variant, architecture: variant)
    monkeypatch.setattr(device, "get", device.get.__wrapped__)
    monkeypatch.setattr(dispatch.plans, "_plans", {})
    with cupy.cuda.using_allocator(made.allocate):
        yield made


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "op", [*PLAIN, *(op for op in OPS.values() if op.step and op.direction == "forward")], ids=label
)
def test_a_call_runs_on_the_arrays_device_and_its_current_stream(machine, op, dtype):
    given = maker(op, dtype).ordinary(2, 5, 64)
    operands = {name: machine.upload(array, 1) for name, array in given.items()}
    results = unpack(getattr(normops, op.function)(**operands, eps=1e-5))
    assert {(type(result), result.data.device_id) for result in results} == {(cupy.ndarray, 1)}
    assert (
        grading.judge(
            op,
            given,
            1e-5,
            [on_host(r).view(dtype_named(frameworks.of(r).layout(r).dtype)) for r in results],
        ).grade
        == "tight"
    )
    assert {entry[1:] for entry in machine.log} == {(1, 101)}
    assert machine.current == 0


def test_a_graph_owns_its_scratch(machine):
    x = machine.upload(np.ones((4, 64), np.float32))
    machine.capturing = True
    normops.rms_norm_backward(x, x)
    assert [entry[0] for entry in machine.log] == ["malloc", "backward", "columns", "free"]


def test_operands_on_two_devices_are_refused(machine):
    x, gamma = (machine.upload(np.ones(8, np.float32), index) for index in (0, 1))
    with pytest.raises(ValueError, match="gamma must be on x's device, cuda:0, but is on cuda:1"):
        normops.layer_norm(x, gamma)


@pytest.mark.parametrize("skew", [0, 1])
def test_the_harness_aligns_operands_as_fresh_arrays_are(machine, monkeypatch, skew):
    arrays = frameworks.get("cupy")
    monkeypatch.setattr(arrays, "from_numpy", lambda array, device: machine.upload(array))
    x = Placed.of(np.arange(64, dtype=np.float32).reshape(2, 32), skew=skew)
    inputs = Inputs.of(OPS["rms_norm", "forward"], {"x": x}, 0.0)
    (given,) = Buffers([inputs], arrays, "cuda", [192]).operands
    assert given["x"].data.ptr % 256 == 4 * skew
    assert np.array_equal(on_host(given["x"]), x.array)


def test_a_view_has_the_layout_it_was_given(machine):
    arrays, buffer = frameworks.get("cupy"), machine.upload(np.zeros(64, np.float32))
    layout = Layout((3, 4), (-32, 8), "float32", "cuda:0")
    view = arrays.view(buffer, layout, 128)
    assert frameworks.of(view) is arrays
    assert (arrays.layout(view), arrays.address(view)) == (layout, buffer.data.ptr + 128)


def raising(error):
    def function():
        raise error

    return function


@pytest.mark.parametrize(
    ("module", "name", "function", "reason"),
    [
        (cupy.cuda.nvrtc, "getVersion", raising(RuntimeError()), r"NVRTC.*normbench\[cuda13\]"),
        (runtime, "driverGetVersion", lambda: 0, "no NVIDIA driver"),
        (runtime, "getDeviceCount", raising(runtime.CUDARuntimeError(35)), "driver is too old"),
        (runtime, "getDeviceCount", raising(runtime.CUDARuntimeError(100)), "finds no GPU"),
        (runtime, "getDeviceCount", raising(runtime.CUDARuntimeError(999)), "does not start"),
    ],
)
def test_what_is_missing_is_named(machine, monkeypatch, module, name, function, reason):
    assert registry.get("cupy").unavailable("cuda") is None
    monkeypatch.setattr(module, name, function)
    with pytest.raises(normops.UnavailableError, match=reason):
        normops.layer_norm([1.0, 2.0], backend="cupy")


def test_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "cupy is not installed: pip install 'normbench[cuda13]'" in CupyBackend().unavailable(
        "cuda"
    )
