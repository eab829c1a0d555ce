"""A case with one of its conditions changed: to suit a kernel, or to see what makes it fail."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from normbench.cases.corpus.kinds import Case, CaseMaker
from normbench.cases.inputs import Inputs, Placed
from normbench.cases.values import cast, laid_out
from normops.arrays import Array
from normops.operations import PARAMETERS, Shape


def _each_operand(case: Case, change: Callable[[str, Placed], Placed]) -> Case:
    changed = {
        step: replace(step, operands={n: change(n, p) for n, p in step.operands.items()})
        for step in dict.fromkeys(case.steps)
    }
    return replace(case, steps=tuple(map(changed.__getitem__, case.steps)))


def with_width(case: Case, width: int) -> Case:
    """Every row repeated up to `width`, or cut there. The layouts stay as they are."""

    def resized(array: Array) -> Array:
        return array.take(np.arange(width), axis=-1, mode="wrap")

    documented = None
    if case.documented and width % case.shape[-1] == 0:  # Whole repeats keep a row's statistics.
        documented = resized(case.documented[0]), case.documented[1]
    per_row = {each.name for each in case.steps[0].op.operands if each.shape is Shape.PER_ROW}
    found = _each_operand(case, lambda n, p: p if n in per_row else p.like(resized(p.array)))
    return replace(found, documented=documented)


def with_rows(case: Case, batch: int, rows: int) -> Case:
    """Ordinary values in that many rows, on three axes. The layouts stay as they are."""
    first = case.steps[0]
    shape = (batch, rows, case.shape[-1])
    ordinary = _maker(first).ordinary(*shape)

    def change(name: str, placed: Placed) -> Placed:
        if name in PARAMETERS:
            return placed
        if len(placed.layout.shape) == len(shape):
            return placed.like(ordinary[name])
        return laid_out(ordinary[name], "contiguous" if placed.layout.contiguous else "stepped")

    return replace(_each_operand(case, change), repeats=1)


def with_fewer_rows(case: Case, most: int) -> Case:
    """As many of its last rows as fit in that number, on as many axes as before."""
    entry = math.prod(case.shape[1:-1])
    if case.repeats > 1 and most // entry > 3:
        return replace(case, repeats=most // entry - 2)
    index, room = [slice(None)], most
    for size in reversed(case.steps[0].x.shape[:-1]):
        index.insert(0, slice(-min(size, room), None))
        room //= min(size, room)
    parts = {step: step.part(tuple(index)) for step in case.steps}
    return replace(
        case, steps=tuple(map(parts.__getitem__, case.steps)), documented=None, repeats=1
    )


def with_eps(case: Case, eps: float, rescaled: bool) -> Case:
    """With `rescaled`, each variance keeps its size beside eps."""
    if rescaled and eps:
        factor = math.sqrt(eps / case.steps[0].eps)

        def scaled(name: str, placed: Placed) -> Placed:
            values = placed.array.astype(np.float64) * (factor if name in ("x", "residual") else 1)
            return placed.refilled(cast(values, placed.layout.dtype))

        case = _each_operand(case, scaled)
    changed = {step: replace(step, eps=eps) for step in case.steps}
    return replace(case, steps=tuple(map(changed.__getitem__, case.steps)), documented=None)


def with_one_row(case: Case, index: tuple[int, ...]) -> Case:
    """The first call, on the row of the element at `index` alone."""
    row = (*(slice(i, i + 1) for i in index[:-1]), slice(None))
    return replace(case, steps=(case.steps[0].part(row),), documented=None, repeats=1)


def with_dense_operands(case: Case) -> Case:
    """Contiguous, and each starting on a cache line."""
    return _each_operand(case, lambda name, placed: Placed.of(placed.array))


def with_one_dtype(case: Case) -> Case:
    make = _maker(case.steps[0])
    return _each_operand(case, lambda name, placed: placed.like(make.cast(placed.array, name)))


def with_all_parameters(case: Case) -> Case:
    """Ordinary values for an absent gamma or beta."""
    ordinary = _maker(case.steps[0]).ordinary(1, case.shape[-1])
    parameters = {name: ordinary[name] for name in PARAMETERS if name in ordinary}
    steps = (Inputs.of(step.op, {**parameters, **step.operands}, step.eps) for step in case.steps)
    return replace(case, steps=tuple(steps))


def with_ordinary_values(case: Case) -> Case:
    """The first call alone, on normal values and the usual eps."""
    first = case.steps[0]
    make = _maker(first)
    ordinary = make.ordinary(*first.x.shape)
    if "dy" in ordinary and case.repeats > 1:  # Its zeros are part of how the case is stacked.
        ordinary["dy"] = first.arrays["dy"]
    case = replace(case, steps=(replace(first, eps=make.eps),), documented=None)

    def refilled(name: str, placed: Placed) -> Placed:
        return placed.refilled(
            cast(np.resize(ordinary[name], placed.layout.shape), placed.layout.dtype)
        )

    return _each_operand(case, refilled)


def _maker(step: Inputs) -> CaseMaker:
    return CaseMaker("variants", step.op, step.dtype, 1e-5, 0, "cpu")
