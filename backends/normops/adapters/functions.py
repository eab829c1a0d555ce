"""A plain function as a backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from normops.arrays import DTYPES, Array, frameworks
from normops.interface import Problem, Wrapper
from normops.operations import DIRECTIONS, PARAMETERS, Op, find
from normops.runtime import import_module


@dataclass(frozen=True)
class Declaration:
    """What a function takes. As a decorator it makes the function a backend."""

    arrays: str
    dtypes: tuple[str, ...]
    devices: tuple[str, ...]
    op: Op
    strided: bool
    mixed: bool
    optional: bool
    max_width: int | None

    def __call__(self, function: Callable[..., Any]) -> FunctionBackend:
        return FunctionBackend(function, self)


def backend(
    *,
    arrays: str = "numpy",
    dtypes: str | Iterable[str] = tuple(DTYPES),
    devices: str | Iterable[str] | None = None,
    op: str = "layer_norm",
    direction: str = "forward",
    strided: bool = True,
    mixed: bool = True,
    optional: bool = False,
    max_width: int | None = None,
) -> Declaration:
    """Declare what a kernel takes: `@normops.backend(arrays="torch", dtypes="float32")`.

    Args:
        arrays: "numpy", "torch" or "cupy".
        dtypes: The dtypes of x that it takes.
        devices: "cpu", "cuda" or both. By default "cuda" for CuPy and "cpu" otherwise.
        op: The operation, or one form of it such as "rms_norm:offset=1". The function takes
            its operands in order, then eps.
        direction: "forward" or "backward". A forward on torch tensors has autograd's backward too.
        strided: False if every operand must be contiguous.
        mixed: False if gamma and beta must have x's dtype.
        optional: True to receive None for an absent gamma or beta, not ones or zeros.
        max_width: The widest row it takes.
    """
    _choose("arrays", arrays, frameworks.NAMES)
    _choose("direction", direction, DIRECTIONS)
    return Declaration(
        arrays,
        _choose("dtypes", dtypes, tuple(DTYPES)),
        _choose("devices", devices or ("cuda" if arrays == "cupy" else "cpu"), ("cpu", "cuda")),
        find(op, direction),
        strided,
        mixed,
        optional,
        max_width,
    )


def _choose(name: str, given: str | Iterable[str], known: tuple[str, ...]) -> tuple[str, ...]:
    values = (
        tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    )
    if not values or any(value not in known for value in values):
        raise ValueError(f"{name} must be among {', '.join(map(repr, known))}, got {given!r}")
    return values


class FunctionBackend(Wrapper):
    """Calls `function(x, gamma, beta, eps)`, or the like for another operation."""

    def __init__(self, function: Callable[..., Any], declared: Declaration) -> None:
        self.function, self.declared = function, declared
        self.name = getattr(function, "__name__", type(function).__name__)
        self.ops, self.directions = (declared.op.label,), (declared.op.direction,)
        if declared.arrays == "torch" and declared.op.direction == "forward":
            self.directions, self.backward_by_autograd = DIRECTIONS, True
        self.dtypes, self.devices = declared.dtypes, declared.devices
        self.frameworks = (declared.arrays,)
        self.requires = {declared.arrays: "the function is declared to take its arrays"}
        if inspect.isfunction(function):
            expected = (*declared.op.inputs, "eps")
            signature = inspect.signature(function)
            try:
                signature.bind(*expected)
            except TypeError:
                raise TypeError(
                    f"{self.name} must take ({', '.join(expected)}), but takes {signature}"
                ) from None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def unavailable(self, device: str) -> str | None:
        return super().unavailable(device) or frameworks.get(self.frameworks[0]).missing(device)

    def unsupported(self, problem: Problem) -> str | None:
        declared, layouts = self.declared, problem.layouts.values()
        if not declared.strided and not all(layout.contiguous for layout in layouts):
            return "takes contiguous arrays only"
        if not declared.mixed and problem.has_mixed_dtypes:
            return "takes gamma and beta in x's dtype only"
        if declared.max_width is not None and problem.width > declared.max_width:
            return f"takes widths up to {declared.max_width}"
        return super().unsupported(problem)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        if op.direction != self.declared.op.direction:
            gradients = import_module("normops.adapters.function_gradients")  # It imports torch.
            call: Callable[[], Any] = gradients.bind_backward(
                self.function, op, operands, eps, self.declared.optional
            )
            return call
        framework = frameworks.get(self.frameworks[0])
        problem = Problem.of(op, framework, operands)

        def argument(name: str) -> Array:
            if operands.get(name) is None and name in PARAMETERS and not self.declared.optional:
                neutral = np.full(problem.width, op.neutral(name), DTYPES[problem.dtype])
                return framework.from_numpy(neutral, problem.x.device)
            return operands.get(name)

        return partial(self.function, *map(argument, op.inputs), eps)

    @property
    def source(self) -> object:
        return self.function
