"""Reads a wrong result: which of the usual wrong formulas gives it, and what else it shows."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from normbench.cases.inputs import Inputs
from normbench.checking import step_mistakes
from normbench.oracle.formulas import as_rows, rounded_sum
from normbench.oracle.grading import Element
from normops.arrays import DTYPES, Array, accumulator, finfo

# These three may be conventions, and not mistakes.
FROM_ONE, NO_BETA = "gamma is taken as an offset from 1.", "beta is not added."
FIXED_EPS = "eps is fixed at {:g}."

_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12, 1e-3, 1e-4, 1e-7)
_MOST_ELEMENTS = 1 << 18
_ARITHMETIC = 1e-4
"""The relative error that a kernel's sums may add to its formula."""


@np.errstate(all="ignore")
def recognise(step: Inputs, result: Array, worst: Element) -> str:
    """The wrong formula that gives these results."""
    if worst.output in ("sum", "q") or (step.op.has_step and step.op.direction == "backward"):
        return ""
    miss = abs(worst.got - worst.expected)
    if step.arrays["x"].size > _MOST_ELEMENTS or not np.isfinite(miss) or not result.any():
        return ""
    if not _is_moderate(step.arrays["x"]):
        return ""
    got = as_rows(result).astype(np.float64)
    if step.op.direction == "backward":
        mistakes = _gradient_mistakes(step, worst.output)
    else:
        mistakes = step_mistakes.around(step, _mistakes(step), functools.partial(_plain, step))
    rounding = float(finfo(result.dtype).eps) / 2 * np.abs(got)
    gaps = [(cause, (np.abs(got - mistaken) - rounding).max()) for cause, mistaken in mistakes]
    # The wrong formula must explain the error, and leave no more than its own rounding.
    leeway = min(miss / 10, 2 * rounding.max() + _ARITHMETIC * np.abs(got).max())
    close = {cause: gap for cause, gap in gaps if gap <= leeway}
    return min(close, key=lambda cause: max(close[cause], miss / 1000), default="")


@np.errstate(all="ignore")
def observe(result: Array, worst: Element) -> str:
    """What is plain to see in a result."""
    if worst.output == "sum":
        toward_zero = np.nextafter(result.dtype.type(worst.expected), result.dtype.type(0))
        if worst.got == toward_zero:
            return "The sum is one step nearer zero than x + residual, as if it were truncated."
        return "The second result is not x + residual, rounded once to its dtype."
    if not result.any():
        return f"{worst.output} is all zeros."
    if result.itemsize == 1:
        return ""
    got = result.ravel()[:_MOST_ELEMENTS].astype(np.float64)
    for name in ("bfloat16", "float16", "float32") if len(np.unique(got)) > 16 else ():
        if DTYPES[name].itemsize < result.itemsize and (got.astype(DTYPES[name]) == got).all():
            return f"{worst.output} has the precision of {name}, not of {result.dtype}."
    return ""


@np.errstate(all="ignore")
def statistic_at_fault(step: Inputs, result: Array, worst: Element) -> tuple[str, str]:
    """The statistic whose error explains the worst row of y, and a sentence if it overflowed.

    A wrong variance scales all of a row's xhat by one factor, and a wrong mean shifts it.
    """
    if worst.output != "y" or step.op.has_step:
        return "", ""
    row = step.part((*(slice(i, i + 1) for i in worst.index[:-1]), slice(None)))
    x, gamma, beta = _forward_operands(row)
    size = np.abs(x).max() or 1.0  # So that huge values can be squared.
    deviation, variance = _moments(x / size, step.op.centred)
    spread = (gamma * deviation / np.sqrt(variance + step.eps / size / size)).ravel()
    error = result[worst.index[:-1]].astype(np.float64) - beta - spread
    effects = np.stack([spread, np.broadcast_to(gamma * step.op.centred, spread.shape)], axis=1)
    if not (np.isfinite(error).all() and np.isfinite(effects).all()):
        return "", ""
    factors = np.linalg.lstsq(effects, error)[0]
    rounding = float(finfo(result.dtype).eps) * np.linalg.norm(spread + beta)
    if np.linalg.norm(error - effects @ factors) > np.linalg.norm(error) / 10 + rounding:
        return "", ""
    of_variance, of_mean = np.linalg.norm(effects * factors, axis=0)
    squares = (deviation * deviation).sum() * size * size
    overflow = ""
    if abs(factors[0] + 1) < 1e-3 and squares > float(finfo(result.dtype).max):
        overflow = f"rstd is zero, and the sum of squares is too large for {result.dtype}."
    if not (overflow or result[worst.index[:-1]].any()):  # It may never have been computed.
        return "", ""
    return "variance" if of_variance > of_mean else "mean", overflow


def _plain(step: Inputs, rows: Array) -> Array:
    """The right norm of these rows, with its gamma and beta."""
    (_, gamma, beta), (deviation, variance) = (
        _forward_operands(step),
        _moments(rows, step.op.centred),
    )
    return gamma * deviation / np.sqrt(variance + step.eps) + beta


def _forward_operands(step: Inputs) -> tuple[Array, Array, Array]:
    """The rows that are normalised, gamma and beta, in float64."""
    arrays = step.arrays
    source = rounded_sum(arrays["x"], arrays["residual"]) if step.op.fused else arrays["x"]
    rows = as_rows(source).astype(np.float64)
    return (
        rows * step_mistakes.silu(step) if step.op.gate_first else rows,
        _scale(step),
        np.asarray(arrays.get("beta", 0), np.float64),
    )


