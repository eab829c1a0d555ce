"""Fits a case to what a backend takes, so that the kind still reaches it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

from normbench.cases.corpus import Case, variants
from normops import Limits

_ABOUT_THE_WIDTH = ("widths", "wide", "very-wide")
_POWERS = [2**power for power in range(1, 15)]
_MODEL_WIDTH = 768
_MOST_DISTINCT, _MOST_ELEMENTS = 1 << 21, 140_000_000
"""Of a widened case: what the oracle is given to grade, and what the kernel is given to compute."""


def within(case: Case, limits: Limits, given: bool = False) -> Case | None:
    """The nearest case inside declared limits; or the case itself, for the backend to decline.

    None if the limits leave no such case. One that the user has `given` keeps its shape.
    """
    if limits.eps is not None and any(step.eps != limits.eps for step in case.steps):
        if not (given or all(step.eps for step in case.steps)):
            return None
        case = variants.with_eps(case, limits.eps, rescaled=case.kind == "eps" and not given)
    if given:
        return case
    if limits.max_rows and math.prod(case.shape[:-1]) > limits.max_rows:
        case = variants.with_fewer_rows(case, limits.max_rows)
    width, multiple = case.shape[-1], limits.width_multiple
    widest = limits.max_width // multiple * multiple if limits.max_width else math.inf
    if width % multiple and width > 1 and (width < widest or case.kind not in _ABOUT_THE_WIDTH):
        # A documented result still holds for whole repeats of its rows.
        other = math.lcm(width, multiple) if case.documented else width + -width % multiple
        if _affordable(case, other := int(min(other, widest))):
            case = variants.with_width(case, other)
    return case


def alternatives(case: Case, takes_width: Callable[[int], bool]) -> Iterator[Case]:
    """Cases of the same kind to offer in place of a declined one, the closest first."""
    width = case.shape[-1]
    # A lone value has rules of its own, which no wider row stands for.
    if case.kind not in _ABOUT_THE_WIDTH and width > 1 and not takes_width(width):
        fitting = (w for w in _nearest_first(width) if _affordable(case, w) and takes_width(w))
        if (other := next(fitting, None)) is None:
            return
        yield (case := variants.with_width(case, other))
    if case.kind == "combinations":  # Its other pairs must not be lost with the declined one.
        yield (one_dtype := variants.with_one_dtype(case))
        yield variants.with_dense_operands(case)
        yield variants.with_dense_operands(one_dtype)


@functools.cache
def _nearest_first(width: int) -> list[int]:
    """The widths that kernels favour: first the wider ones, then the narrower."""
    favoured = {-(-width // unit) * unit for unit in _POWERS} | {*_POWERS, _MODEL_WIDTH}
    return sorted(favoured, key=lambda other: (other < width, abs(other - width)))


def _affordable(case: Case, width: int) -> bool:
    distinct, rows = math.prod(case.steps[0].x.shape[:-1]), math.prod(case.shape[:-1])
    return width <= case.shape[-1] or (
        distinct * width <= _MOST_DISTINCT and rows * width <= _MOST_ELEMENTS
    )
