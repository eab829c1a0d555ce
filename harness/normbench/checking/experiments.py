"""Runs a failing case again without one of its conditions, to see whether that one is to blame."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from normbench.cases.corpus import Case, variants
from normbench.cases.corpus.kinds import VECTOR_WIDTH
from normbench.oracle.grading import Element
from normops.operations import PARAMETERS

_UNDER_THE_GRID_LIMIT = 60_001
_MOST_ELEMENTS = 1 << 21


class Experiments:
    def __init__(self, case: Case, worst: Element | None, passes: Callable[[Case], bool]) -> None:
        """`passes` runs the same backend on another case."""
        self.case, self.worst, self.passes = case, worst, passes
        first = case.steps[0]
        self.rows, self.width = math.prod(case.shape[:-1]), case.shape[-1]
        self.absent = [n for n in PARAMETERS if n in first.op.inputs and n not in first.operands]
        self.blames = functools.cache(self._blames)
        """Whether the backend passes once a condition is taken out of the case."""

    def _blames(self, condition: str) -> bool:
        other = self._without(condition)
        return other is not None and self.passes(other)

    def _without(self, condition: str) -> Case | None:
        """None if the case does not have the condition."""
        case, width, operands = self.case, self.width, self.case.steps[0].operands.values()
        match condition:
            case "values":
                return variants.with_ordinary_values(case)
            case "rows":
                return self._with_rows(2, 4)
            case "grid":
                return self._with_rows(1, _UNDER_THE_GRID_LIMIT) or self._with_rows(1, 1025)
            case "neighbours" if self.worst and len(self.worst.index) == len(case.shape):
                return variants.with_one_row(case, self.worst.index)
            case "tail" if width % VECTOR_WIDTH:
                return variants.with_width(case, width + -width % VECTOR_WIDTH)
            case "width":
                other = VECTOR_WIDTH if width > VECTOR_WIDTH else 32 if width == 16 else 16
                return variants.with_ordinary_values(variants.with_width(case, other))
            case "great-width" if width > VECTOR_WIDTH:
                return self._without("width")
            case "layout" if any(p.skew or not p.layout.contiguous for p in operands):
                return variants.with_dense_operands(case)
            case "absent" if self.absent:
                return variants.with_all_parameters(case)
            case "dtypes" if self._is_mixed():
                return variants.with_one_dtype(case)
            case "graph" if case.graph:
                return replace(case, graph=False)
        return None

    def _is_mixed(self) -> bool:
        step = self.case.steps[0]
        return any(
            step.arrays[n].dtype.name != step.dtype for n in PARAMETERS if n in step.operands
        )

    def _with_rows(self, batch: int, rows: int) -> Case | None:
        affordable = batch * rows * self.width <= _MOST_ELEMENTS
        return variants.with_rows(self.case, batch, rows) if affordable else None

    def summary(self) -> str:
        """The conditions that the failure needs, in a sentence; or nothing."""
        if len(self.case.steps) > 1:
            return ""
        if self.blames("values"):
            return "It passes on ordinary values of the same shape."
        axes = f" on {len(self.case.shape)} axes" * (len(self.case.shape) != 3)
        words = {
            "rows": f"{self.rows:,} row{'s' * (self.rows != 1)}{axes}",
            "width": f"width {self.width}",
            "layout": "this layout",
            "absent": f"no {' or '.join(self.absent)}",
            "dtypes": "mixed dtypes",
        }
        found = [text for condition, text in words.items() if self.blames(condition)]
        if len(found) > 1:
            return f"It fails where these meet, and passes without any one: {'; '.join(found)}."
        return f"It fails with {found[0]}, and passes on the same case otherwise." if found else ""
