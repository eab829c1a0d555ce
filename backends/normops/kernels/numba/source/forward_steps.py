"""The steps that the forward kernel can take around a norm: a gate, a modulation, quantization.

A row in which a product leaves the range is deferred, like one whose statistics do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from normops.kernels.numba.job import Variant
from normops.kernels.numba.simd.exponential import exp
from normops.kernels.numba.simd.rows import (
    Row,
    Storage,
    at,
    is_double,
    itemsize,
    lanes,
    load,
    prefetch,
    row_maker,
    spread,
    store,
    zeros,
)
from normops.kernels.numba.simd.storage import code_maker
from normops.kernels.numba.simd.vectors import (
    Format,
    Vector,
    at_least,
    at_most,
    fma,
    magnitude,
    muladd,
)
from normops.kernels.numba.source import forward
from normops.kernels.numba.source.forward import Shared
from normops.kernels.numba.source.loops import peak, sweep
from normops.kernels.numba.source.operands import (
    Job,
    Rows,
    ahead,
    dense_rows,
    job_at,
    load_parameter,
    result_rows,
    row_of,
    scratch_of,
    skip,
    start_of,
)
from normops.kernels.numba.source.statistics import (
    Statistics,
    defer,
    measure,
    read,
    standardise,
    standardiser,
    tiny,
    write,
)
from normops.operations.options import LARGEST_CODES
from normops.runtime.compiled.primitives import inline, routine

_LOW_GATE = -64.0
"""Down to here, exp(-gate) is far from overflow."""
_LEAST_SCALE, _MOST_SCALE = 2.0**-100, 2.0**100
_floats_at = row_maker(Storage("float32", Format(32, 1), private=True))


def exports(variant: Variant) -> list[Callable[..., None]]:
    run = forward.runner(variant)
    panel: Callable[..., Any]
    if variant.step in LARGEST_CODES:
        panel, process = forward.open_panel, _quantizer(variant)
    else:
        panel, process = {
            "gate": (_gate_panel, _gate_result),
            "gate_first": (_gate_panel, _gate_input),
            "modulation": (_modulation_panel, _modulate),
        }[variant.step]

    def work(address: int, first: int, last: int, slot: int) -> None:
        run(panel, process, job_at(address), first, last, slot)

    return [work]


@inline
def _merge_scale(job: Job, count: int, stats: Statistics) -> None:
    """Make the gain an RMSNorm's rstd, so that xhat is one product. Defer it if out of range."""
    rstd = read(stats.gain) * read(stats.scale)
    write(stats.gain, rstd)
    in_range = (rstd >= tiny(stats.gain)) & (rstd <= 1 / tiny(stats.gain))
    defer(job, stats.gain, ((1 << count) - 1) & ~in_range)


@inline
def _normaliser(source: Rows, r: int, shared: Shared) -> Any:
    """What `_scaled` needs for row `r`, after `_merge_scale`."""
    return row_of(source, r), spread(shared.stats.gain, r, source.start), shared.gamma


@inline
def _scaled(i: int, count: int, norm: Any) -> Vector:
    """The plain result of an RMSNorm."""
    x, rstd, gamma = norm
    return load(x, i, count) * rstd * load_parameter(gamma, i, count)


@inline
def _all(lanes_that_hold: int, like: Row) -> bool:
    return lanes_that_hold == (1 << lanes(like)) - 1  # type: ignore[no-any-return]


@inline
def _defer_row(y: Row, stats: Statistics) -> None:
    """NaN in its first place tells `deferred.complete` of a row that is already being written."""
    store(y, 0, 1, zeros(y) + math.nan, False)
    stats.g_mean[0] = 1.0  # Only a backward has another use for it.


@inline
def _report_deferred(job: Job, stats: Statistics) -> None:
    if stats.g_mean[0]:
        job.deferred = 1


@inline
def _gate_panel(job: Job, first: int, count: int, shared: Shared) -> tuple[Rows, Rows]:
    x = dense_rows(job, job.x, shared.data, first, count, shared.slot)
    return x, dense_rows(job, job.gate, shared.data, first, count, shared.slot)


