"""Clocks, caches and memory counters: of the CPU, and of a GPU through torch or CuPy."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from normops import pool

Call: TypeAlias = Callable[[], Any]
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42


def page_faults() -> int:
    """How many this process has had, in all its threads. Windows is not asked."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Device(ABC):
    @abstractmethod
    def wait(self) -> None:
        """Return when all work is done, on every stream."""

    @abstractmethod
    def timed(self, run: Call) -> tuple[float, Any]:
        """The seconds that the work of `run` takes, and what it returns."""

    @abstractmethod
    def peak_bytes(self, run: Call) -> int | None:
        """The most memory that `run` adds, its result included."""

    def release(self) -> None:
        """Give back memory that is held for reuse."""
        pool.release()


class Cpu(Device):
    def wait(self) -> None:
        """A call on the CPU is done when it returns."""

    def timed(self, run: Call) -> tuple[float, Any]:
        start = time.perf_counter()
        returned = run()
        return time.perf_counter() - start, returned

    def release(self) -> None:
        super().release()
        with contextlib.suppress(AttributeError):  # Only glibc has it.
            ctypes.pythonapi.malloc_trim(0)

    def peak_bytes(self, run: Call) -> int | None:
        self.release()
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        except OSError:
            return None
        # A huge page would count as 2 MB, however little of it the call touched.
        prctl = ctypes.CDLL(None).prctl
        disabled = prctl(_PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1
        prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
        before = _high_water_mark()
        try:
            returned = run()
        finally:
            prctl(_PR_SET_THP_DISABLE, disabled, 0, 0, 0)
        after = _high_water_mark()
        del returned
        return after - before


def _high_water_mark() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


class Gpu(Device):
    """The current CUDA device."""

    @abstractmethod
    def event(self) -> Any: ...

    @abstractmethod
    def milliseconds(self, start: Any, end: Any) -> float: ...

    @abstractmethod
    def capture(self, run: Call) -> tuple[Call, Any]:
        """A function that replays the work of `run`, and the arrays that a replay fills."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Its name, `memory_bytes`, `cache_bytes` and CUDA version."""

    def timed(self, run: Call) -> tuple[float, Any]:
        start, end = self.event(), self.event()
        self.wait()
        start.record()
        returned = run()
        self.wait()  # An event sees its own stream only.
        end.record()
        end.synchronize()
        return self.milliseconds(start, end) / 1e3, returned


class TorchGpu(Gpu):
    def __init__(self, torch: Any) -> None:
        self.cuda, self.version = torch.cuda, torch.version.cuda

    def wait(self) -> None:
        self.cuda.synchronize()

    def event(self) -> Any:
        return self.cuda.Event(enable_timing=True)

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end))

    def capture(self, run: Call) -> tuple[Call, Any]:
        graph = self.cuda.CUDAGraph()
        with self.cuda.graph(graph):
            returned = run()
        return graph.replay, returned

    def peak_bytes(self, run: Call) -> int | None:
        self.cuda.reset_peak_memory_stats()
        before = self.cuda.memory_allocated()
        run()
        return int(self.cuda.max_memory_allocated() - before)

    def release(self) -> None:
        self.cuda.empty_cache()

    def record(self) -> dict[str, Any]:
        found = self.cuda.get_device_properties(self.cuda.current_device())
        sizes = {"memory_bytes": found.total_memory, "cache_bytes": found.L2_cache_size}
        return {"name": found.name, **sizes, "cuda": self.version}


class CupyGpu(Gpu):
    def __init__(self, cupy: Any) -> None:
        self.cupy, self.cuda = cupy, cupy.cuda

    def wait(self) -> None:
        self.cuda.runtime.deviceSynchronize()

    def event(self) -> Any:
        return self.cuda.Event()

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(self.cuda.get_elapsed_time(start, end))

    def capture(self, run: Call) -> tuple[Call, Any]:
        # A graph goes on writing to what was freed during capture, so it keeps a pool of its own.
        memory, stream = self.cuda.MemoryPool(), self.cuda.Stream(non_blocking=True)
        self.wait()
        with stream, self.cuda.using_allocator(memory.malloc):
            stream.begin_capture()
            try:
                returned = run()
            finally:
                graph = stream.end_capture()
        return lambda keep=(memory, stream): graph.launch(), returned

    def peak_bytes(self, run: Call) -> int | None:
        memory = self.cuda.MemoryPool()
        with self.cuda.using_allocator(memory.malloc):
            run()
        self.wait()
        return int(memory.total_bytes())

    def release(self) -> None:
        self.cupy.get_default_memory_pool().free_all_blocks()

    def record(self) -> dict[str, Any]:
        runtime = self.cuda.runtime
        found = runtime.getDeviceProperties(runtime.getDevice())
        sizes = {"memory_bytes": found["totalGlobalMem"], "cache_bytes": found["l2CacheSize"]}
        major, minor = divmod(runtime.runtimeGetVersion() // 10, 100)
        return {"name": found["name"].decode(), **sizes, "cuda": f"{major}.{minor}"}


@functools.cache
def get(device: str, framework: str) -> Device:
    if device == "cpu":
        return Cpu()
    library = importlib.import_module(framework)
    return TorchGpu(library) if framework == "torch" else CupyGpu(library)
