"""Finds a small case that fails in the same way, and on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from normbench.cases.corpus import Case
from normbench.cases.inputs import Inputs


def shrink(case: Case, fails: Callable[[Case], bool], attempts: int) -> Case:
    """Drop rows, then columns, while the case goes on failing."""
    if len(case.steps) > 1 or case.documented or case.repeats > 1:
        return case
    while True:
        for part in _parts(case.steps[0]):
            if (attempts := attempts - 1) < 0:
                return case
            if fails(smaller := replace(case, steps=(part,))):
                case = smaller
                break
        else:
            return case


def _parts(step: Inputs) -> Iterator[Inputs]:
    shape = step.x.shape
    for axis, size in enumerate(shape):
        least = 2 if axis == len(shape) - 1 else 1  # At width 1 nothing is left to get wrong.
        for keep in dict.fromkeys([least, size // 8, size // 2, size - size // 4]):
            for kept in (slice(keep), slice(size - keep, size)) if least <= keep < size else ():
                yield step.part(
                    tuple(kept if a == axis else slice(None) for a in range(len(shape)))
                )


def after_another_call(case: Case) -> Case:
    """The case after a call on other values, for a kernel that remembers an earlier one."""
    first = case.steps[0]
    if case.repeats > 1:  # Such a case is one call.
        return case
    others = {name: placed.refilled(-placed.array) for name, placed in first.operands.items()}
    return replace(case, steps=(replace(first, operands=others), *case.steps), documented=None)
