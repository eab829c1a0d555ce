"""The limit that kernels are held against: the fastest copy of as many bytes as they move."""

from __future__ import annotations

import importlib.util
import math
import time
import timeit
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from normbench.cases.inputs import Inputs
from normbench.workers import devices
from normops import Wrapper
from normops.arrays import Array, Framework, frameworks
from normops.operations import OPS, Op

COPY = "(copy)"
_WIDTH = 1024
_PASSES_TO_FILL_CACHE, _MOST_CACHED = 10, 64 << 20
"""A copy that fits the last-level cache gains speed over several passes."""
_CHOICE_LASTS = 10
"""The fastest way changes with the machine's load. It is kept this many times as long as it took
to find."""


def copy_inputs(size: int) -> Inputs:
    """An x whose copy reads and writes `size` bytes in all, to the nearest 4 KB."""
    count = max(1, size // 8)
    shape = (round(count / _WIDTH), _WIDTH) if count > 16 * _WIDTH else (1, count)
    row = np.arange(1, shape[1] + 1, dtype=np.float32)
    return Inputs.of(OPS["layer_norm", "forward"], {"x": np.broadcast_to(row, shape)}, 0.0)


class CopyLimit(Wrapper):
    """Timed like any backend. It copies x to memory that it has written before."""

    devices = ("cpu", "cuda")
    frameworks = ("numpy", *(n for n in ("cupy", "torch") if importlib.util.find_spec(n)))
    writes_out = True
    compile_seconds = 60.0

    def __init__(self) -> None:
        self._fastest: dict[tuple[int, ...], tuple[int, float]] = {}
        """For each shape, the way to copy it and the time until which that holds."""
        self._targets: weakref.WeakValueDictionary[tuple[int, ...], Array] = (
            weakref.WeakValueDictionary()
        )

    def on_a_gpu(self, framework: Framework, x: Array, target: Array) -> Callable[[], Any]:
        """The faster of a memcpy and a kernel. In a graph, a memcpy can run at half its speed.

        A backend's results get one block of a pool again and again, so all copies share a target.
        """
        target = self._targets.setdefault(tuple(x.shape), target)
        gpu, library = devices.get("cuda", framework.name), framework.module
        assert isinstance(gpu, devices.Gpu)
        source, result = x, target
        if x.shape[-1] % 4 == 0:  # Each thread then moves 16 bytes at a time.
            source, result = x.view(library.complex128), target.view(library.complex128)

        def by_a_kernel() -> Array:
            library.negative(source, out=result)
            return target

        ways: list[Callable[[], Any]] = [partial(target.__setitem__, Ellipsis, x), by_a_kernel]
        if x.shape not in self._fastest:
            for way in ways:
                way()  # Compiling cannot be captured.
            replays = [gpu.capture(way)[0] for way in ways]
            trials = [[gpu.timed(replay)[0] for replay in replays] for _ in range(5)]
            self._fastest[x.shape] = int(np.min(trials, axis=0).argmin()), math.inf
        return ways[self._fastest[x.shape][0]]

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        from normops.bandwidth import copies

        x = operands["x"]
        framework = frameworks.of(x)
        layout = framework.layout(x)
        target = (
            framework.allocator(layout.shape, layout.dtype, layout.device)() if out is None else out
        )
        if layout.device != "cpu":
            return self.on_a_gpu(framework, x, target)
        ways: list[Callable[[], Any]] = [partial(target.__setitem__, Ellipsis, x)]
        ways += copies(x, target)
        start = time.monotonic()
        if start >= self._fastest.get(x.shape, (0, start))[1]:
            number = max(1, min(200, (8 << 20) // x.nbytes))
            repeat = _PASSES_TO_FILL_CACHE if x.nbytes <= _MOST_CACHED else 2
            trials = [
                [min(timeit.repeat(w, number=number, repeat=repeat)) for w in ways] for _ in "12"
            ]
            until = start + _CHOICE_LASTS * (time.monotonic() - start)
            self._fastest[x.shape] = int(np.min(trials, axis=0).argmin()), until
        return ways[self._fastest[x.shape][0]]
