"""A baseline whose backward pays for torch's autograd engine, as a user's kernel may have to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import normops
from normops import Backend, Wrapper
from normops.arrays import Array
from normops.functional import bind
from normops.interface import Problem
from normops.operations import Op, find


class ThroughEngine(Wrapper):
    frameworks = ("torch",)
    backward_by_autograd = True

    def __init__(self, baseline: Backend) -> None:
        self._baseline = baseline
        kept = "name ops options directions dtypes devices requires compile_seconds"
        vars(self).update({name: getattr(baseline, name) for name in kept.split()})

    def unsupported(self, problem: Problem) -> str | None:
        return self._baseline.unsupported(problem)

    def set_threads(self, count: int) -> None:
        self._baseline.set_threads(count)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        if op.direction == "forward":
            return bind(self._baseline, op, operands, eps)
        forward = find(op.label)

        def recorded(*arguments: Any) -> Any:
            given = dict(zip(forward.inputs, arguments, strict=False))
            return bind(self._baseline, forward, given, eps)()

        function: Wrapper = normops.backend(arrays="torch", op=op.label)(recorded)
        return function.bind(op, operands, eps)
