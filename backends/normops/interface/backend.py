"""What a backend is."""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

from normops.arrays import DTYPES, Array
from normops.interface.limits import Limits
from normops.interface.problem import Kernel, Operands, Problem
from normops.operations import DIRECTIONS, Op
from normops.runtime import threads


def takes_form(ops: Collection[str], options: Collection[str], op: Op) -> bool:
    """Whether a backend that lists these operations and options takes `op` in its form."""
    # A kernel for a float32 stream also takes the calls in which the data is no narrower.
    if op.label in ops or op.given(residual="float32").label in ops:
        return True
    if op.whole is not op:  # Any kernel can be called without a parameter.
        return takes_form(ops, options, op.whole)
    return op.name in ops and set(op.form) <= {*options}


class Backend(ABC):
    """One implementation of the operations. The attributes declare what it takes."""

    name: str = ""
    ops: tuple[str, ...] = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
    """Names, or labels such as "rms_norm:offset=1" for one form alone. The default never grows."""
    options: tuple[str, ...] = ()
    """Those that it takes with any value, of `operations.OPTIONS`."""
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
    limits: Limits = Limits()
    """The harness draws its cases to fit them."""
    overwrites: tuple[str, ...] = ()
    """The operands that the call from a `Wrapper`'s `bind` may write to, and may return."""
    interpreted: bool = False
    """Whether it runs in an interpreter here, so that it is checked briefly and never timed."""
    notes: tuple[str, ...] = ()
    """Sentences for its verdict, such as what it was recognised as."""

    @abstractmethod
    def plan(self, problem: Problem) -> Kernel:
        """Return the kernel for all calls that look like `problem`. It is cached."""

    def unavailable(self, device: str) -> str | None:
        """Why the backend cannot run on this machine's `device`, and the remedy."""
        for module, remedy in self.requires.items():
            if importlib.util.find_spec(module) is None:
                return f"{module} is not installed: {remedy}"
        return None

    def takes(self, op: Op) -> bool:
        return takes_form(self.ops, self.options, op)

    def unsupported(self, problem: Problem) -> str | None:
        """Why the backend does not take `problem`."""
        op = problem.op
        if not self.takes(op):
            return f"takes {', '.join(self.ops)}, not {op.label}"
        for value, taken in [
            (op.direction, self.directions),
            (problem.dtype, self.dtypes),
            (problem.x.device.partition(":")[0], self.devices),
        ]:
            if value not in taken:
                return f"takes {', '.join(taken)}, not {value}"
        for name in self.overwrites:
            if name in problem.layouts and problem.layouts[name].broadcast:
                return f"overwrites {name}, which therefore cannot be broadcast"
        return self.limits.refusal(problem.rows, problem.width)

    def check_bounds(self, op: Op, operands: Mapping[str, Array], eps: float) -> None:  # noqa: B027
        """Raise `OutOfBoundsError` if this call reaches outside its arrays. Most cannot tell."""

    def set_threads(self, count: int) -> None:
        """Use `count` CPU threads from now on."""
        threads.set_num_threads(count)

    @property
    def source(self) -> object:
        """What identifies its version: a class or function, by its file or package; or a digest."""
        return type(self)


class Wrapper(Backend):
    """A backend around someone else's kernel. It implements `bind`, and is measured as it is."""

    @abstractmethod
    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        """Return the library's own call. Work done here, such as a forward pass, is not timed."""

    def plan(self, problem: Problem) -> Kernel:
        framework, layouts = problem.framework, problem.layouts
        spoilt = [name for name in self.overwrites if name in layouts]

        def kernel(operands: Operands, eps: float, out: Array) -> Any:
            """The library's functions never change their arguments."""
            copies = {n: framework.dense(operands[n], layouts[n].dtype) for n in spoilt}
            return self.bind(problem.op, operands | copies, eps, out)()

        return kernel
