"""Puts operands where a backend takes them, and brings its results back."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from normbench.cases.inputs import Inputs, Placed, rows_last
from normbench.workers.messages import Failure, Results
from normops import Backend
from normops.arrays import Array, Framework, frameworks
from normops.functional import bind
from normops.interface import Problem

PAGE = 4096
_GPU_ALIGNMENT = 512
_MOST_GUARDED = 1 << 26
"""Elements. Guards take a copy of every array, which a larger case has no memory for."""


class Buffers:
    """The operands of some calls in a framework's memory. Calls may share an operand."""

    def __init__(
        self, calls: Sequence[Inputs], framework: Framework, device: str, shifts: Sequence[int] = ()
    ) -> None:
        """`shifts` gives each buffer's distance from the start of a page."""
        self.calls = calls = [call.for_kernel for call in calls]
        self.framework, self.device = framework, device
        self.buffers, views = [], {}
        for number, placed in enumerate(distinct_operands(calls)):
            memory = np.empty(placed.buffer.nbytes + PAGE, np.uint8)
            start = ((shifts[number] if shifts else 0) - memory.ctypes.data) % PAGE
            host = memory[start : start + placed.buffer.nbytes].view(placed.buffer.dtype)
            host[...] = placed.buffer
            self.buffers.append(self._uploaded(host, placed))
            views[placed] = self._view(self.buffers[-1], placed)
        self.operands = [{name: views[p] for name, p in call.operands.items()} for call in calls]

    def _uploaded(self, host: Array, placed: Placed) -> Array:
        """On a GPU, an operand without a skew is aligned as a fresh array is."""
        if self.device == "cpu":
            return self.framework.from_numpy(host, self.device)
        before = (placed.skew - placed.offset // host.itemsize) % (_GPU_ALIGNMENT // host.itemsize)
        return self.framework.from_numpy(np.pad(host, (before, 0)), self.device)[before:]

    def _view(self, buffer: Array, placed: Placed) -> Array:
        try:
            return self.framework.view(buffer, placed.layout, placed.offset)
        except RuntimeError:
            if min(placed.layout.strides) >= 0:
                raise
            detail = f"{self.framework.name} has no negative strides"
            raise Failure("unsupported", detail, declared=True) from None

    def fits(self, calls: Sequence[Inputs]) -> bool:
        """Whether these calls differ from the staged ones in values and eps alone."""
        ours, theirs = (
            [(name, p.layout, p.offset) for call in group for name, p in call.operands.items()]
            for group in (self.calls, [call.for_kernel for call in calls])
        )
        return ours == theirs

    def fill(self, calls: Sequence[Inputs]) -> None:
        """New values in the same buffers."""
        self.calls = calls = [call.for_kernel for call in calls]
        for buffer, placed in zip(self.buffers, distinct_operands(calls), strict=True):
            buffer[...] = self.framework.from_numpy(placed.buffer, self.device)

    def problems(self) -> list[Problem]:
        pairs = zip(self.calls, self.operands, strict=True)
        return [Problem.of(call.op, self.framework, operands) for call, operands in pairs]

    def require_taken(self, backend: Backend) -> None:
        for problem in self.problems():
            if reason := backend.unsupported(problem):
                raise Failure("unsupported", reason, declared=True)

    def bind(self, backend: Backend, into_out: bool = False) -> Callable[[], Any]:
        """One function that makes all the calls. For several, it lists their results."""
        self.require_taken(backend)
        bound = []
        for call, operands, problem in zip(self.calls, self.operands, self.problems(), strict=True):
            out = problem.allocators()[0]() if into_out else None
            bound.append(bind(backend, call.op, operands, call.eps, out))
        return bound[0] if len(bound) == 1 else lambda: [call() for call in bound]

    def as_in_training(self, backend: Backend, plain: Callable[[], Any]) -> Callable[[], Any]:
        """The one call on tensors that require gradients. If that raises, the `plain` call."""
        if not backend.backward_by_autograd or self.framework.name != "torch":
            return plain
        (call,), (operands,) = self.calls, self.operands

        def recorded() -> Any:
            leaves = {name: tensor.detach().requires_grad_() for name, tensor in operands.items()}
            try:
                return bind(backend, call.op, leaves, call.eps)()
            except Exception:  # It may be for inference alone. The backward's checks tell.
                self.restore(backend.overwrites)
                return plain()

        return recorded

    def check_bounds(self, backend: Backend) -> None:
        self.require_taken(backend)
        for call, operands in zip(self.calls, self.operands, strict=True):
            if math.prod(operands["x"].shape) <= _MOST_GUARDED:
                backend.check_bounds(call.op, operands, call.eps)

    def _named(self) -> Iterator[tuple[str, Array, Placed]]:
        names = {p: name for call in self.calls for name, p in call.operands.items()}
        for buffer, placed in zip(self.buffers, distinct_operands(self.calls), strict=True):
            yield names[placed], buffer, placed

    def changed(self, overwrites: Collection[str] = ()) -> str:
        """The operands whose buffers no longer hold what was put there, but for those allowed."""
        found = []
        for name, buffer, placed in self._named():
            if not same_bits(now := self.framework.to_numpy(buffer), placed.buffer):
                around = replace(placed, buffer=now.copy())
                around.array[...] = placed.array
                if not same_bits(around.buffer, placed.buffer):
                    found.append(f"{name}'s neighbours")
                elif name not in overwrites:
                    found.append(name)
        return " and ".join(found)

    def restorers(self, overwrites: Collection[str]) -> list[Callable[[], None]]:
        """For each of these operands, a function that gives it its values back."""
        pairs = [(self._view(b, p), p.array) for n, b, p in self._named() if n in overwrites]
        return [
            partial(view.__setitem__, ..., self.framework.from_numpy(values, self.device))
            for view, values in pairs
        ]

    def restore(self, overwrites: Collection[str]) -> None:
        for restore in self.restorers(overwrites):
            restore()

    def apart(self, returned: Any) -> tuple[Any, ...]:
        """The results, with a copy for each that lies in an operand's buffer."""
        framework = self.framework
        return tuple(
            framework.dense(result, framework.layout(result).dtype)
            if self.is_array(result) and any(framework.overlap(result, b) for b in self.buffers)
            else result
            for result in flatten(returned)
        )

    def is_array(self, result: Any) -> bool:
        """Whether it is a plain array of the framework. Any other type could put off its work."""
        return type(result) in self.framework.signatures

    def finished(self, returned: Any) -> Any:
        """`returned`, where whatever NumPy can convert is converted, and so is computed."""
        if _holds_results(returned):
            return tuple(map(self.finished, returned))
        convertible = self.framework.name == "numpy" and hasattr(returned, "dtype")
        if convertible and frameworks.of(returned) is self.framework:
            return np.asarray(returned)
        return returned

    def fetch(self, returned: Any) -> list[Results]:
        """What `bind`'s function returned, on the host. It may still share the backend's memory."""
        each = [returned] if len(self.calls) == 1 else returned
        return [[self.host(result) for result in flatten(results)] for results in each]

    def host(self, result: Any) -> Array:
        """As a NumPy array with its rows along the last axis, or else its description."""
        if not self.is_array(result):
            return f"a {type(result).__module__}.{type(result).__name__}".replace("builtins.", "")
        return rows_last(self.calls[0].op, self.framework.to_numpy(result))


def distinct_operands(calls: Sequence[Inputs]) -> list[Placed]:
    return list(dict.fromkeys(placed for call in calls for placed in call.operands.values()))


def _holds_results(returned: Any) -> bool:
    """A list of numbers is one wrong result, not several."""
    return isinstance(returned, tuple) or (
        isinstance(returned, list)
        and all(hasattr(r, "dtype") or type(r) is tuple for r in returned)
    )


def flatten(returned: Any) -> list[Any]:
    """The arrays in a result, or in a tuple or list of results."""
    if _holds_results(returned):
        return [array for part in returned for array in flatten(part)]
    return [returned]


def copied(results: list[Results]) -> list[Results]:
    return [[r.copy() if isinstance(r, np.ndarray) else r for r in call] for call in results]


def checksum(results: list[Results]) -> int:
    """Of results that are contiguous, as `copied` leaves them."""
    total = 0
    for result in (result for call in results for result in call):
        total = zlib.crc32(repr(getattr(result, "shape", result)).encode(), total)
        if isinstance(result, np.ndarray) and not result.dtype.hasobject:
            total = zlib.crc32(result.reshape(-1).view(np.uint8).data, total)
    return total


def same_bits(a: Array, b: Array) -> bool:
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return type(a) is type(b)
    if a.dtype != b.dtype or a.dtype.hasobject or a.itemsize > 8:
        return bool(a.dtype == b.dtype)  # No such dtype is right, so the grade will tell.
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def all_same(a: list[Results], b: list[Results]) -> bool:
    ours, theirs = ([result for call in calls for result in call] for calls in (a, b))
    return len(ours) == len(theirs) and all(map(same_bits, ours, theirs))
