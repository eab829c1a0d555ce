"""Grades results against the oracle, element by element. Pure functions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from normbench.cases.inputs import rows_last
from normbench.oracle import codes
from normbench.oracle.expected import Expected
from normbench.oracle.formulas import as_rows, expect
from normbench.records.results import GRADES
from normops.arrays import Array, dtype_named, finfo
from normops.operations import Op

_FEW_UNITS = 100
"""A larger error that is still `stable` gets a reason."""
_ABSURD_UNITS = 1e17
"""No result of the right size is this far off, even in float64."""


@dataclass(frozen=True)
class Element:
    output: str
    index: tuple[int, ...]
    got: float
    expected: float

    def __str__(self) -> str:
        return f"{self.output}[{', '.join(map(str, self.index))}] is {self.values}"

    @property
    def values(self) -> str:
        digits = 17 if f"{self.got:.9g}" == f"{self.expected:.9g}" else 9
        return f"{self.got:.{digits}g}, expected {self.expected:.{digits}g}"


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
    reason: str = ""
    """Why it has this grade, where the units do not tell. docs/results.md lists the words."""
    relative_error: float | None = None
    """Where it tells more than the units: the norm of the error over that of the result."""
    nan_rows: bool = False
    """Whether it gave a whole row of NaN for an infinity, where the oracle has numbers too."""

    @property
    def rank(self) -> tuple[int, float]:
        return GRADES.index(self.grade), self.severity


def percent_text(fraction: float) -> str:
    return f"{100 * fraction:.2g}%" if fraction < 0.995 else ">99%"


def worse(a: Verdict, b: Verdict) -> Verdict:
    chosen = b if b.rank > a.rank else a
    return replace(chosen, units=max(a.units, b.units), nan_rows=a.nan_rows or b.nan_rows)


def judge(op: Op, operands: Mapping[str, Array], eps: float, results: Sequence[Array]) -> Verdict:
    """The grade of one call's results, which come in the order of `op.outputs`."""
    operands = {name: rows_last(op, a) for name, a in operands.items() if a is not None}
    return judge_all(op, operands, eps, {"": [rows_last(op, r) for r in results]})[0][""]


def judge_all(
    op: Op,
    operands: Mapping[str, Array],
    eps: float,
    entries: Mapping[str, Sequence[Array]],
    pairwise: bool = False,
    repeats: int = 1,
) -> tuple[dict[str, Verdict], dict[tuple[str, str], float]]:
    """Each entry's verdict from one pass of the oracle, and how many units each two are apart.

    Rows are along the last axis here.
    """
    malformed, outputs = {}, {}
    for name, results in entries.items():
        if fault := _malformed(op, operands, results):
            malformed[name] = Verdict("wrong", math.inf, None, fault, math.inf, "malformed")
        else:
            outputs[name] = dict(zip(op.outputs, results, strict=True))
    verdicts, apart = _by_best_convention(op, operands, eps, outputs, pairwise, repeats)
    return {name: malformed.get(name) or verdicts[name] for name in entries}, apart


@np.errstate(all="ignore")
def _by_best_convention(
    op: Op,
    operands: Mapping[str, Array],
    eps: float,
    outputs: Mapping[str, Mapping[str, Array]],
    pairwise: bool,
    repeats: int,
) -> tuple[dict[str, Verdict], dict[tuple[str, str], float]]:
    """A fused forward may normalise the sum as it returns it, or as it was before rounding."""
    verdicts, apart = _compare(expect(op, operands, eps, repeats=repeats), outputs, pairwise)
    doubtful = {name: outputs[name] for name, found in verdicts.items() if found.grade != "tight"}
    if doubtful and "residual" in operands:
        unrounded, _ = _compare(expect(op, operands, eps, round_sum=False), doubtful, False)
        for name, other in unrounded.items():
            if other.grade != "wrong" and other.rank < verdicts[name].rank:
                verdicts[name] = other
    return verdicts, apart


def _compare(
    answers: Iterable[Expected], outputs: Mapping[str, Mapping[str, Array]], pairwise: bool
) -> tuple[dict[str, Verdict], dict[tuple[str, str], float]]:
    verdicts = dict.fromkeys(outputs, Verdict())
    apart = dict.fromkeys(itertools.combinations(outputs, 2) if pairwise else (), 0.0)
    rows = {(name, key): as_rows(a) for name, own in outputs.items() for key, a in own.items()}
    for expected in answers if outputs else ():
        values = {}
        for name, own in outputs.items():
            result, got = own[expected.output], rows[name, expected.output][expected.place]
            if expected.output == "q":
                given = expected.static_scale
                scales = rows[name, "scale"][expected.rows] if given is None else given
                values[name] = codes.codes_as_graded(got, scales, expected)
                found = _grade(values[name], expected, np.dtype(np.float64), result.shape)
                found = _in_codes(found, result, scales, expected.rows.start)
            else:
                values[name] = got.astype(np.float64)
                if expected.output == "scale":
                    values[name] = codes.scales_as_graded(values[name], expected, own["q"])
                found = _grade(values[name], expected, result.dtype, result.shape)
            verdicts[name] = worse(verdicts[name], found)
        for a, b in apart:
            gaps = np.abs(values[a] - values[b]) / expected.unit
            apart[a, b] = float(np.fmax.reduce(gaps, axis=None, initial=apart[a, b]))
    return verdicts, apart


