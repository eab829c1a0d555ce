"""What a backend is."""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import normops
from normops.dtypes import DTYPES
from normops.ops import DIRECTIONS, OP_NAMES, Array, Kernel, Op, Problem


class Backend(ABC):
    """One implementation of the operations. The attributes declare what it takes."""

    name: str = ""
    ops: tuple[str, ...] = OP_NAMES
    directions: tuple[str, ...] = DIRECTIONS
    dtypes: tuple[str, ...] = tuple(DTYPES)
    devices: tuple[str, ...] = ("cpu",)
    frameworks: tuple[str, ...] = ("numpy",)
    """The kinds of array its kernels take. Others arrive as views of the first kind."""
    requires: Mapping[str, str] = {}
    """The modules it needs, each with the way to get it. Results record their versions."""
    writes_out: bool = False
    """Whether its kernels write into a contiguous `out`. Otherwise they are passed None."""
    differentiable: bool = False
    """Whether torch's autograd sees through its kernels."""
    backward_by_autograd: bool = False
    """Whether its backward is whatever autograd makes of its forward, which may be nothing."""
    waits: bool = False
    """Whether its calls return finished results, even if they are another library's arrays."""
    tight: bool = False
    """Whether it promises the grade `tight` on every finite input. Checks hold it to that."""
    by_default: bool = True
    """Whether the harness includes it when no backend is named."""
    compile_seconds: float = 0.0
    """How long a first call may spend compiling. The harness adds it to its time limit."""

    @abstractmethod
    def plan(self, problem: Problem) -> Kernel:
        """Return the kernel for all calls that look like `problem`. It is cached."""

    def unavailable(self, device: str) -> str | None:
        """Why the backend cannot run on this machine's `device`, and the remedy."""
        for module, remedy in self.requires.items():
            if importlib.util.find_spec(module) is None:
                return f"{module} is not installed: {remedy}"
        return None

    def unsupported(self, problem: Problem) -> str | None:
        """Why the backend does not take `problem`."""
        for value, taken in [
            (problem.op.name, self.ops),
            (problem.op.direction, self.directions),
            (problem.x.dtype, self.dtypes),
            (problem.x.device.partition(":")[0], self.devices),
        ]:
            if value not in taken:
                return f"takes {', '.join(taken)}, not {value}"
        return None

    def set_threads(self, count: int) -> None:
        """Use `count` CPU threads from now on."""
        normops.set_num_threads(count)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        """Return the call that a benchmark times. Work done here is not timed.

        The default is the public function, as users call it.
        """
        function = getattr(normops, op.function)
        arguments = [operands.get(name) for name in op.inputs if name != "dresidual"]
        options = {"out": out, "dresidual": operands.get("dresidual"), "backend": self}
        if self.name == normops.registry.DEFAULTS.get(self.devices[0]):
            del options["backend"]
        given = {name: value for name, value in options.items() if value is not None}
        return partial(function, *arguments, eps, **given)

    @property
    def source(self) -> object:
        """The class or function whose file, or package, identifies this backend's version."""
        return type(self)


class Wrapper(Backend):
    """A backend around someone else's kernel. It implements `bind`, and is measured as it is."""

    @abstractmethod
    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        """Return the library's own call. For a backward, the forward pass is run here."""

    def plan(self, problem: Problem) -> Kernel:
        def kernel(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
            operands = dict(zip(problem.op.slots, (x, b, c, d), strict=True))
            return self.bind(problem.op, operands, eps)()

        return kernel
