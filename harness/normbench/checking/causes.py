"""The usual causes of failing each kind, and what must be seen before one is stated."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from normops.operations import Op


@dataclass(frozen=True)
class Evidence:
    """What a failure shows."""

    op: Op
    crash: str = ""
    """ "exception" or "death", if there was no result."""
    output: str = ""
    """The result with the worst element."""
    not_finite: bool = False
    """Whether that element, or its right value, is NaN or infinite."""
    statistic: str = ""
    """ "mean" or "variance", if an error in that one number explains the worst row of y."""
    later_call: bool = False
    """Whether the first call of the case was right."""


@dataclass(frozen=True)
class Cause:
    kinds: str
    """With spaces between."""
    text: str
    condition: str = ""
    """The condition of the case without which the kernel must pass. See `Experiments`."""
    fits: Callable[[Evidence], bool] = lambda seen: True
    fits_failure: str = ""
    """Besides wrong values: "death" of the process, or "any" failure, exceptions included."""


def _in_the_variance(seen: Evidence) -> bool:
    """A backward shows no single statistic, so there it is enough that dbeta is not at fault."""
    if seen.op.direction == "backward":
        return seen.op.centred and seen.output != "dbeta"
    return seen.op.centred and (seen.statistic == "variance" or seen.not_finite)


def _in_the_mean(seen: Evidence) -> bool:
    return seen.op.centred and (seen.statistic == "mean" or seen.output in ("dx", "dgamma"))


def _in_a_statistic(seen: Evidence) -> bool:
    return bool(seen.statistic) or seen.not_finite or seen.output in ("dx", "dgamma")


def _in_a_sum_over_rows(seen: Evidence) -> bool:
    return seen.output in ("dgamma", "dbeta")


STRIDES_IGNORED = "Strides or a view's offset are ignored. Follow them, or declare `strided=False`."

# Of a kind's causes, the first that fits is stated. {output} is the result at fault, and
# {parameters} those that the operation has.
CAUSES = [
    Cause("examples", "The formula differs from the documented one."),
    Cause("ordinary", "The formula is wrong, or part of it is computed in too narrow a type."),
    Cause(
        "offset",
        "Cancellation: the variance is computed as E[x^2] - mean^2. Subtract the mean first.",
        "values",
        _in_the_variance,
    ),
    Cause("offset", "The mean is summed or held in too narrow a type.", "values", _in_the_mean),
    Cause(
        "constant",
        "A constant row has no variance, and rounding made it negative.",
        "values",
        lambda seen: seen.op.centred and seen.not_finite,
    ),
    Cause(
        "constant",
        "A constant row has no variance, so what rounding leaves of x - mean is magnified.",
        "values",
        _in_the_mean,
    ),
    Cause(
        "nearly-constant",
        "A variance near or below eps is lost in rounding, or is clamped.",
        "values",
        _in_the_variance,
    ),
    Cause(
        "outliers",
        "One large value spoils the sums, or a shift taken from the first values is poor.",
        "values",
        _in_the_variance,
    ),
    Cause("outliers", "One large value spoils the sums.", "values", _in_a_statistic),
    Cause(
        "accumulator", "Sums or squares are held in too narrow a type.", "values", _in_a_statistic
    ),
    Cause(
        "accumulator", "A long sum is held in too narrow a type.", "great-width", _in_a_statistic
    ),
    Cause(
        "eps",
        "eps is ignored, fixed, added outside the root, or rounded away.",
        "values",
        _in_a_statistic,
    ),
    Cause(
        "non-finite",
        "NaN or infinity is dropped, as fast-math and max() do, or it spreads to other rows.",
        "values",
        lambda seen: seen.not_finite,
    ),
    Cause("parameters", "An absent {parameters} is mishandled.", "absent", fits_failure="any"),
    Cause("parameters", "{parameters} is mishandled where it is zero, tiny or large.", "values"),
    Cause(
        "mixed-dtypes",
        "{parameters} is read as if it had x's dtype, or is rounded to it.",
        "dtypes",
        fits_failure="death",
    ),
    Cause(
        "residual",
        "dresidual must be added to dx last, and left out of everything else.",
        fits=lambda seen: seen.output == "dx",
    ),
    Cause(
        "residual",
        "What is normalised must be x + residual, either before its rounding or after.",
        "values",
        lambda seen: seen.output == "y",
    ),
    Cause(
        "gradient-sums",
        "{output} drops a block of rows, or is summed in too narrow a type.",
        "rows",
        _in_a_sum_over_rows,
    ),
    Cause(
        "narrow-gradients",
        "{output} is summed in 16 bits. Use float32.",
        "rows",
        _in_a_sum_over_rows,
    ),
    Cause(
        "narrow-gradients",
        "rstd is saved in 16 bits, and overflows. Use float32.",
        "values",
        lambda seen: seen.not_finite,
    ),
    Cause(
        "large-offset",
        "Rounding the mean costs more than the spread of the row.",
        "values",
        _in_the_mean,
    ),
    Cause(
        "large-offset",
        "Rounding at the size of the mean costs more than the variance of the row.",
        "values",
        _in_the_variance,
    ),
    Cause("huge", "A square, a sum or a product overflows. Scale the row first.", "values"),
    Cause("tiny", "The squares underflow, or subnormal numbers are flushed to zero.", "values"),
    Cause(
        "width-one lone-gradient",
        "A lone value is its own mean, so xhat is exactly zero. x * rstd - mean * rstd is not.",
        fits=lambda seen: _in_the_mean(seen) and not seen.not_finite,
    ),
    Cause(
        "widths wide very-wide",
        "The tail of a row is mishandled: padding enters the sums, or a store runs over.",
        "tail",
        fits_failure="death",
    ),
    Cause(
        "widths wide very-wide",
        "The row does not fit the kernel's block or buffer, or a long sum drifts.",
        "great-width",
        fits_failure="death",
    ),
    Cause(
        "row-counts",
        "A block of rows is dropped, or the split among threads leaves a gap.",
        "rows",
        fits_failure="death",
    ),
    Cause(
        "many-rows",
        "A grid dimension or a 16-bit row index stops at 65,535.",
        "grid",
        fits_failure="death",
    ),
    Cause("tall", "A row index or a launch grid overflows.", "grid", fits_failure="death"),
    Cause("large", "An offset is computed in 32 bits, and wraps.", "rows", fits_failure="death"),
    Cause(
        "ranks",
        "Three axes are assumed, or the wrong one is normalised.",
        "rows",
        fits_failure="any",
    ),
    Cause(
        "empty",
        "An empty batch launches no blocks, or divides by its row count.",
        "rows",
        fits_failure="any",
    ),
    Cause(
        "layouts",
        STRIDES_IGNORED,
        "layout",
        fits_failure="death",
    ),
    Cause(
        "alignment",
        "Vector loads assume that a pointer is aligned.",
        "layout",
        fits_failure="death",
    ),
    Cause(
        "all-written",
        "Part of the result is never written, and holds whatever was in that memory.",
        fits=lambda seen: seen.not_finite or seen.later_call,
    ),
    Cause(
        "new-values",
        "Something is cached by the address, the shape or a sample of an operand.",
        fits=lambda seen: seen.later_call,
    ),
    Cause(
        "independent-rows",
        "Statistics are shared between rows, or carried over from the row before.",
        "neighbours",
    ),
    Cause("gamma-offset", "Without gamma the scale is 1, whatever the offset.", "absent"),
    Cause("gamma-offset", "The offset must be added to gamma before the product.", "values"),
    Cause("channels-first", "Rows that lie side by side affect each other.", "neighbours"),
    Cause("float32-residual", "The residual stream passes through 16 bits."),
    Cause(
        "gates gate-first",
        "The sigmoid overflows. Divide the gate by 1 + exp(-gate).",
        "values",
        lambda seen: seen.not_finite,
    ),
    Cause("gates gate-first", "silu is cut off or inexact for large gates.", "values"),
    Cause("codes int8-codes static-scale static-int8", "q * scale is not the nearest to y."),
    Cause("extreme-steps", "A product inside the step leaves the range.", "values"),
    Cause("modulation", "1 + scale loses its bits, or is not what is multiplied by.", "values"),
    Cause("modulation", "A row gets the scale or shift of another batch or token.", "neighbours"),
    Cause(
        "stream",
        "The kernel is launched on another stream than the caller's, so a graph misses it.",
        "graph",
    ),
]

BY_SYMPTOM = {
    "inputs-intact": "The kernel works in place, or uses an operand as scratch.",
    "earlier-results": "One output buffer is handed out again while the caller still holds it.",
    "examples": "The formula differs from the documented one.",
    "out-of-bounds": "A loop bound, a vector's tail or an offset reaches outside the array.",
}
"""What was seen directly, whatever the kind."""

BY_REASON = {
    "16-bit": "It passes only by the allowance for a backward that holds its sums over rows, or "
    "its saved mean, in 16 bits. Hold them in float32.",
    "bias": "Its errors lean one way, as when a conversion truncates. Round to nearest.",
}
"""Of a grade that is too low without being wrong, by its reason."""

DECLARATIONS = {
    "dtypes": "If it is not meant to take mixed dtypes, declare `mixed=False`.",
    "layout": "If it is not meant to take this layout, declare `strided=False`, or raise "
    "normops.UnsupportedError.",
    "width": "If it is not meant to take this width, raise normops.UnsupportedError.",
}
"""For a kernel that raises an exception under one of these conditions."""
