"""A function as a backend, with a second function or with autograd for its backward."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from normops.adapters.declaration import IN_PLACE, Declaration, Declared, of_another_layer
from normops.adapters.signatures import Signature, require_known
from normops.arrays import Array, frameworks
from normops.errors import UnsupportedError
from normops.interface import Kernel, Operands, Problem
from normops.operations import DIRECTIONS, Op, pack
from normops.runtime import import_module


class FunctionBackend(Declared):
    def __init__(self, function: Callable[..., Any], declared: Declaration) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__), declared)
        self.function, self.parameters = function, dict[str, Any]()
        own = Signature(self.name, function, declared.op, declared)
        self._signatures = {declared.op.direction: own}
        self.writes_out = own.takes_out
        if declared.arrays in ("torch", "jax") and declared.op.direction == "forward":
            self.directions = declared.op.directions
            self.backward_by_autograd = declared.op.differentiable

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator that adds the other direction. After eps it gets what the forward saved."""
        if "backward" in self._signatures:
            raise ValueError(f"{self.name} has a backward already")
        name, op = getattr(function, "__name__", "its backward"), self.declared.op_in("backward")
        self._signatures["backward"] = Signature(name, function, op, self.declared)
        self.directions, self.backward_by_autograd = DIRECTIONS, False
        self.writes_out |= self._signatures["backward"].takes_out
        return self if name == self.name else function  # The backend must keep its name.

    def prepared(self, parameters: Mapping[str, Any]) -> Declared:
        own = self._signatures.values()
        require_known(self.name, parameters, [n for each in own for n in each.tunable(parameters)])
        for direction, signature in self._signatures.items():
            if not (self.declared.saves and direction == "backward"):
                signature.require_complete(self.parameters | dict(parameters))
        if not parameters:
            return self
        tuned = copy.copy(self)
        tuned.parameters = dict(parameters)
        return tuned

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        self.limits.require_eps(eps)
        if op.direction not in self._signatures:
            return _copying(self._derived_backward(op, operands, eps), out)
        given = self._converted(self.filled(op, operands))
        if op.direction == "forward" or not self.declared.saves:
            return self._bound(op, given, eps, out)
        saved = self._saved(self.forward_operands(op, operands), eps)
        self._saved(of_another_layer(self.forward_operands(op, operands)), eps)
        return _only_once_if_spoilt(self._bound(op, given, eps, out, saved), saved)

    def plan(self, problem: Problem) -> Kernel:
        """A forward that takes its operands as they come needs nothing bound."""
        op = self.declared.op_in(problem.op.direction)
        signature = self._signatures.get(op.direction)
        plain = op.direction == "forward" and not (self.overwrites or self.writes_out)
        if not (signature and plain and {*op.inputs} == {*problem.layouts}):
            return super().plan(problem)
        function = partial(self.function, **signature.keywords(self.parameters, None))
        slots, saves, count = signature.slots, self.declared.saves, len(op.outputs)
        require_eps = self.limits.require_eps

        def kernel(operands: Operands, eps: float, out: Array) -> Any:
            require_eps(eps)
            returned = function(*[eps if n == "eps" else operands.get(n) for n in slots])
            return pack(returned[:count]) if saves else returned

        return kernel

    def _converted(self, operands: Operands) -> Operands:
        """As the function takes them."""
        return operands

    def _derived_backward(
        self, op: Op, operands: Mapping[str, Array], eps: float
    ) -> Callable[[], Any]:
        forward = self.declared.op_in("forward")
        gradients = import_module("normops.adapters.torch_gradients")  # It imports torch.
        call: Callable[[], Any] = gradients.bind_backward(
            lambda given: self._bound(forward, given, eps)(), op, operands, self.declared
        )
        return call

    def _saved(self, operands: Operands, eps: float) -> Sequence[Any]:
        forward = self.declared.op_in("forward")
        returned = self._as_written(forward, self._converted(operands), eps, None, ())()
        if not isinstance(returned, tuple | list) or len(returned) < len(forward.outputs):
            raise TypeError(
                f"with saves=True, {self.name} must return a tuple: "
                f"{', '.join(forward.outputs)} and then what it saved"
            )
        return returned[len(forward.outputs) :]

    def _bound(
        self, op: Op, operands: Operands, eps: float, out: Array = None, saved: Sequence[Any] = ()
    ) -> Callable[[], Any]:
        """The call, which returns the operation's results and nothing else."""
        if out is not None and not self._signatures[op.direction].takes_out:
            return _copying(self._bound(op, operands, eps, None, saved), out)
        call, count = self._as_written(op, operands, eps, out, saved), len(op.outputs)
        saves = self.declared.saves and op.direction == "forward"
        if not (saves or op.outputs != op.whole.outputs):
            return call

        def without_the_rest() -> Any:
            returned = call()
            return pack(returned[:count]) if type(returned) in (tuple, list) else returned

        return without_the_rest

    def _as_written(
        self, op: Op, operands: Operands, eps: float, out: Array, saved: Sequence[Any]
    ) -> Callable[[], Any]:
        """The call. Results that the function leaves in `out` or in an operand are returned too."""
        signature, values = self._signatures[op.direction], {**operands, "eps": eps, "out": out}
        places = [IN_PLACE.get(name, "") for name in op.outputs]
        left = [operands.get(name) if name in self.overwrites else None for name in places]
        if out is None and signature.needs_out:
            given_out = signature.bind_but_out(values, saved, self.parameters)
            allocate = Problem.of(op, frameworks.of(operands["x"]), operands).allocators()[0]
            return lambda: _led_by(new := allocate(), given_out(new), left)
        call = signature.bind(values, saved, self.parameters)
        if out is not None:
            frameworks.poison(out)  # So that a function which ignores it is found out.
            return lambda: _led_by(out, call(), left)
        if any(operand is None for operand in left):
            return call
        in_place = pack(left)
        return lambda: in_place if (returned := call()) is None else returned

    @property
    def source(self) -> object:
        return self.function


def _only_once_if_spoilt(call: Callable[[], Any], saved: Sequence[Any]) -> Callable[[], Any]:
    """A backward may use what was saved as scratch, but then it cannot be repeated."""

    def contents() -> list[bytes]:
        arrays = (each for each in saved if type(each) in frameworks.of(each).signatures)
        return [frameworks.of(each).to_numpy(each).tobytes() for each in arrays]

    def counted() -> Any:
        if next(calls) == 1 and contents() != before:
            raise UnsupportedError("its backward writes to what was saved, and timing repeats it")
        return call()

    before, calls = contents(), itertools.count()
    return counted


def _led_by(out: Array, returned: Any, left: Sequence[Array]) -> Any:
    """The first result is what `out` holds, whatever the function returns for it."""
    if returned is None:
        return out if len(left) == 1 else (out, *left[1:])
    return (out, *returned[1:]) if type(returned) in (tuple, list) else out


def _copying(call: Callable[[], Any], out: Array) -> Callable[[], Any]:
    """For the direction that takes no `out`, of a backend whose other direction does."""
    if out is None:
        return call

    def into_out() -> Any:
        first, *others = returned if type(returned := call()) in (tuple, list) else [returned]
        out[...] = first
        return pack([out, *others])

    return into_out
