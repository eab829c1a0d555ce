"""Decides how a problem is computed. Pure functions: nothing here is compiled or run."""

from __future__ import annotations

from dataclasses import dataclass, replace

from normops.dtypes import DTYPES, accumulator
from normops.numba_backend.job import FEW_ROWS, LINE, RECENT_ROWS, VECTOR_BYTES, Variant, tile_rows
from normops.ops import PARAMETERS, Problem
from normops.preparation import leading_axes, row_operands
from normops.threads import MAX_THREADS

TILE_BYTES = 16 << 10
"""Input measured at a time. It must still be in the first-level cache for the next pass."""
CHUNK_BYTES = 128 << 10
PANEL_BYTES = 256 << 10
PREFETCHED_ROW_BYTES = 256 << 10
"""Wider rows would push themselves out of the cache if the next one were fetched early."""
WIDE_LOOKAHEAD = 64 * LINE
ELEMENTS_PER_THREAD = 20_000
STREAMING_BYTES = 12 << 20
"""Results of calls that move more bypass the cache, which saves reading their lines first."""
SHARED_STREAMING_BYTES = 32 << 20
"""Likewise forward on several threads, which write to the last-level cache faster than to RAM."""
LEAD_BYTES = 8 << 10
"""How far ahead the lines of a result are fetched, where it does not bypass the cache."""
WIDE_BYTES = 768 << 10
"""A few rows that each move this much are done in strips. More would come from memory twice."""
STRIP_BYTES = 32 << 10
NARROW = 8
"""Rows up to this width are often off centre. They fit one vector of float64, which has room."""


@dataclass(frozen=True)
class Schedule:
    variant: Variant
    fields: dict[str, float]
    """Of the job."""
    arrays: dict[str, dict[str, int]]
    """Fields of the job's arrays."""
    most_threads: int
    scratch_bytes: int
    """For each thread."""


def variant(problem: Problem) -> Variant:
    """It depends on the width but not on the rows, and so do a row's bits."""
    dtype, parameters = problem.x.dtype, problem.parameter_dtype
    bits = 64 if problem.width <= NARROW else 8 * DTYPES[accumulator(dtype, parameters)].itemsize
    lanes = 8 * VECTOR_BYTES // bits
    if problem.width <= lanes // 2:
        lanes //= 2
    return Variant(problem.op.direction, dtype, parameters, bits, lanes)


