"""Decides how a problem is computed. Pure functions: no kernel is compiled or run here."""

from __future__ import annotations

import math
from dataclasses import dataclass

from normops.arrays import DTYPES, accumulator
from normops.interface import Problem
from normops.kernels.numba.job import FEW_ROWS, RECENT_ROWS, VECTOR_BYTES, Variant, tile_rows
from normops.kernels.preparation import Walk, all_layouts, walks
from normops.operations import Shape
from normops.runtime import target
from normops.runtime.records import LINE
from normops.runtime.threads import MAX_THREADS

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
ACROSS_LOOKAHEAD = 2 * LINE
"""The same for both reading and writing, where rows lie side by side."""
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
    gathered: dict[str, int]
    """The arrays whose rows must be made dense, each with the bytes of an element."""
    most_threads: int

    @property
    def scratch_bytes(self) -> int:
        """For each thread."""
        return int(self.fields["scratch_stride"])


def choose_variant(problem: Problem) -> Variant:
    """Its arithmetic depends on the width but not on the rows, and so do a row's bits."""
    dtypes = problem.dtype, problem.stream_dtype, problem.parameter_dtype
    across = problem.op.axis is not None
    bits = 64 if problem.width <= NARROW else 8 * DTYPES[accumulator(*dtypes)].itemsize
    lanes, step = 8 * VECTOR_BYTES // bits, problem.op.step
    if problem.op.gate_first:  # What is normalised is then no operand, and is not rounded.
        dtypes = problem.dtype, f"float{bits}", problem.parameter_dtype
    short = problem.width <= lanes // 2 and not across
    # A backward has four sums, and they must leave half of the registers free.
    if short or (problem.op.direction == "backward" and target.register_bytes() < 64):
        lanes //= 2
    few_wide_rows = problem.rows <= FEW_ROWS and _bytes_moved(problem) >= problem.rows * WIDE_BYTES
    in_strips = few_wide_rows and not (across or step or _gathered(problem, walks(problem)[1]))
    flags = short, bool(problem.offset), across, in_strips
    return Variant(problem.op.direction, *dtypes, bits, lanes, *flags, step)


