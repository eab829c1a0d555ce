"""The kind that crosses conditions, since many faults show only when two of them meet."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from normbench.cases.corpus.kinds import Case, CaseMaker, Kinds
from normbench.cases.inputs import Inputs, Placed
from normbench.cases.values import LAYOUTS, cast, laid_out
from normops.arrays import Array
from normops.operations import PARAMETERS

KINDS = Kinds()
ROWS = [(1, 1), (2, 3), (16, 4), (103, 5), (512, 4), (821, 5), (13_109, 5)]
"""Batch and sequence: from one row to past 65,536, in whole blocks and with some left over."""
WIDTHS = [3, 16, 100, 128, 769, 1024, 4099, 12_288]
MOST_ELEMENTS = 8_500_000
_MOST_DISTINCT = 1 << 15
"""A case with more elements repeats its rows, which spares the oracle."""
_PLACES = [*LAYOUTS, "misaligned"]

# For gamma and for beta: None if it is absent, or how it differs from the plain form.
_PARAMETERS = [
    *(("", ""), (None, ""), ("", None), (None, None)),
    *(("mixed", "mixed"), (None, "mixed"), ("mixed", None), ("", "mixed")),
    *(("stepped", "stepped"), ("stepped", None), ("misaligned", "misaligned")),
]


@KINDS.core
def combinations(make: CaseMaker) -> Iterator[Case]:
    """Each pair of a row count, a width, a rank, a layout and a form of gamma and beta."""
    names = [name for name in PARAMETERS if name in make.op.inputs]
    factors: dict[str, Sequence[Any]] = {
        "rows": ROWS,
        "width": WIDTHS,
        "rank": (3, 2, 4),
        "parameters": list(dict.fromkeys(forms[: len(names)] for forms in _PARAMETERS)),
        **{name: _PLACES for name in make.op.inputs if name not in PARAMETERS},
    }
    for chosen in sorted(all_pairs(factors, _fits, _cost, make.rng), key=_elements):
        (batch, rows), width, rank = (chosen.pop(key) for key in ("rows", "width", "rank"))
        forms = dict(zip(names, chosen.pop("parameters"), strict=True)) | chosen
        shape = {2: (batch * rows, width), 3: (batch, rows, width), 4: (batch, 1, rows, width)}[
            rank
        ]
        repeated = rank > 2 and batch > 3 and math.prod(shape) > _MOST_DISTINCT
        case = make.stacked("", *shape) if repeated else make.sized("", *shape)
        arrays = case.steps[0].arrays
        operands = {name: _in_form(arrays[name], form, make) for name, form in forms.items()}
        words = [f"{form or 'no'} {n}" for n, form in forms.items() if form not in ("", _PLACES[0])]
        step = Inputs.of(make.op, operands, make.eps)
        yield replace(case, name=", ".join(words) or "plain operands", steps=(step,))


def _in_form(values: Array, form: str | None, make: CaseMaker) -> Placed | None:
    if form is None:
        return None
    if form == "mixed":  # A third uses the bits that x's dtype lacks.
        return Placed.of(cast(values.astype(np.float64) * (4 / 3), make.other_dtype))
    if form == "misaligned":
        return Placed.of(values, skew=1)
    return laid_out(values, form or "contiguous")


def _elements(chosen: Mapping[str, Any]) -> int:
    return int(math.prod(chosen.get("rows", ())) * chosen.get("width", min(WIDTHS)))


def _cost(chosen: Mapping[str, Any]) -> int:
    """Small cases all cost about the same."""
    return max(_elements(chosen), 1 << 18)


def _fits(chosen: Mapping[str, Any]) -> bool:
    """With two axes, an entry of the first is one row, and repeating it would make all alike."""
    return _elements(chosen) <= (_MOST_DISTINCT if chosen.get("rank") == 2 else MOST_ELEMENTS)


def all_pairs(
    factors: Mapping[str, Sequence[Any]],
    allowed: Callable[[Mapping[str, Any]], bool],
    cost: Callable[[Mapping[str, Any]], int],
    rng: np.random.Generator,
) -> Iterator[dict[str, Any]]:
    """Choices of one level for each factor, such that any two levels that are allowed meet.

    Each choice starts from a pair that has not met. Each other factor then takes, of its
    cheapest levels, the one that makes the most new pairs.
    """
    levels = [(name, level) for name, own in factors.items() for level in own]
    pairs = [
        pair
        for pair in itertools.combinations(levels, 2)
        if pair[0][0] != pair[1][0] and allowed(dict(pair))
    ]
    waiting = set(map(frozenset, pairs))
    for index in sorted(rng.permutation(len(pairs)), key=lambda i: -cost(dict(pairs[i]))):
        if frozenset(pairs[index]) not in waiting:
            continue
        chosen = dict(pairs[index])
        for name in (name for name in factors if name not in chosen):
            gains = {
                level: (
                    -cost(chosen | {name: level}),
                    sum(frozenset([(name, level), other]) in waiting for other in chosen.items()),
                )
                for level in factors[name]
                if allowed(chosen | {name: level})
            }
            chosen[name] = max(gains, key=gains.__getitem__)
        waiting -= set(map(frozenset, itertools.combinations(chosen.items(), 2)))
        yield chosen