def schedule(problem: Problem) -> Schedule:
    """For a problem with at most two `leading_axes`, and dense parameters of one dtype."""
    chosen, operands = variant(problem), row_operands(problem)
    rows, width, itemsize = problem.rows, problem.width, problem.x.itemsize
    row_bytes, backward = width * itemsize, chosen.direction == "backward"
    nothing = (1, (0,) * len(operands))
    (_, outers), (run, strides) = [nothing, nothing, *leading_axes(list(operands.values()))][-2:]

    tallest = tile_rows(chosen.bits, chosen.lanes)
    tile = _clamp(TILE_BYTES // (row_bytes * len(operands)), 1, tallest)
    gathered = [name for name, a in operands.items() if width > 1 and a.strides[-1] != itemsize]
    panel = _panel_rows(row_bytes, itemsize, strides[0] == itemsize) if gathered else rows
    results = 1 if backward else len(problem.op.outputs)
    moved = rows * row_bytes * (len(operands) + results)
    in_strips = not gathered and rows <= FEW_ROWS and moved >= rows * WIDE_BYTES
    strip = 8 * STRIP_BYTES // chosen.bits if in_strips else width
    whole_lines = row_bytes % VECTOR_BYTES == 0 or row_bytes >= 16 * LINE
    streaming = moved >= STREAMING_BYTES and whole_lines
    always_streaming = backward or moved >= SHARED_STREAMING_BYTES
    arrays, scratch = _dense_arrays(problem), 0
    for (name, layout), outer, stride in zip(operands.items(), outers, strides, strict=True):
        arrays[name] |= {"outer": outer, "stride": stride, "step": layout.strides[-1]}
        if name in gathered:
            arrays[name]["staging"] = scratch
            scratch += _whole(min(panel, rows) * row_bytes, LINE)
    arrays["second"]["staging"] = scratch

    most_threads = _clamp(rows * width * len(operands) // ELEMENTS_PER_THREAD, 1, MAX_THREADS)
    sums_width = _whole(strip, chosen.lanes) + chosen.lanes  # The extra keeps them off one set.
    fields: dict[str, float] = {
        "rows": rows,
        "width": width,
        "run": run,
        "panel": panel,
        "tile": tile,
        "chunk": 0 if backward else _chunk_rows(rows, row_bytes, panel if gathered else tile),
        "strip": strip,
        "strips": -(-width // strip),
        "lookahead": _lookahead(tile, strides[0], row_bytes) if not gathered else 0,
        "lead": _whole(min(LEAD_BYTES, moved // 16), row_bytes if streaming else 1),
        "centred": problem.op.centred,
        "fused": "d" in operands if backward else problem.op.fused,
        "streaming_threads": (MAX_THREADS if always_streaming else 1) if streaming else 0,
        "sums": scratch,
        "sums_width": sums_width,
        "compensated": rows > RECENT_ROWS,
        "release": most_threads > 1,
        **_precision(chosen),
    }
    if backward:
        stretches = 3 if rows > RECENT_ROWS else 1
        scratch += stretches * (1 + problem.op.centred) * sums_width * chosen.bits // 8
    elif problem.op.fused and streaming:
        scratch += _whole(tile * row_bytes, LINE)
    arrays["scratch"] = {"stride": _whole(scratch, 2 * LINE)}
    if in_strips:
        fields |= {"chunk": 1, "lookahead": WIDE_LOOKAHEAD}
    return Schedule(
        replace(chosen, in_strips=in_strips),
        fields,
        arrays,
        most_threads if in_strips else min(most_threads, rows),
        arrays["scratch"]["stride"],
    )


def _dense_arrays(problem: Problem) -> dict[str, dict[str, int]]:
    """The fields of gamma, beta and the results. No operand is staged yet."""
    like_x = {"stride": problem.width * problem.x.itemsize, "step": problem.x.itemsize}
    like_gamma = {"step": DTYPES[problem.parameter_dtype].itemsize, "mask": -1}
    arrays = {field: {"staging": -1} for field in "xbcd"}
    for field, name in zip("xbcd", problem.op.slots, strict=True):
        if name in PARAMETERS and name in problem.layouts:
            arrays[field] |= like_gamma
    second = like_gamma if problem.op.direction == "backward" else like_x
    return arrays | {"first": like_x, "second": dict(second), "third": like_gamma}


def _precision(chosen: Variant) -> dict[str, float]:
    """Arithmetic that is wider than the results can take short cuts.

    dgamma is held to the accumulator's precision, whatever the dtype of x.
    """
    needed = [chosen.dtype] + [accumulator(chosen.parameter_dtype)] * (
        chosen.direction != "forward"
    )
    if chosen.bits > 8 * max(DTYPES[dtype].itemsize for dtype in needed):
        return {"leeway": 2.0**16 if chosen.bits == 64 else 16.0, "depth": 64}
    return {"leeway": 0.25, "depth": 8 if chosen.bits == 32 else 4}


def _panel_rows(row_bytes: int, itemsize: int, transposed: bool) -> int:
    """Transposed rows are taken by several cache lines of each column, if there is room."""
    for unit, room in [*((lines * LINE // itemsize, 8) for lines in (4, 2, 1)), (16, 16)]:
        if transposed and unit * row_bytes <= room * PANEL_BYTES:
            return unit * _clamp(PANEL_BYTES // (unit * row_bytes), 1, 256 // unit)
    return _clamp(TILE_BYTES // row_bytes, 1, 16)


def _chunk_rows(rows: int, row_bytes: int, unit: int) -> int:
    return _whole(_clamp(CHUNK_BYTES // row_bytes, 1, max(1, rows // 4)), unit)


def _lookahead(tile: int, stride: int, row_bytes: int) -> int:
    if row_bytes > PREFETCHED_ROW_BYTES:
        return WIDE_LOOKAHEAD
    return tile * stride * max(1, 2048 // (tile * row_bytes))


def _whole(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