def schedule(problem: Problem, variant: Variant) -> Schedule:
    """For dense parameters of one dtype, and operands that `preparation.walks` can walk."""
    (run, found), op, width = walks(problem), problem.op, problem.width
    layouts = all_layouts(problem)
    gathered = _gathered(problem, found)
    if variant.across:  # Hard rows are gathered, and measured again like any others.
        measured = "sum" if "sum" in found else "x"
        gathered = [measured, *["dy"] * ("dy" in found)]
    fields = (_across_rows if variant.across else _along_rows)(problem, variant, found, gathered)

    arrays = {name: vars(walk).copy() for name, walk in found.items()}
    arrays |= {n: {"step": layouts[n].itemsize, "mask": -1} for n in layouts.keys() - found.keys()}
    staged = {name: min(int(fields["panel"]), problem.rows) for name in gathered}
    if "sum" in found and fields["streaming_threads"]:
        staged["sum"] = int(fields["tile"])  # A copy stays in the cache, to be read again.
    scratch = 0
    for name, rows in staged.items():
        arrays[name]["staging"] = scratch
        scratch += _whole(rows * width * layouts[name].itemsize, LINE)
    if op.gate_first:  # Its gated rows take the place of that copy, each in whole vectors.
        stride = _whole(width, variant.lanes) * variant.bits // 8
        arrays["sum"] = {"staging": scratch, "stride": stride}
        scratch += _whole(int(fields["tile"]) * stride, LINE)

    operand_count = sum(each.like_x for each in op.operands) + op.has_step
    elements = problem.rows * width * operand_count
    most_threads = _clamp(elements // ELEMENTS_PER_THREAD, 1, MAX_THREADS)
    strip = 8 * STRIP_BYTES // variant.bits if variant.in_strips else width
    # One more vector of padding, so that dgamma and dbeta fall in different cache sets.
    sums_width = _whole(strip, variant.lanes) + variant.lanes
    fields |= _precision(variant) | {
        "width": width,
        "run": run,
        "strip": strip,
        "strips": -(-width // strip),
        "offset": problem.offset,
        "centred": op.centred,
        "fused": op.fused,
        "static": "static" in op.form,
        "sums": scratch,
        "sums_width": sums_width,
        "compensated": fields["items"] > RECENT_ROWS,
        "release": most_threads > 1,
    }
    if op.direction == "backward":
        stretches = 2 if fields["compensated"] else 1
        scratch += stretches * (1 + op.centred) * sums_width * variant.bits // 8
        fields["chunk"] = 0  # The same rows on each thread every time give the same sums.
    fields["scratch_stride"] = _whole(scratch, 2 * LINE)
    if variant.in_strips:
        fields |= {"chunk": 1, "lookahead": WIDE_LOOKAHEAD // problem.x.itemsize}
    else:
        most_threads = min(most_threads, int(fields["items"]))
    sizes = {name: layouts[name].itemsize for name in gathered}
    return Schedule(variant, fields, arrays, sizes, most_threads)


def _along_rows(
    problem: Problem, variant: Variant, found: dict[str, Walk], gathered: list[str]
) -> dict[str, float]:
    """The job's fields for rows that lie one after another. An item is a row."""
    rows, itemsize, moved = problem.rows, problem.x.itemsize, _bytes_moved(problem)
    row_bytes, stride = problem.width * itemsize, found["x"].stride
    like_x = (own for name, own in problem.layouts.items() if problem.op.operand(name).like_x)
    read = sum(problem.width * own.itemsize for own in like_x)
    tile = _clamp(TILE_BYTES // read, 1, tile_rows(variant.lanes, variant.short, False))
    panel = _panel_rows(row_bytes, itemsize, stride == itemsize) if gathered else rows
    backward = variant.direction == "backward"
    if backward:  # Its sums over rows cannot start in the middle of a vector.
        whole_lines = row_bytes % LINE == 0
    else:
        whole_lines = row_bytes % VECTOR_BYTES == 0 or row_bytes >= 16 * LINE
    streaming = moved >= STREAMING_BYTES and whole_lines
    on_all_threads = backward or moved >= SHARED_STREAMING_BYTES
    # The sums over wide rows leave no room in the first-level cache for another tile.
    crowded = backward and tile == 1 and moved < STREAMING_BYTES
    lead = min(LEAD_BYTES // 8 if backward else LEAD_BYTES, moved // 16)
    return {
        "items": rows,
        "panel": panel,
        "tile": tile,
        "chunk": _chunk(rows, row_bytes, panel if gathered else tile),
        "lookahead": 0 if gathered or crowded else _lookahead(tile, stride, row_bytes) // itemsize,
        "lead": _whole(lead, row_bytes if streaming else 1) // itemsize,
        "streaming_threads": (MAX_THREADS if on_all_threads else 1) if streaming else 0,
    }


def _across_rows(
    problem: Problem, variant: Variant, found: dict[str, Walk], gathered: list[str]
) -> dict[str, float]:
    """The job's fields for rows that lie side by side. An item is a tile: one vector of rows."""
    tile, itemsize = variant.lanes, problem.x.itemsize
    items = problem.rows // problem.inner * -(-problem.inner // tile)
    return {
        "items": items,
        "panel": min(tile, problem.inner),
        "tile": tile,
        "chunk": _chunk(items, tile * problem.width * itemsize, 8),
        "lookahead": ACROSS_LOOKAHEAD // itemsize,
        "lead": ACROSS_LOOKAHEAD // itemsize,
        "streaming_threads": 0,
    }


def _bytes_moved(problem: Problem) -> int:
    layouts = all_layouts(problem)
    of_rows = (own for name, own in layouts.items() if not problem.op.operand(name).per_column)
    return sum(math.prod(layout.shape) * layout.itemsize for layout in of_rows)


def _gathered(problem: Problem, found: dict[str, Walk]) -> list[str]:
    """The operands in whose rows the elements are not next to each other."""
    layouts = problem.layouts if problem.width > 1 else {}
    in_rows = (
        n for n in layouts if n in found and problem.op.operand(n).shape is not Shape.PER_ROW
    )
    return [name for name in in_rows if found[name].step != layouts[name].itemsize]


def _precision(variant: Variant) -> dict[str, float]:
    """Arithmetic that is wider than the results can take short cuts.

    dgamma is held to the accumulator's precision, whatever the dtype of x.
    """
    needed = [variant.stream_dtype]
    needed += [accumulator(variant.parameter_dtype)] * (variant.direction != "forward")
    if variant.bits > 8 * max(DTYPES[dtype].itemsize for dtype in needed):
        return {"leeway": 2.0**16 if variant.bits == 64 else 16.0, "depth": 64}
    return {"leeway": 0.25, "depth": 8 if variant.bits == 32 else 4}


def _panel_rows(row_bytes: int, itemsize: int, transposed: bool) -> int:
    """Transposed rows are taken by several cache lines of each column, if there is room."""
    for unit, room in [*((lines * LINE // itemsize, 8) for lines in (4, 2, 1)), (16, 16)]:
        if transposed and unit * row_bytes <= room * PANEL_BYTES:
            return unit * _clamp(PANEL_BYTES // (unit * row_bytes), 1, 256 // unit)
    return _clamp(TILE_BYTES // row_bytes, 1, 16)


def _chunk(items: int, item_bytes: int, unit: int) -> int:
    return _whole(_clamp(CHUNK_BYTES // item_bytes, 1, max(1, items // 4)), unit)


def _lookahead(tile: int, stride: int, row_bytes: int) -> int:
    if row_bytes > PREFETCHED_ROW_BYTES:
        return WIDE_LOOKAHEAD
    return tile * stride * max(1, 2048 // (tile * row_bytes))


def _whole(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