@inline
def _times_silu(value: Vector, gate: Vector, like: Row) -> tuple[Vector, bool]:
    """value * silu(gate), and whether it can be trusted. No factor in it underflows."""
    product = value * gate
    # A product that has overflowed gives NaN here.
    if _all(muladd(product, 0.0, gate) >= _LOW_GATE, like):
        return _times_sigmoid(product, gate, like), True
    # The part of exp(gate) that is left out. At its lowest, it takes a trusted product to zero.
    rest = at_least(at_most(gate - _LOW_GATE, 0.0), -700.0 if is_double(like) else -87.0)
    result = _times_sigmoid(product, at_least(gate, _LOW_GATE), like) * exp(rest, like)
    return result, _all(magnitude(product) <= 2.0**66, like)


@inline
def _times_sigmoid(value: Vector, gate: Vector, like: Row) -> Vector:
    return value / (exp(at_least(-gate, _LOW_GATE), like) + 1.0)


@inline
def _gate_result(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    x, y = skip(panel[0], done), result_rows(job.y, shared.data, first)
    measure(job, x, count, shared.stats)
    _merge_scale(job, count, shared.stats)
    context = x, skip(panel[1], done), shared, job.lookahead
    sweep(_gate_last, _gate_last_inputs, job, y, count, job.width, context, itemsize(y.start))
    _report_deferred(job, shared.stats)


@inline
def _gate_last_inputs(r: int, context: Any) -> Any:
    x, gate, shared, lookahead = context
    return shared.stats, _normaliser(x, r, shared), row_of(gate, r), lookahead


@inline
def _gate_last(y: Row, i: int, count: int, streaming: bool, state: Any) -> None:
    stats, norm, gate, lookahead = state
    prefetch(ahead(norm[0], lookahead), i)
    prefetch(ahead(gate, lookahead), i)
    value, trusted = _times_silu(_scaled(i, count, norm), load(gate, i, count), gate)
    store(y, i, count, value, streaming)
    if not trusted:
        _defer_row(y, stats)


@inline
def _gate_input(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    """The gated rows are kept in scratch, unrounded, and are then normalised like any others."""
    x, gate, width, stats = skip(panel[0], done), skip(panel[1], done), job.width, shared.stats
    start = at(shared.stream, scratch_of(job, shared.slot) + job.sum.staging)
    source, full, hard = Rows(start, job.sum.stride), lanes(start), 0
    for r in range(count):
        state, i = (row_of(x, r), row_of(gate, r), row_of(source, r), job.lookahead), 0
        while i + full <= width:
            hard |= (not _gate_first(i, full, state)) << r
            i += full
        if i < width:
            hard |= (not _gate_first(i, width - i, state)) << r
    measure(job, source, count, stats)
    for r in range(count):  # A row that is this small has lost bits to underflow.
        if stats.scale[r] != 1 or stats.squares[r] == 0:
            hard |= _has_a_product(row_of(x, r), row_of(gate, r), width) << r
    defer(job, stats.gain, hard)
    forward.write(job, first, count, source, source, source, shared)


@inline
def _gate_first(i: int, count: int, state: Any) -> bool:
    x, gate, gated, lookahead = state
    prefetch(ahead(x, lookahead), i)
    prefetch(ahead(gate, lookahead), i)
    value, trusted = _times_silu(load(x, i, count), load(gate, i, count), gate)
    store(gated, i, lanes(gated), value, False)
    return trusted


@routine
def _has_a_product(x: Row, gate: Row, width: int) -> bool:
    """Whether x * gate is anywhere not exactly zero."""
    return peak(_smaller_factor, x, width, (x, gate)) != 0  # type: ignore[no-any-return]


@inline
def _smaller_factor(i: int, count: int, state: Any) -> Vector:
    return at_most(magnitude(load(state[0], i, count)), magnitude(load(state[1], i, count)))


@inline
def _modulation_panel(job: Job, first: int, count: int, shared: Shared) -> tuple[Rows, Rows, Rows]:
    x, like = dense_rows(job, job.x, shared.data, first, count, shared.slot), shared.gamma.row
    scale = dense_rows(job, job.scale, like, first, count, shared.slot)
    return x, scale, dense_rows(job, job.shift, like, first, count, shared.slot)


@inline
def _modulate(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
    x, y = skip(panel[0], done), result_rows(job.y, shared.data, first)
    measure(job, x, count, shared.stats)
    rows, width = (x, skip(panel[1], done), skip(panel[2], done)), job.width
    context = rows, shared, job.lookahead
    if shared.gamma.mask or shared.beta.mask:  # Each branch becomes a loop of its own.
        sweep(_modulated, _modulation, job, y, count, width, (context, True), itemsize(y.start))
        _report_deferred(job, shared.stats)
    else:
        sweep(_modulated, _modulation, job, y, count, width, (context, False), itemsize(y.start))


@inline
def _modulation(r: int, context: Any) -> Any:
    ((x, scale, shift), shared, lookahead), affine = context
    rows = row_of(scale, r), row_of(shift, r)
    norm = row_of(x, r), standardiser(shared.stats, r, x.start), shared.gamma
    return shared.stats, norm, shared.beta, affine, rows, lookahead


@inline
def _modulated(y: Row, i: int, count: int, streaming: bool, state: Any) -> None:
    stats, (x, by, gamma), beta, affine, (scale, shift), lookahead = state
    prefetch(ahead(x, lookahead), i)
    value = standardise(load(x, i, count), by)
    if affine:
        value = fma(value, load_parameter(gamma, i, count), load_parameter(beta, i, count))
    result = fma(value, load(scale, i, count) + 1.0, load(shift, i, count))
    store(y, i, count, result, streaming)
    if affine and not _all(magnitude(value) <= 1 / tiny(y), y):
        _defer_row(y, stats)


def _quantizer(variant: Variant) -> Callable[..., None]:
    codes_at, largest = code_maker(variant), LARGEST_CODES[variant.step]

    @inline
    def quantize(job: Job, first: int, count: int, panel: Any, done: int, shared: Shared) -> None:
        x, residual, stats = skip(panel[0], done), skip(panel[1], done), shared.stats
        source = forward.measure_sum(job, first, count, x, residual, shared)
        _merge_scale(job, count, stats)
        scales, width = (
            Rows(_floats_at(start_of(job, job.scale, first)), job.scale.stride),
            job.width,
        )
        for r in range(count):
            scale, top = row_of(scales, r), 1.0
            if not job.static:
                top = peak(_size, source.start, width, _normaliser(source, r, shared))
                scale[0] = top / largest
            # The slope, which only a backward has, holds the factor from y to its code.
            stats.slope[r] = 1 / scale[0] if top else 0.0
            if top and not _LEAST_SCALE <= abs(scale[0]) <= _MOST_SCALE:
                job.deferred, stats.slope[r] = 1, math.nan
        q, upcoming = result_rows(job.q, codes_at(0), first), (x, residual, job.lookahead)
        sweep(_encode, _encoding, job, q, count, width, (source, shared, upcoming, job.fused), 1)

    return quantize


@inline
def _size(i: int, count: int, norm: Any) -> Vector:
    return magnitude(_scaled(i, count, norm))


@inline
def _encoding(r: int, context: Any) -> Any:
    source, shared, (x, residual, lookahead), fused = context
    upcoming = ahead(row_of(x, r), lookahead), ahead(row_of(residual, r), lookahead), fused
    return _normaliser(source, r, shared), spread(shared.stats.slope, r, source.start), upcoming


@inline
def _encode(q: Row, i: int, count: int, streaming: bool, state: Any) -> None:
    norm, factor, (next_x, next_residual, fused) = state
    prefetch(next_x, i)
    if fused:
        prefetch(next_residual, i)
    store(q, i, count, _scaled(i, count, norm) * factor, streaming)
