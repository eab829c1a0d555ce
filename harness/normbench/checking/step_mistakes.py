"""The usual wrong formulas for a gate, a modulation and a quantized result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from normbench.cases.inputs import Inputs
from normbench.oracle.codes import largest
from normbench.oracle.formulas import as_rows, expect, rounded_sum
from normbench.workers.messages import Results
from normops.arrays import Array, dtype_named

GATE_FIRST = "The gate is applied before the norm, and not after it."
"""This may be a convention."""
_MOST_ELEMENTS = 1 << 18
Mistake = tuple[str, Array]
"""A cause, and the result that it gives."""


def _rows(step: Inputs, name: str) -> Array:
    return as_rows(np.broadcast_to(step.arrays[name], step.x.shape)).astype(np.float64)


def silu(step: Inputs) -> Array:
    gate = _rows(step, "gate")
    return gate / (1 + np.exp(-gate))


def around(
    step: Inputs, plain: Iterable[Mistake], norm: Callable[[Array], Array]
) -> Iterator[Mistake]:
    """The mistakes of the plain norm after the right step, then those of the step itself.

    For a quantized result they are given as its scales.
    """
    op, arrays = step.op, step.arrays
    yield from ((cause, _after(step, y)) for cause, y in plain)
    x = as_rows(rounded_sum(arrays["x"], arrays["residual"]) if op.fused else arrays["x"])
    x = x.astype(np.float64)
    if op.gated:
        yield from _of_the_gate(step, x, norm)
    if op.modulated:
        yield from _of_the_modulation(step, norm(x))
    if op.quantized:
        yield from _of_the_scale(step, norm(x))


def _after(step: Inputs, y: Array) -> Array:
    op = step.op
    if op.quantized:
        return np.abs(y).max(1, keepdims=True) / largest(dtype_named(op.dtype_of("q", "")))
    if op.modulated:
        return y * (1 + _rows(step, "scale")) + _rows(step, "shift")
    return y * silu(step) if op.gated and not op.gate_first else y


def _of_the_gate(step: Inputs, x: Array, norm: Callable[[Array], Array]) -> Iterator[Mistake]:
    first, gate, right = step.op.gate_first, _rows(step, "gate"), silu(step)

    def gated(factor: Array, first: bool = first) -> Array:
        return norm(x * factor) if first else norm(x) * factor

    after = "The gate is applied after the norm, and not before it."
    yield after if first else GATE_FIRST, gated(right, not first)
    yield "The gate is ignored.", norm(x)
    yield (
        "It uses sigmoid(gate), where silu is gate * sigmoid(gate).",
        gated(1 / (1 + np.exp(-gate))),
    )
    yield "The gate is applied as it is, without silu.", gated(gate)


def _of_the_modulation(step: Inputs, y: Array) -> Iterator[Mistake]:
    scale, shift = _rows(step, "scale"), _rows(step, "shift")
    yield "It multiplies by scale, where it needs 1 + scale.", y * scale + shift
    yield "scale and shift are swapped.", y * (1 + shift) + scale
    yield "shift is added before the product.", (y + shift) * (1 + scale)
    yield "shift is not added.", y * (1 + scale)
    scales, shifts = (as_rows(step.arrays[name]).astype(np.float64) for name in ("scale", "shift"))
    rows, count = np.arange(len(y)), len(scales)
    own = rows // max(1, len(y) // count)
    for how, taken in [
        ("the first batch's", 0 * rows),
        ("those of the batch `row % batch`", rows % count),
        ("the next batch's", (own + 1) % count),
        ("the previous batch's", (own - 1) % count),
    ] * (scales.shape == shifts.shape):
        cause = f"Rows get another batch's scale and shift: {how}."
        yield cause, y * (1 + scales[taken]) + shifts[taken]


def _of_the_scale(step: Inputs, y: Array) -> Iterator[Mistake]:
    scale, peaks = _after(step, y), np.abs(y).max(1, keepdims=True)
    yield "scale is the reciprocal of what q must be multiplied by.", 1 / scale
    yield "One scale serves all rows. Each needs its own.", np.full(scale.shape, scale.max())
    yield "scale is the largest |y| itself, not over the type's largest number.", peaks
    yield (
        "scale comes from the largest y, not the largest |y|.",
        scale / peaks * y.max(1, keepdims=True),
    )
    for taken in (np.roll(scale, 1), np.roll(scale, -1), 0 * scale + scale[0], scale[::-1]):
        yield "A row gets the scale of another row.", taken


@np.errstate(all="ignore")
def of_codes(step: Inputs, results: Results) -> str:
    """What is wrong with q, at the scale that came with it."""
    if step.arrays["x"].size > _MOST_ELEMENTS or step.x.shape[-1] > 1 << 14:
        return ""
    q, top = as_rows(results[0]).astype(np.float64), largest(results[0].dtype)
    y = np.concatenate([e.value for e in expect(step.op, step.arrays, step.eps) if e.output == "q"])
    scale = step.arrays["scale"] if "static" in step.op.form else results[1]
    ratio = y / as_rows(np.broadcast_to(scale, step.x.shape))
    if (~y.any(1, keepdims=True) & (q != 0)).any():
        return "A row of zeros is divided by its scale of zero."
    if not (q * np.sign(ratio) > top / 2)[np.abs(ratio) > top].all():
        return "Values beyond the type's range wrap around, or become NaN. They must saturate."
    inside = np.abs(ratio) < top
    error, step_size = (q - ratio)[inside], np.maximum(1, np.abs(ratio[inside]) / 8)
    if error.size and (np.abs(error) < 1.5 * step_size).all():
        for way, signed in [("toward zero", error * np.sign(ratio[inside])), ("downward", error)]:
            if np.mean(signed[signed != 0] < 0) > 0.8:
                return f"Codes are truncated {way}. Round to the nearest."
    factors = (q * ratio).sum(1) / (ratio * ratio).sum(1)
    fits = np.abs(q - factors[:, None] * ratio) <= np.maximum(1, np.abs(q) / 8)
    return "q was made with another scale than its row's." * bool(
        fits.all() and (abs(factors - 1) > 0.03).any()
    )
