"""A `torch.nn.Module` class or a `torch.autograd.Function` as a backend, in both directions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from normops.adapters import interpreter
from normops.adapters.class_calls import Callee, FunctionCallee, ModuleCallee
from normops.adapters.conventions import Conventions, find_conventions, named_op
from normops.adapters.declaration import Declaration, Declared
from normops.adapters.torch_gradients import bind_backward
from normops.arrays import Array
from normops.interface import Kernel, Operands, Problem
from normops.operations import PARAMETERS, Op, pack


def recognised(
    cls: type, given: Mapping[str, Any], op: str, parameters: Mapping[str, Any]
) -> ClassBackend:
    """`given` has the keywords that were declared for it. They replace those that are found."""
    kind = ModuleCallee if issubclass(cls, torch.nn.Module) else FunctionCallee

    def examine() -> ClassBackend:
        callee = kind(cls, parameters, wanted := named_op(op, given))
        found = find_conventions(callee, wanted, given)
        keywords = {**found.keywords, **given, "op": found.keywords["op"], "arrays": "torch"}
        return ClassBackend(callee, found, Declaration.of(keywords))

    return interpreter.if_it_launches(examine) or examine()


class ClassBackend(Declared):
    def __init__(self, callee: Callee, found: Conventions, declared: Declaration) -> None:
        super().__init__(callee.cls.__name__, declared)
        self.directions, self.notes = declared.op.directions, tuple(found.notes)
        self.backward_by_autograd = declared.op.differentiable
        self._callee, self._places, self._rank = callee, found.places, found.rank

    def unsupported(self, problem: Problem) -> str | None:
        if problem.op.has_step and self._rank not in (None, len(problem.x.shape)):
            return f"takes {self._rank} axes"
        merged = self._rank is not None and len(problem.x.shape) > self._rank
        if merged and not all(layout.contiguous for layout in problem.layouts.values()):
            return f"takes {self._rank} axes, and strided arrays cannot be viewed so"
        return super().unsupported(problem)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        self.limits.require_eps(eps)
        if op.direction == "forward":
            return self._forward(self.filled(op, operands), eps)
        return bind_backward(lambda given: self._forward(given, eps)(), op, operands, self.declared)

    def plan(self, problem: Problem) -> Kernel:
        """A module is built once for each thread and eps, and not for each call."""
        if problem.op.direction == "backward" or self.overwrites:
            return super().plan(problem)
        op, callee = self.declared.op_in("forward"), self._callee.reusing()

        def kernel(operands: Operands, eps: float, out: Array) -> Any:
            self.limits.require_eps(eps)
            with torch.no_grad():  # The library records the call itself.
                return self._forward(self.filled(op, operands), eps, callee)()

        return kernel

    def _forward(
        self, operands: Operands, eps: float, callee: Callee | None = None
    ) -> Callable[[], Any]:
        shape, places, axis = operands["x"].shape, self._places, self.declared.op.axis
        as_it_is = self._rank in (None, len(shape))
        if not as_it_is:
            taken = _in_rank(tuple(shape), axis, self._rank or 0)
            operands = {n: a if n in PARAMETERS else a.reshape(taken) for n, a in operands.items()}
        call = (callee or self._callee).bind(operands, eps, shape[axis or -1])

        def selected() -> Any:
            returned = call()
            if isinstance(returned, tuple | list):
                returned = pack([returned[place] for place in places])
            if as_it_is:
                return returned
            many = isinstance(returned, tuple)
            return tuple(r.reshape(shape) for r in returned) if many else returned.reshape(shape)

        return selected

    @property
    def source(self) -> object:
        return self._callee.cls


def _in_rank(shape: tuple[int, ...], axis: int | None, rank: int) -> tuple[int, ...]:
    """With axes of size 1 added, or the outer ones merged. `axis` is 1, or None for the last."""
    if axis is None:
        padded = (1,) * rank + shape
        return math.prod(padded[: 1 - rank]), *padded[1 - rank :]
    padded = shape + (1,) * rank
    return *padded[: rank - 1], math.prod(padded[rank - 1 :])