def _in_codes(found: Verdict, q: Array, scales: Array, first_row: int) -> Verdict:
    """With its worst element as a code, beside y over its scale."""
    if (worst := found.worst) is None:
        return found
    scale = scales[np.ravel_multi_index(worst.index, q.shape) // q.shape[-1] - first_row, 0]
    exact = float(np.float64(worst.expected) / scale) if worst.expected else 0.0
    return replace(found, worst=replace(worst, got=float(q[worst.index]), expected=exact))


def _malformed(op: Op, operands: Mapping[str, Array], results: Sequence[Array]) -> str:
    if len(results) != len(op.outputs):
        return f"it returned {len(results)} results, not {len(op.outputs)}: {', '.join(op.outputs)}"
    given = {name: (a.shape, a.dtype.name) for name, a in operands.items() if a is not None}
    for output, result in zip(op.outputs, results, strict=True):
        shape, dtype = op.result_like(output, given, operands["x"].shape[-1:])
        if not isinstance(result, np.ndarray):
            return f"{output} is not an array but {result}"
        if result.shape != shape:
            return f"{output} has shape {result.shape}, not {shape}"
        if result.dtype != dtype_named(dtype):
            return f"{output} has dtype {result.dtype}, not {dtype}"
    return ""


def _grade(got: Array, expected: Expected, dtype: Array, shape: tuple[int, ...]) -> Verdict:
    if not got.size:
        return Verdict()
    error, nan_rows = got - expected.value, False
    error = np.abs(error if expected.remainder is None else error - expected.remainder)
    if not (error.max() < math.inf and np.abs(expected.value).max() <= finfo(dtype).max):
        error = _special_errors(got, expected.value, error, dtype)
        excused = expected.may_be_nan & np.isnan(got).all(1, keepdims=True) & (error > 0)
        error, nan_rows = np.where(excused, 0, error), bool(excused.any())
    grade, excess = "tight", _over(error, expected.tight)
    for lower, bound in [("stable", expected.stable), ("coarse", expected.coarse), ("wrong", None)]:
        if excess.max() <= 1:
            break
        grade, broken = lower, excess
        if bound is not None:
            excess = np.where(excess > 1, _over(error, bound), 0)
    excess = excess if grade == "tight" else broken
    at = int(excess.argmax())
    row, column = divmod(at, got.shape[1])
    flat = (expected.rows.start + row) * shape[-1] + expected.first_column + column
    index = np.unravel_index(flat, shape)
    worst = Element(
        expected.output, tuple(map(int, index)), float(got.flat[at]), float(expected.value.flat[at])
    )
    units = float(_over(error, expected.unit).max())
    found = Verdict(grade, units, worst, severity=float(excess.flat[at]), nan_rows=nan_rows)
    return found if grade == "tight" else _explained(found, worst, error, expected, dtype)


def _explained(
    found: Verdict, worst: Element, error: Array, expected: Expected, dtype: Array
) -> Verdict:
    """The verdict, with the reason for its grade wherever the units would mislead."""
    # Where the exact value is about zero, so is the unit, and any error is a great many.
    near_zero = "near-zero" if found.units * float(finfo(dtype).eps) > 1 else ""
    if found.grade == "wrong":
        if not math.isfinite(worst.got - worst.expected):
            return replace(found, reason="non-finite")
        if worst.output == "sum":
            return replace(found, reason="sum")
        return replace(found, reason=near_zero if found.units > _ABSURD_UNITS else "")
    finite = np.where(np.isfinite(expected.value), expected.value, 0)
    relative = float(np.linalg.norm(error) / np.linalg.norm(finite))
    if found.grade == "coarse":
        return replace(found, reason="16-bit", relative_error=relative, severity=relative)
    if (error > np.fmax(expected.tight, expected.stable - expected.from_mean)).any():
        return replace(found, reason=near_zero or "mean")
    if found.units > _FEW_UNITS:
        return replace(found, reason="sums", relative_error=relative)
    return found


def _over(error: Array, bound: Array) -> Array:
    """error / bound. No error is within any bound, and a bound that is NaN admits nothing else."""
    ratio = error / bound
    if np.isnan(ratio.max()):
        return np.where(np.isnan(ratio), np.where(error == 0, 0, math.inf), ratio)
    return ratio


def _special_errors(got: Array, value: Array, error: Array, dtype: Array) -> Array:
    """NaN and infinity are right exactly where the oracle, rounded to the dtype, has them."""
    limits = finfo(dtype)
    overflow = float(limits.max) + math.ldexp(float(limits.eps), limits.maxexp - 2)
    rounded = np.where(np.abs(value) >= overflow, value * math.inf, value)
    same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(np.isfinite(rounded) & np.isfinite(got), error, np.where(same, 0, math.inf))
