"""One real GPU: loads kernels through CuPy, and launches them on the caller's stream."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import cupy
from cupy.cuda import driver, runtime

from normops.interface import Problem
from normops.kernels.cuda import compiler
from normops.kernels.cuda.calls import Runner, packer
from normops.kernels.cuda.job import Variant
from normops.kernels.cuda.planner import Limits, Schedule

T = TypeVar("T")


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
        index, framework, size = self.index, problem.framework, schedule.scratch_bytes
        pack, current_stream = packer(schedule), framework.stream(f"cuda:{index}")
        allocate = framework.allocator((-(-size // 8),), "float64", problem.x.device)
        grids = [
            (self._function(each.variant), each.blocks, 1, 1, each.threads, 1, 1, each.shared_bytes)
            for each in schedule.launches
        ]

        def launch(addresses: Sequence[int], scratch: int, eps: float, stream: int) -> None:
            for grid, job in zip(grids, pack(addresses, scratch, eps), strict=True):
                arguments = ctypes.c_char_p(job)  # The driver takes an array of pointers.
                driver.launchKernel(*grid, stream, ctypes.addressof(arguments), 0)

        def on_stream(addresses: Sequence[int], eps: float) -> None:
            stream = current_stream()
            if not size:
                launch(addresses, 0, eps, stream)
            elif framework.name == "cupy" and stream and runtime.streamIsCapturing(stream):
                # CuPy's pool would hand this memory out again while the graph still uses it.
                owned_by_graph = runtime.mallocAsync(size, stream)
                launch(addresses, owned_by_graph, eps, stream)
                runtime.freeAsync(owned_by_graph, stream)
            else:
                scratch = allocate()  # Once freed, it is reused only behind this stream's work.
                launch(addresses, framework.address(scratch), eps, stream)

        return functools.partial(self._as_current, on_stream)

    def _load(self, variant: Variant) -> int:
        def load() -> int:
            module = driver.moduleLoadData(compiler.image(variant, self._architecture))
            function: int = driver.moduleGetFunction(module, variant.entry)
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function, attribute, self.hardware.shared_bytes)
            return function

        return self._as_current(load)

    def _as_current(self, work: Callable[..., T], *arguments: object) -> T:
        previous = runtime.getDevice()
        runtime.setDevice(self.index)  # Even if it is current: a new thread has no context yet.
        try:
            return work(*arguments)
        finally:
            if previous != self.index:
                runtime.setDevice(previous)


@functools.cache
def get(name: str) -> Device:
    """The device named "cuda:0", or the like."""
    return Device(int(name.partition(":")[2]))
