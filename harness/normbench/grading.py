"""Grades results against the oracle, element by element. Pure functions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from normbench.oracle import Expected, as_rows, expect
from normops.ops import Array, Op

GRADES = ("tight", "stable", "wrong")


@dataclass(frozen=True)
class Element:
    output: str
    index: tuple[int, ...]
    got: float
    expected: float

    def __str__(self) -> str:
        place = ", ".join(map(str, self.index))
        digits = 17 if f"{self.got:.9g}" == f"{self.expected:.9g}" else 9
        values = f"{self.got:.{digits}g}, expected {self.expected:.{digits}g}"
        return f"{self.output}[{place}] is {values}"


@dataclass(frozen=True)
class Verdict:
    grade: str = "tight"
    units: float = 0.0
    """The largest error."""
    worst: Element | None = None
    malformed: str = ""
    """What is wrong with the number, shape or dtype of the results."""
    severity: float = field(default=0.0, repr=False)
    """Orders verdicts of one grade: the worst element's error over the bound that it broke."""

    @property
    def rank(self) -> tuple[int, float]:
        return GRADES.index(self.grade), self.severity


def worse(a: Verdict, b: Verdict) -> Verdict:
    return replace(b if b.rank > a.rank else a, units=max(a.units, b.units))


def judge(op: Op, operands: Mapping[str, Array], eps: float, results: Sequence[Array]) -> Verdict:
    """The grade of one call's results, which come in the order of `op.outputs`."""
    return judge_all(op, operands, eps, {"": results})[0][""]


@np.errstate(all="ignore")
def judge_all(
    op: Op,
    operands: Mapping[str, Array],
    eps: float,
    entries: Mapping[str, Sequence[Array]],
    pairwise: bool = False,
) -> tuple[dict[str, Verdict], dict[tuple[str, str], float]]:
    """Each entry's verdict from one pass of the oracle, and how many units each two are apart."""
    verdicts, outputs = {}, {}
    for name, results in entries.items():
        if reason := _malformed(op, operands, results):
            verdicts[name] = Verdict("wrong", math.inf, None, reason, math.inf)
        else:
            verdicts[name] = Verdict()
            outputs[name] = {
                output: (as_rows(result), result.shape)
                for output, result in zip(op.outputs, results, strict=True)
            }
    apart = dict.fromkeys(itertools.combinations(outputs, 2) if pairwise else (), 0.0)
    for expected in expect(op, operands, eps) if outputs else ():
        values = {}
        for name, results_by_output in outputs.items():
            rows, shape = results_by_output[expected.output]
            values[name] = rows[expected.rows].astype(np.float64)
            verdicts[name] = worse(
                verdicts[name], _grade(values[name], expected, rows.dtype, shape)
            )
        for a, b in apart:
            gaps = np.abs(values[a] - values[b]) / expected.unit
            apart[a, b] = float(np.fmax.reduce(gaps, axis=None, initial=apart[a, b]))
    return verdicts, apart


def _malformed(op: Op, operands: Mapping[str, Array], results: Sequence[Array]) -> str:
    if len(results) != len(op.outputs):
        return f"it returned {len(results)} results, not {len(op.outputs)}: {', '.join(op.outputs)}"
    x, gamma = operands["x"], operands.get("gamma")
    for output, result in zip(op.outputs, results, strict=True):
        shape, dtype = x.shape, x.dtype
        if output in ("dgamma", "dbeta"):
            shape, dtype = (x.shape[-1:], dtype) if gamma is None else (gamma.shape, gamma.dtype)
        if not isinstance(result, np.ndarray):
            return f"{output} is not an array but {result}"
        if result.shape != shape:
            return f"{output} has shape {result.shape}, not {shape}"
        if result.dtype != dtype:
            return f"{output} has dtype {result.dtype}, not {dtype}"
    return ""


def _grade(got: Array, expected: Expected, dtype: Array, shape: tuple[int, ...]) -> Verdict:
    if not got.size:
        return Verdict()
    error = got - expected.value
    error = np.abs(error if expected.remainder is None else error - expected.remainder)
    if not (error.max() < math.inf and np.abs(expected.value).max() <= ml_dtypes.finfo(dtype).max):
        error = _special_errors(got, expected.value, error, dtype)
    grade, excess = "tight", _over(error, expected.tight)
    if excess.max() > 1:
        beyond = np.where(excess > 1, _over(error, expected.stable), 0)
        grade, excess = ("wrong", beyond) if beyond.max() > 1 else ("stable", excess)
    at = int(excess.argmax())
    index = np.unravel_index(expected.rows.start * got.shape[1] + at, shape)
    worst = Element(
        expected.output, tuple(map(int, index)), float(got.flat[at]), float(expected.value.flat[at])
    )
    units = float(_over(error, expected.unit).max())
    return Verdict(grade, units, worst, severity=float(excess.flat[at]))


def _over(error: Array, bound: Array) -> Array:
    """error / bound. No error is within any bound, and a bound that is NaN admits nothing else."""
    ratio = error / bound
    if np.isnan(ratio.max()):
        return np.where(np.isnan(ratio), np.where(error == 0, 0, math.inf), ratio)
    return ratio


def _special_errors(got: Array, value: Array, error: Array, dtype: Array) -> Array:
    """NaN and infinity are right exactly where the oracle, rounded to the dtype, has them."""
    limits = ml_dtypes.finfo(dtype)
    overflow = float(limits.max) + math.ldexp(float(limits.eps), limits.maxexp - 2)
    rounded = np.where(np.abs(value) >= overflow, value * math.inf, value)
    same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(np.isfinite(rounded) & np.isfinite(got), error, np.where(same, 0, math.inf))
