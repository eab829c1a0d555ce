"""What an author says of a kernel, and the backend that holds the kernel to it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

import numpy as np

from normops.arrays import DTYPES, Array, frameworks
from normops.interface import Kernel, Limits, Operands, Problem, Wrapper
from normops.operations import DIRECTIONS, PARAMETERS, Op, find

IN_PLACE = {"y": "x", "sum": "residual", "dgate": "gate", "dx": "dy"}
"""The operand in which an in-place kernel leaves each result."""


class Keywords(TypedDict, total=False):
    """Those of `normops.backend` and `normops.native`. docs/your-kernel.md has the defaults."""

    arrays: Literal["numpy", "torch", "cupy", "jax"]
    dtypes: str | Iterable[str]
    devices: str | Iterable[str] | None
    op: str
    direction: str
    strided: bool
    mixed: bool
    optional: bool
    saves: bool
    offset: float
    bias: bool
    residual: str | None
    gate_first: bool
    to: str
    static: bool
    eps: float | None
    overwrites: str | Iterable[str]
    width_multiple: int
    max_width: int | None
    max_rows: int | None


@dataclass(frozen=True)
class Declaration:
    """The keywords, checked and with their defaults."""

    arrays: str
    dtypes: tuple[str, ...]
    devices: tuple[str, ...]
    op: Op
    strided: bool
    mixed: bool
    optional: bool
    saves: bool
    overwrites: tuple[str, ...]
    limits: Limits

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Declaration:
        known = list(Keywords.__annotations__)
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
            raise TypeError(f"{name} is not a keyword of a backend; {hint}")
        (arrays,) = _choose("arrays", given.get("arrays", "numpy"), (*frameworks.NAMES, "jax"))
        (direction,) = _choose("direction", given.get("direction", "forward"), DIRECTIONS)
        op = _in_form(find(given.get("op", "layer_norm"), direction), given)
        operands = dict.fromkeys(n for way in op.directions for n in find(op.label, way).inputs)
        overwrites = given.get("overwrites", ())
        if arrays == "jax" and overwrites:
            raise ValueError("JAX arrays cannot be written to; leave out overwrites")
        if given.get("saves") and direction != "forward":
            raise ValueError("it is a forward that saves; add the backward with @kernel.backward")
        devices = given.get("devices") or ("cuda" if arrays == "cupy" else "cpu")
        return cls(
            arrays,
            _choose("dtypes", given.get("dtypes", tuple(DTYPES)), tuple(DTYPES)),
            _choose("devices", devices, ("cpu",) if arrays == "jax" else ("cpu", "cuda")),
            op,
            strided=given.get("strided", arrays != "jax"),  # JAX has no strided arrays.
            mixed=given.get("mixed", True),
            optional=given.get("optional", False),
            saves=given.get("saves", False),
            overwrites=_choose("overwrites", overwrites, tuple(operands)) if overwrites else (),
            limits=Limits(**{n: given[n] for n in Limits.__annotations__ if n in given}),
        )

    def op_in(self, direction: str) -> Op:
        return find(self.op.label, direction)


def _in_form(op: Op, given: Mapping[str, Any]) -> Op:
    if given.get("residual") is not None and not op.fused:
        raise ValueError(f"{op.name} has no residual; did you mean op='add_{op.name}'?")
    of_steps = [name for name in ("gate_first", "to", "static") if name in given]
    if not op.has_options(of_steps):
        raise ValueError(
            f"{op.name} has no {' or '.join(of_steps)}; name another operation with op"
        )
    return op.given(
        **{n: given[n] for n in ("offset", "bias", "residual", *of_steps) if n in given}
    )


def _choose(name: str, given: str | Iterable[str], known: tuple[str, ...]) -> tuple[str, ...]:
    values = (
        tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    )
    if not values or any(value not in known for value in values):
        raise ValueError(f"{name} must be among {', '.join(map(repr, known))}, got {given!r}")
    return values


def of_another_layer(operands: Operands) -> Operands:
    """Other values. In a model, more forwards run before a backward, and must not disturb it."""
    halved = {name: array / 2 for name, array in operands.items() if array is not None}
    for name, array in halved.items():
        if isinstance(array, np.ndarray):  # NumPy widens bfloat16.
            halved[name] = array.astype(operands[name].dtype)
    return operands | halved


class Declared(Wrapper):
    """A user's kernel, which takes what its declaration says."""

    def __init__(self, name: str, declared: Declaration) -> None:
        self.name, self.declared = name, declared
        self.ops, self.directions = (declared.op.label,), (declared.op.direction,)
        self.dtypes, self.devices = declared.dtypes, declared.devices
        self.limits, self.overwrites = declared.limits, declared.overwrites
        self.frameworks = ("numpy" if declared.arrays == "jax" else declared.arrays,)
        self.requires = {declared.arrays: "the kernel is declared to take its arrays"}

    def prepared(self, parameters: Mapping[str, Any]) -> Declared:
        """Ready to be called, with these values for its tuning parameters."""
        return self

    def unavailable(self, device: str) -> str | None:
        return super().unavailable(device) or frameworks.get(self.frameworks[0]).missing(device)

    def unsupported(self, problem: Problem) -> str | None:
        declared, layouts = self.declared, problem.layouts.values()
        if not declared.strided and not all(layout.contiguous for layout in layouts):
            return "takes contiguous arrays only"
        if not declared.mixed and problem.has_mixed_dtypes:
            return "takes gamma and beta in x's dtype only"
        # Where offset + gamma cancels, only float64 could honour the last bits of such a gamma.
        if declared.op.offset and "float64" in {a.dtype for a in layouts} - {*declared.dtypes}:
            return "takes no float64"
        return super().unsupported(self._as_declared(problem))

    def plan(self, problem: Problem) -> Kernel:
        return super().plan(self._as_declared(problem))

    def _as_declared(self, problem: Problem) -> Problem:
        """A forward that is called without a parameter suits a kernel that has no such one."""
        own = self.declared.op_in(problem.op.direction)
        if own.direction == "backward" or not {*problem.layouts} <= {*own.inputs}:
            return problem
        off = {name: value for name, value in own.form.items() if value is False}
        return replace(problem, op=problem.op.given(**off))

    def filled(self, op: Op, operands: Mapping[str, Array]) -> Operands:
        """With ones or zeros for an absent gamma or beta, unless the kernel takes None."""
        found = {name: operands.get(name) for name in op.inputs}
        absent = [name for name in PARAMETERS if name in found and found[name] is None]
        for name in () if self.declared.optional else absent:
            framework = frameworks.of(operands["x"])
            problem = Problem.of(op, framework, operands)
            neutral = np.full(problem.width, op.neutral(name), DTYPES[problem.dtype])
            found[name] = framework.from_numpy(neutral, problem.x.device)
        return found

    def forward_operands(self, backward: Op, operands: Mapping[str, Array]) -> Operands:
        """Those of a forward call that normalises this backward's x, and may overwrite them."""
        forward, framework = self.declared.op_in("forward"), frameworks.of(operands["x"])
        problem = Problem.of(backward, framework, operands)
        x, gamma = framework.dense(operands["x"], problem.x.dtype), operands.get("gamma")
        found = {"x": x, "gamma": gamma}
        if gamma is not None:
            found["gamma"] = framework.dense(gamma, problem.gradient_dtype)
            found["beta"] = framework.dense(gamma, problem.gradient_dtype)
            found["beta"][...] = 0.25  # No gradient depends on beta, and one that does should show.
        for name in {"gate", "scale", "beta"} & {*problem.layouts}:
            found[name] = framework.dense(operands[name], problem.layouts[name].dtype)
        if forward.modulated:
            found["shift"] = framework.dense(operands["scale"], problem.layouts["scale"].dtype)
        if forward.fused:
            found |= {"x": framework.dense(operands["dy"], problem.dtype), "residual": x}
            found["x"][...] = 0
            if problem.dtype == problem.x.dtype:  # A narrower x could not hold its part.
                found["x"][..., ::2] = x[..., ::2]
                x[..., ::2] = 0
        return self.filled(forward, found)
