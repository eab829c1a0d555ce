"""What the library needs from a kind of array, and how to find the kind of a value."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

from numpy.typing import NDArray

from normops.arrays.layout import Array, Layout
from normops.runtime import import_module

# Each has a module `{name}_arrays` here, and is known by this type in the library of that name.
_ARRAY_TYPES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray"}
NAMES = tuple(_ARRAY_TYPES)


class Framework(ABC):
    """What the library needs from a kind of array."""

    name: str
    signatures: dict[type, Callable[[Array], Hashable]]
    """For each type that is taken as it is: a quick key that determines the layout.

    It raises TypeError or RuntimeError for an array that no kernel may be given as it is.
    """

    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @abstractmethod
    def accept(self, name: str, value: Any) -> Array:
        """The argument `name` as a plain array of a supported dtype, or an error."""

    @abstractmethod
    def from_numpy(self, array: NDArray[Any], device: str) -> Array:
        """`array` on `device`; on the CPU a view, if the framework can express it."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """`array` on the host; a view if it is there already."""

    @abstractmethod
    def view(self, buffer: Array, layout: Layout, offset: int) -> Array:
        """The array of that layout which starts `offset` bytes into a flat buffer."""

    @abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: str, device: str) -> Callable[[], Array]:
        """A function that returns a new, contiguous, unfilled array."""

    @abstractmethod
    def dense(self, array: Array, dtype: str) -> Array:
        """A contiguous copy in `dtype`."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @property
    def module(self) -> Any:
        """The library itself. All have `exp`, `zeros_like` and `broadcast_to`."""
        return sys.modules[self.name]

    def ordinary_allocator(
        self, shape: tuple[int, ...], dtype: str, device: str
    ) -> Callable[[], Array]:
        """Like `allocator`, for arrays that can do all that the framework's own can."""
        return self.allocator(shape, dtype, device)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        """A view with the axes in another order."""
        return array.transpose(order)

    def detached(self, view: Array) -> Array:
        """A view of a result that nothing else refers to, as an array in its own right."""
        return view

    def is_opaque(self, value: Any) -> bool:
        """Whether only the framework's own operators can get at the values."""
        return False

    def lend(self, array: Array, target: Framework) -> Array:
        """The same memory as an array of `target`. One of the two frameworks must know how."""
        return target.adopt(array, self)

    def adopt(self, array: Array, source: Framework) -> Array:
        """The same memory as an array of this framework."""
        return self.from_numpy(source.to_numpy(array), "cpu")

    def missing(self, device: str) -> str | None:
        """Why this framework cannot use `device` here."""
        return None if device == "cpu" else f"{self.name} arrays cannot be on {device}"

    def on(self, device: str) -> contextlib.AbstractContextManager[Any]:
        """A context in which the library's own operators can work on that device's arrays."""
        return contextlib.nullcontext()

    def stream(self, device: str) -> Callable[[], int]:
        """A function that returns the handle of the current stream on a GPU such as "cuda:0"."""
        raise TypeError(f"{self.name} arrays cannot be on {device}")

    def tracks_gradient(self, array: Array) -> bool:
        """Whether a result computed from `array` must carry a gradient."""
        return False

    def check_writable(self, out: Array) -> None:  # noqa: B027
        """Raise if `out` must not be written."""

    def overlap(self, a: Array, b: Array) -> bool:
        """Whether the address ranges of two arrays meet."""
        (a_low, a_high), (b_low, b_high) = self._bounds(a), self._bounds(b)
        return a_low < b_high and b_low < a_high

    def _bounds(self, array: Array) -> tuple[int, int]:
        layout, start = self.layout(array), self.address(array)
        spans = [(n - 1) * s for n, s in zip(layout.shape, layout.strides, strict=True)]
        low = start + sum(span for span in spans if span < 0)
        return low, low + sum(map(abs, spans)) + layout.itemsize


@functools.cache
def get(name: str) -> Framework:
    framework: Framework = import_module(f"{__package__}.{name}_arrays").FRAMEWORK
    return framework


def of(value: Any) -> Framework:
    """The framework that `value` belongs to. Lists and the like count as NumPy's."""
    for name, array_type in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(name), array_type, ())):
            return get(name)
    return get("numpy")


def share(array: Array, source: Framework, target: Framework) -> Array:
    """The same memory as an array of another framework."""
    if source is target or array is None:
        return array
    return source.lend(array, target)


def poison(array: Array) -> None:
    """Fill an array with NaN, or an unlikely code, so that what is not written shows."""
    array[...] = {"int8": -128, "uint8": 255}.get(str(array.dtype).removeprefix("torch."), math.nan)


def dtype_error(name: str, dtype: object) -> TypeError:
    return TypeError(
        f"{name} must hold real numbers (float64, float32, float16, bfloat16 or integers), "
        f"got dtype {dtype}"
    )
