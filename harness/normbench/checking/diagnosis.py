"""Names the likely cause of a failure, by trying the usual mistakes on the same input."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from normbench.checking.trial import Trial
from normbench.corpus import KINDS
from normbench.inputs import Inputs
from normbench.oracle import as_rows, rounded_sum
from normops.dtypes import DTYPES
from normops.ops import Array

_MOST_ELEMENTS = 1 << 18


def likely_cause(kind: str, trial: Trial) -> str:
    if trial.status == "timeout":
        return "It hangs, or is slower than --timeout allows."
    if trial.symptom in KINDS:
        return KINDS[trial.symptom].hint
    if trial.symptom == "malformed":
        return "Return new arrays of the kind you were given, with x's shape and dtype."
    if trial.evidence and trial.evidence[1][0].size <= _MOST_ELEMENTS:
        step, results = trial.evidence
        if cause := _recognise(step, results[0], trial):
            return cause
    return (
        KINDS[kind].hint if kind in KINDS else "No usual mistake explains it. Run the full check."
    )


@np.errstate(all="ignore")
def _recognise(step: Inputs, first: Array, trial: Trial) -> str:
    got, worst = as_rows(first).astype(np.float64), trial.verdict.worst
    if worst is None or worst.output != step.op.outputs[0]:
        return ""
    if not got.any():
        return "The result is all zeros: nothing was computed, or nothing was stored."
    if step.op.direction == "backward":
        return ""
    miss = abs(worst.got - worst.expected)
    if np.isfinite(miss):
        for cause, mistaken in _mistakes(step):
            if np.abs(got - mistaken).max() <= miss / 10:
                return cause
        for name in ("bfloat16", "float16", "float32"):
            narrow, rounded = DTYPES[name], got.astype(DTYPES[name])
            if (
                narrow.itemsize < first.itemsize
                and len(set(got.flat)) > 4
                and (rounded == got).all()
            ):
                return f"The result has the precision of {name}, not of {first.dtype}."
    return ""


def _mistakes(step: Inputs) -> Iterator[tuple[str, Array]]:
    """What each of the usual wrong formulas gives."""
    arrays, op, eps = step.arrays, step.op, step.eps
    source = rounded_sum(arrays["x"], arrays["residual"]) if op.fused else arrays["x"]
    x = as_rows(source).astype(np.float64)
    gamma, beta = (np.asarray(arrays.get(n, n == "gamma"), np.float64) for n in ("gamma", "beta"))

    def parts(centred: bool) -> tuple[Array, Array]:
        deviation = x - centred * x.mean(1, keepdims=True)
        return deviation, (deviation**2).mean(1, keepdims=True)

    (deviation, variance), width = parts(op.centred), x.shape[1]
    xhat = deviation / np.sqrt(variance + eps)
    yield "The result is x itself.", x
    yield "gamma is not applied.", xhat + beta
    yield "beta is not added.", gamma * xhat
    yield "Neither gamma nor beta is applied.", xhat
    yield "gamma and beta are swapped.", beta * xhat + gamma
    yield "beta is added before gamma is applied.", gamma * (xhat + beta)
    yield "gamma is taken as an offset from 1.", (1 + gamma) * xhat + beta
    unbiased = variance * width / max(1, width - 1)
    for cause, spread in [
        ("The variance is divided by d - 1. Divide by d.", np.sqrt(unbiased + eps)),
        ("eps is ignored, or rounds to zero.", np.sqrt(variance)),
        ("eps is added outside the square root. Add it to the variance.", np.sqrt(variance) + eps),
        (
            "The standard deviation uses d - 1, and eps is outside the root.",
            np.sqrt(unbiased) + eps,
        ),
        *((f"eps is fixed at {e:g}.", np.sqrt(variance + e)) for e in (1e-5, 1e-6, 1e-8, 1e-12)),
        ("eps is a floor for the variance. Add it instead.", np.sqrt(np.maximum(variance, eps))),
        ("The square root is missing.", variance + eps),
    ]:
        yield cause, gamma * deviation / spread + beta
    other, square = parts(not op.centred)
    cause = (
        "The mean is not subtracted." if op.centred else "The mean is subtracted. RMSNorm keeps it."
    )
    yield cause, gamma * other / np.sqrt(square + eps) + beta
    whole = (x - x.mean()) / np.sqrt(x.var() + eps)
    yield "The statistics are those of the whole array, not of each row.", gamma * whole + beta
