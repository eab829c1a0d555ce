"""How a quantized result is held against the exact y.

A code stands for all the values that round to it, and beyond the last code for all that saturate.
Its error is the distance from y to those values, at the scale that the kernel itself returned.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from normbench.oracle.expected import Expected
from normops.arrays import Array, dtype_named, finfo
from normops.operations import Op


def largest(dtype: Array) -> float:
    return float((np.iinfo if dtype == np.int8 else finfo)(dtype).max)


def expected(op: Op, strips: Sequence[Expected], static: Array) -> Iterator[Expected]:
    """The scales and codes of some rows, from all the strips of their y."""
    rows = strips[0].rows
    if static is None:
        yield _scale(strips, largest(dtype_named(op.dtype_of("q", ""))))
    for y in strips:
        yield replace(y, output="q", static_scale=None if static is None else static[rows])


def _scale(strips: Sequence[Expected], top: float) -> Expected:
    def peak(bound: str = "") -> Array:
        sizes = (np.abs(y.value) + getattr(y, bound, 0.0) for y in strips)
        return np.max([each.max(1, keepdims=True) for each in sizes], axis=0) / top

    value, limits = peak(), np.finfo(np.float32)
    own = float(limits.eps) * np.fmax(value, float(limits.smallest_normal))
    unit, tight, stable = (np.fmax(peak(b) - value, 0) + own for b in ("unit", "tight", "stable"))
    return Expected("scale", strips[0].rows, value, None, unit, tight, stable, 0 * unit, stable)


def scales_as_graded(got: Array, exact: Expected, codes: Array) -> Array:
    """The scales, with the exact one in place of each that is as good."""
    # Zeros have any scale. A NaN must show in q * scale, and int8 has none of its own.
    of_zeros = (exact.value == 0) & (got >= 0) & (got < math.inf)
    spoilt = ~np.isfinite(exact.value) & (~np.isfinite(got) | (codes.dtype != np.int8))
    return np.where(of_zeros | spoilt, exact.value, got)


def codes_as_graded(codes: Array, scales: Array, y: Expected) -> Array:
    """For each code, the value nearest to y among those that it stands for."""
    scales, dynamic = scales.astype(np.float64), y.static_scale is None
    low, high = _edges(codes.dtype)[:, codes.view(np.uint8)] * scales
    found = np.minimum(np.maximum(y.value, np.minimum(low, high)), np.maximum(low, high))
    plain = codes.astype(np.float64)
    found = np.where(np.isnan(y.value), plain * scales, found)
    if not dynamic:  # With no scale to carry it, int8 cannot tell of NaN.
        excused = (codes.dtype == np.int8) & (np.isnan(y.value) | y.may_be_nan)
    else:  # Then the scale's own grade tells.
        excused = ~np.isfinite(scales) | ((scales == 0) & (plain == 0) & ~np.isnan(y.value))
    return np.where(excused, y.value, found)


@functools.cache
def _edges(dtype: Array) -> Array:
    """For each byte: the least and the greatest value that its code stands for."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)
    ladder = np.unique(values[~np.isnan(values)])
    between = np.concatenate([[-math.inf], (ladder[1:] + ladder[:-1]) / 2, [math.inf]])
    rung = np.searchsorted(ladder, values).clip(max=len(ladder) - 1)
    edges = np.where(np.isnan(values), math.nan, [between[rung], between[rung + 1]])
    edges[0, values == -largest(dtype)] = -math.inf  # Many kernels leave int8's -128 unused.
    return edges
