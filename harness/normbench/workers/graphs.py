"""Replays calls from a CUDA graph, so that work which the graph missed shows."""

from __future__ import annotations

from typing import Any

from normbench.workers.buffers import flatten
from normbench.workers.devices import Call, Device, Gpu
from normbench.workers.messages import Failure
from normops.arrays import frameworks


class Graph:
    def __init__(self, device: Device, run: Call) -> None:
        assert isinstance(device, Gpu)
        self.device = device
        run()  # Compiling and loading cannot be captured.
        try:
            self._replay, self._returned = device.capture(run)
        except RuntimeError as error:
            if "OutOfMemory" in type(error).__name__:
                raise
            detail = f"cannot be captured in a CUDA graph: {error}"
            raise Failure("unsupported", detail, fatal=True, declared=True) from error
        self.poison()

    def poison(self) -> None:
        """Work on another stream ran during capture, and a replay leaves this in its place."""
        self.device.wait()
        for result in flatten(self._returned):
            if hasattr(result, "dtype"):
                frameworks.poison(result)

    def __call__(self) -> Any:
        self._replay()
        return self._returned
