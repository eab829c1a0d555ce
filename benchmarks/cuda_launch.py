"""The Python that a GPU call costs, measured against a driver that does nothing. It needs no GPU.

The arrays are CuPy's own, over host memory. Allocation returns one block again and again, so the
time of CuPy's pool is left out, as is that of the driver.
"""

import contextlib
import timeit
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np
from cupy.cuda import driver, runtime

import normops
from normops.kernels.cuda import compiler


class Device(contextlib.nullcontext):
    id, compute_capability = 0, "90"


def nothing(*arguments):
    return 0


@contextlib.contextmanager
def idle_driver():
    host, stream = np.zeros(1 << 24, np.uint8), SimpleNamespace(ptr=0)
    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.size, host, 0)
    block = cupy.cuda.MemoryPointer(memory, -host.ctypes.data % 256)
    hardware = {runtime.cudaDevAttrMultiProcessorCount: 132}
    loading = "moduleLoadData", "moduleGetFunction", "funcSetAttribute"
    with (
        mock.patch.multiple(driver, **dict.fromkeys((*loading, "launchKernel"), nothing)),
        mock.patch.multiple(
            runtime,
            getDevice=nothing,
            setDevice=nothing,
            driverGetVersion=lambda: 13_000,
            getDeviceCount=lambda: 1,
            deviceGetAttribute=lambda attribute, device: hardware.get(attribute, 227 << 10),
        ),
        mock.patch.multiple(cupy.cuda, Device=Device, get_current_stream=lambda index: stream),
        mock.patch.object(compiler, "image", nothing),
        cupy.cuda.using_allocator(lambda size: block),
    ):
        yield


def main():
    with idle_driver():
        x, gamma = cupy.ndarray((8, 4096), np.float16), cupy.ndarray((4096,), np.float16)
        calls = {
            "layer_norm": lambda: normops.layer_norm(x, gamma, gamma),
            "add_rms_norm": lambda: normops.add_rms_norm(x, x, gamma),
            "layer_norm_backward": lambda: normops.layer_norm_backward(x, x, gamma),
        }
        for name, call in calls.items():
            print(f"{name}: {min(timeit.repeat(call, number=1000, repeat=50)) * 1e3:.1f} us")


if __name__ == "__main__":
    main()