def _scale(step: Inputs) -> Array:
    gamma = step.arrays.get("gamma")
    return np.float64(1) if gamma is None else gamma.astype(np.float64) + step.op.offset


def _is_moderate(x: Array) -> bool:
    """Whether the squares stay in range. If not, a right formula can look like a wrong one."""
    limits = np.finfo(DTYPES[accumulator(x.dtype.name)])
    square = np.square(x.astype(np.float64)).max(initial=0)
    return bool(float(limits.smallest_normal) < square < float(limits.max) / x.shape[-1])


def _moments(x: Array, centred: bool) -> tuple[Array, Array]:
    deviation = x - centred * x.mean(1, keepdims=True)
    return deviation, (deviation**2).mean(1, keepdims=True)


def _gradient_mistakes(step: Inputs, output: str) -> Iterator[tuple[str, Array]]:
    """What each of the usual wrong formulas gives for one gradient."""
    arrays = {name: as_rows(array).astype(np.float64) for name, array in step.arrays.items()}
    dy, centred, dresidual = arrays["dy"], step.op.centred, arrays.get("dresidual", 0)
    deviation, variance = _moments(arrays["x"], centred)
    rstd, g = 1 / np.sqrt(variance + step.eps), dy * _scale(step)
    xhat = deviation * rstd

    def dx(g: Array, of_mean: bool = centred, of_variance: bool = True) -> Array:
        inner = g - of_mean * g.mean(1, keepdims=True)
        return rstd * (inner - of_variance * xhat * (g * xhat).mean(1, keepdims=True))

    if output == "dx":
        yield "dresidual is not added to dx.", dx(g)
        yield FROM_ONE, dx(g + dy) + dresidual
        for fixed in _USUAL_EPS:
            other = 1 / np.sqrt(variance + fixed)
            inner = g - centred * g.mean(1, keepdims=True)
            inner -= deviation * other * other * (g * deviation).mean(1, keepdims=True)
            yield FIXED_EPS.format(fixed), other * inner + dresidual
        yield "dresidual is added to dy. Add it to dx, last.", dx(g + dresidual)
        for cause, mistaken in [
            ("dy is not multiplied by gamma.", dx(dy)),
            (
                "The term mean(g) is missing." if centred else "RMSNorm has no term mean(g).",
                dx(g, not centred),
            ),
            ("The term xhat * mean(g * xhat) is missing.", dx(g, of_variance=False)),
            ("The mean and the variance are treated as constants.", g * rstd),
            ("The factor rstd is missing.", dx(g) / rstd),
        ]:
            yield cause, mistaken + dresidual
        return
    factor = xhat if output == "dgamma" else 1
    for fixed in _USUAL_EPS if output == "dgamma" else ():
        yield FIXED_EPS.format(fixed), (dy * deviation / np.sqrt(variance + fixed)).sum(0)
    yield f"{output} is a mean over the rows. It must be their sum.", (dy * factor).mean(0)
    yield f"{output} sums dy * gamma, where it needs dy.", (g * factor).sum(0)
    if centred:
        yield "dgamma and dbeta are swapped.", (dy if output == "dgamma" else dy * xhat).sum(0)


def _mistakes(step: Inputs) -> Iterator[tuple[str, Array]]:
    """What each of the usual wrong formulas gives for y."""
    op, eps, (x, gamma, beta) = step.op, step.eps, _forward_operands(step)
    (deviation, variance), width = _moments(x, op.centred), x.shape[1]
    xhat = deviation / np.sqrt(variance + eps)
    yield "The result is x itself.", x
    yield "gamma is not applied.", xhat + beta
    if op.centred:
        yield NO_BETA, gamma * xhat
        yield "Neither gamma nor beta is applied.", xhat
        yield "gamma and beta are swapped.", beta * xhat + gamma
        yield "beta is added before gamma is applied.", gamma * (xhat + beta)
    yield FROM_ONE, (1 + gamma) * xhat + beta
    if op.offset:
        yield "The offset is not added to gamma.", (gamma - op.offset) * xhat + beta
    unbiased = variance * width / max(1, width - 1)
    for cause, spread in [
        ("The variance is divided by d - 1. Divide by d.", np.sqrt(unbiased + eps)),
        ("eps is ignored, or rounds to zero.", np.sqrt(variance)),
        ("eps is added outside the square root. Add it to the variance.", np.sqrt(variance) + eps),
        (
            "The standard deviation uses d - 1, and eps is outside the root.",
            np.sqrt(unbiased) + eps,
        ),
        *((FIXED_EPS.format(fixed), np.sqrt(variance + fixed)) for fixed in _USUAL_EPS),
        ("eps is a floor for the variance. Add it instead.", np.sqrt(np.maximum(variance, eps))),
        ("The square root is missing.", variance + eps),
    ]:
        yield cause, gamma * deviation / spread + beta
    other, square = _moments(x, not op.centred)
    cause = (
        "The mean is not subtracted." if op.centred else "The mean is subtracted. RMSNorm keeps it."
    )
    yield cause, gamma * other / np.sqrt(square + eps) + beta
    deviation, variance = _moments(x.reshape(1, -1), op.centred)
    whole = (deviation / np.sqrt(variance + eps)).reshape(x.shape)
    yield "The statistics are those of the whole array, not of each row.", gamma * whole + beta
