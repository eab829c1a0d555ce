"""Makes one large call from a small one, by repeating the middle entry of its first axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import psutil

from normbench.cases.inputs import Inputs, Placed, signs_of_copies, steps_like
from normbench.cases.values import cast
from normbench.workers.buffers import Buffers, flatten, same_bits
from normbench.workers.messages import Results
from normops import Backend
from normops.arrays import Array, Framework
from normops.operations import PARAMETERS

_CHUNK = 1 << 22
"""Elements brought to the host at a time."""


class StackedBuffers(Buffers):
    def __init__(self, step: Inputs, framework: Framework, device: str, repeats: int) -> None:
        super().__init__([step], framework, device)
        (step,) = self.calls
        batch, *rest = step.x.shape
        self.shape = (batch + repeats - 1, *rest)
        self.copies = slice(batch // 2, batch // 2 + repeats)
        signs = signs_of_copies(repeats).reshape(-1, *[1] * len(rest))
        self.signs = cast(signs, step.dtype) if step.op.direction == "backward" else None
        stacked = [
            n
            for n, p in step.operands.items()
            if n not in PARAMETERS and p.layout.shape[0] == batch
        ]
        size = (len(stacked) + len(step.op.outputs)) * math.prod(self.shape) * step.x.itemsize
        if device == "cpu" and size > psutil.virtual_memory().available:
            raise MemoryError(f"needs {size / 1e9:.0f} GB")
        for name in stacked:
            whole = self._stacked(self.operands[0][name], step.operands[name])
            if name in ("dy", "dresidual"):
                assert self.signs is not None
                whole[self.copies] *= framework.from_numpy(self.signs, device)
            self.operands[0][name] = whole

    def _stacked(self, small: Array, placed: Placed) -> Array:
        shape = (self.shape[0], *placed.layout.shape[1:])
        steps, layout = steps_like(placed, shape), self.framework.layout(small)
        spans = [(size - 1) * step for size, step in zip(shape, steps, strict=True)]
        before = placed.skew - sum(span for span in spans if span < 0)
        length = placed.skew + sum(map(abs, spans)) + 1
        buffer = self.framework.allocator((length,), layout.dtype, layout.device)()
        strides = tuple(step * layout.itemsize for step in steps)
        layout = replace(layout, shape=shape, strides=strides)
        if length > math.prod(shape):
            buffer[...] = math.nan
        whole = self.framework.view(buffer, layout, before * layout.itemsize)
        middle = self.copies.start
        whole[:middle] = small[:middle]
        whole[self.copies] = small[middle : middle + 1]
        whole[self.copies.stop :] = small[middle + 1 :]
        return whole

    def run(self, backend: Backend, wait: Callable[[], None]) -> list[Results]:
        """The results, in the shape of the small call.

        If the copies' results differ there are two sets: with each element's lowest value
        among the copies, and with its highest. All copies are right if both sets are.
        """
        returned = self.finished(self.bind(backend)())
        wait()
        lowest, highest = zip(*map(self._extremes, flatten(returned)), strict=True)
        return [list(lowest), *[list(highest)] * (not all(map(same_bits, lowest, highest)))]

    def _unsigned(self, result: Any, start: int, stop: int) -> Array:
        """Some copies' results, as if no dy had been negated."""
        part, first = self.host(result[start:stop]), self.copies.start
        if self.signs is None:
            return part
        return part * self.signs[start - first : stop - first].astype(part.dtype)

    def _is_stacked(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and shape[0] == self.shape[0]

    def _extremes(self, result: Any) -> tuple[Array, Array]:
        if not self.is_array(result) or not self._is_stacked(tuple(result.shape)):
            return self.host(result), self.host(result)
        start, stop = self.copies.start, self.copies.stop
        low = high = first = self._unsigned(result, start, start + 1)
        step = max(1, _CHUNK // first.size)
        for at in range(start, stop, step):
            chunk = self._unsigned(result, at, min(stop, at + step))
            if not same_bits(chunk, np.broadcast_to(first, chunk.shape)):
                with np.errstate(invalid="ignore"):
                    low = np.minimum(low, chunk.min(0, keepdims=True))
                    high = np.maximum(high, chunk.max(0, keepdims=True))
        before, after = self.host(result[:start]), self.host(result[stop:])
        return np.concatenate([before, low, after]), np.concatenate([before, high, after])
