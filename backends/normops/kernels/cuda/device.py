"""One real GPU: loads kernels through CuPy, and launches them on the caller's stream."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char_p

import cupy
from cupy.cuda import driver, runtime

from normops.interface import Problem
from normops.kernels.cuda import compiler
from normops.kernels.cuda.calls import Runner
from normops.kernels.cuda.job import Variant, packer
from normops.kernels.cuda.planner import Launch, Limits, Schedule


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self.hardware = Limits(
            runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, index),
            runtime.deviceGetAttribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
        )
        self._architecture = compiler.target(int(cupy.cuda.Device(index).compute_capability))
        self._function = functools.cache(self._load)

    def runner(self, schedule: Schedule, problem: Problem) -> Runner:
        """Every look-up that can be made here is, since a call has only a few microseconds."""
        index, framework, size = self.index, problem.framework, schedule.scratch_bytes
        pack, current_stream = (
            packer(problem.op, problem.layouts),
            framework.stream(f"cuda:{index}"),
        )
        allocate = framework.allocator((-(-size // 8),), "float64", problem.x.device)
        address, own_pool = framework.address, framework.name == "cupy"
        get_device, set_device = runtime.getDevice, runtime.setDevice
        launches = [(self._launcher(each), each.job.pack()) for each in schedule.launches]

        def run(addresses: Sequence[int], eps: float) -> None:
            previous, scratch, owned_by_graph = get_device(), 0, False
            set_device(index)  # Even if it is current: a new thread has no context yet.
            try:
                stream = current_stream()
                # CuPy's pool would hand scratch out again while a graph still uses it.
                if size and own_pool and stream and runtime.streamIsCapturing(stream):
                    scratch, owned_by_graph = runtime.mallocAsync(size, stream), True
                elif size:
                    array = allocate()  # Once freed, it is reused only behind this stream's work.
                    scratch = address(array)
                for launch, plan in launches:
                    # The driver takes an array of pointers.
                    arguments = c_char_p(pack(*addresses, scratch, eps, plan))
                    launch(stream, addressof(arguments), 0)
                if owned_by_graph:
                    runtime.freeAsync(scratch, stream)
            finally:
                if previous != index:
                    set_device(previous)

        return run

    def _launcher(self, launch: Launch) -> Callable[[int, int, int], None]:
        grid = launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
        return functools.partial(driver.launchKernel, self._function(launch.variant), *grid)

    def _load(self, variant: Variant) -> int:
        image, previous = compiler.image(variant, self._architecture), runtime.getDevice()
        runtime.setDevice(self.index)
        try:
            function: int = driver.moduleGetFunction(driver.moduleLoadData(image), variant.entry)
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function, attribute, self.hardware.shared_bytes)
        finally:
            if previous != self.index:
                runtime.setDevice(previous)
        return function


@functools.cache
def get(name: str) -> Device:
    """The device named "cuda:0", or the like."""
    return Device(int(name.partition(":")[2]))
