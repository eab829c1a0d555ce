"""Chooses the kernels and their grids. Pure functions: nothing here is compiled or run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from normops.arrays import DTYPES, accumulator
from normops.interface import Problem
from normops.kernels.cuda.job import (
    BOARD_BYTES,
    LARGEST_TEAM,
    SUMS_BYTES,
    VECTOR_BYTES,
    WARP,
    Job,
    Variant,
    inputs,
)
from normops.kernels.preparation import walks
from normops.operations import Shape


class Way(NamedTuple):
    """A way to hold a row in registers. The fields are those of a `Variant`."""

    vectors: int
    threads: int
    early: int


WAYS: dict[tuple[str, int], Sequence[tuple[int, int, int]]] = {
    ("forward", 2): [(4, 768, 4), (8, 512, 4)],
    ("forward", 4): [(4, 768, 4), (16, 512, 4)],
    ("forward", 8): [(4, 512, 4), (8, 512, 2)],
    ("mixed forward", 2): [(4, 640, 4), (8, 512, 2)],
    ("wide forward", 2): [(2, 512, 4), (4, 512, 4)],
    ("backward", 2): [(4, 384, 4)],
    ("backward", 4): [(4, 384, 4), (8, 256, 4)],
    ("backward", 8): [(4, 384, 2), (8, 256, 1)],
    ("rms backward", 2): [(4, 512, 4)],
    ("rms backward", 4): [(4, 384, 4), (8, 384, 2)],
    ("fused backward", 2): [(2, 512, 2), (4, 384, 2)],
    ("wide backward", 2): [(2, 384, 4)],
    ("step", 2): [(2, 512, 4), (4, 512, 2)],
    ("step", 4): [(4, 512, 4), (8, 512, 2)],
    ("step", 8): [(4, 512, 1)],
    ("codes", 4): [(4, 768, 4), (8, 512, 4)],
}
"""By the kind of kernel and the bytes of an element. The first way that fits is taken.

Each has as many threads as spill no register. Beside 16-bit data, a mixed kernel has float32
parameters and a wide one a float32 stream, which take twice the registers.
"""
WIDEST_WHOLE_ROW, SEGMENT = 32_768, 8192
"""A wider row is summed in segments, so that several blocks can share it."""
RESERVED_SHARED_BYTES = 1024
"""What CUDA keeps of a multiprocessor's shared memory for each block."""
IN_FLIGHT = 8
"""The partial sums that a thread of the columns kernel loads together."""
SMALLEST_BLOCK = 128
GROUP = 8
"""The threads that take a cache line together."""
COLUMN_THREADS = 512


@dataclass(frozen=True)
class Limits:
    """Of one GPU."""

    multiprocessors: int
    shared_bytes: int
    """The most that a block may ask for."""


@dataclass(frozen=True)
class Launch:
    variant: Variant
    blocks: int
    threads: int
    shared_bytes: int
    job: Job


@dataclass(frozen=True)
class Schedule:
    launches: tuple[Launch, ...]
    scratch_bytes: int = 0


def schedule(problem: Problem, limits: Limits, aligned: bool) -> Schedule:
    """For parameters of one dtype. `aligned` says that every array starts on a whole vector."""
    variant, job = _variant_and_job(problem)
    real = DTYPES[accumulator(problem.parameter_dtype)].itemsize
    share_bytes = (1 + job.centred) * job.width * real
    shared = BOARD_BYTES + (job.teams * share_bytes if variant.sums else 0)
    if not (aligned and _in_whole_vectors(problem, job) and shared <= limits.shared_bytes):
        variant, shared = _streaming(problem), BOARD_BYTES
    blocks, threads = _ceil(job.rows, job.teams), job.team * job.teams
    segments = _ceil(job.width, job.segment)
    if 2 * job.rows <= limits.multiprocessors and not problem.op.quantized:
        job = replace(job, parts=min(segments, 2 * limits.multiprocessors // job.rows))
    segment_bytes = job.rows * segments * 4 * SUMS_BYTES * (job.parts > 1)
    if variant.kernel == "forward":
        return Schedule(_rows(Launch(variant, blocks, threads, shared, job)), segment_bytes)

    # As many blocks as run at once, and all with the same number of rounds.
    with_room = (limits.shared_bytes + RESERVED_SHARED_BYTES) // (shared + RESERVED_SHARED_BYTES)
    at_once = limits.multiprocessors * min(variant.threads // threads, with_room)
    blocks = _ceil(blocks, _ceil(blocks, at_once))
    shares = blocks if variant.sums else _gathered_shares(job.rows, _ceil(job.width, WARP), limits)
    # Partial sums, then three numbers for each row, three of twice the size, and segments' sums.
    quick = _ceil(shares * share_bytes, VECTOR_BYTES) * VECTOR_BYTES
    careful = quick + _ceil(job.rows * 3 * real, VECTOR_BYTES) * VECTOR_BYTES
    end = careful + job.rows * 6 * real
    job = replace(job, shares=shares, quick_offset=quick, careful_offset=careful, sums_offset=end)
    first = Launch(variant, blocks, threads, shared, job)
    return Schedule((*_rows(first), *_columns(first, limits)), end + segment_bytes)


def _rows(launch: Launch) -> tuple[Launch, ...]:
    """Blocks that share a row first save the sums of their segments."""
    if launch.job.parts == 1:
        return (launch,)
    launch = replace(launch, blocks=launch.blocks * launch.job.parts)
    return replace(launch, job=replace(launch.job, gathering=True)), launch


def _columns(rows: Launch, limits: Limits) -> tuple[Launch, ...]:
    """The launches that turn what `rows` has left into dgamma and dbeta."""
    job, own = rows.job, rows.variant
    variant = Variant("columns", own.dtype, own.stream_dtype, own.parameter_dtype, COLUMN_THREADS)
    threads = min(COLUMN_THREADS, WARP * _ceil(job.rows, 4))
    # Narrower tiles make more blocks, and leave each thread no more shares than it loads at once.
    fitting = (t for t in (WARP, WARP // 2) if job.shares * t <= IN_FLIGHT * threads)
    tile = next((t for t in fitting if job.width >= t * limits.multiprocessors), WARP // 4)
    launch = Launch(variant, _ceil(job.width, tile), threads, threads * 2 * SUMS_BYTES, job)
    finish = replace(launch, job=replace(job, tile=tile))
    if own.sums:
        return (finish,)
    blocks = _ceil(job.width, WARP) * job.shares
    return replace(launch, blocks=blocks, job=replace(job, gathering=True)), finish


def ways_key(problem: Problem) -> tuple[str, int]:
    """Where in `WAYS` the problem's are."""
    op, itemsize = problem.op, DTYPES[problem.dtype].itemsize
    backward, mixed = op.direction == "backward", problem.dtype != problem.parameter_dtype
    kinds = {
        "step": op.gated or op.modulated,
        "codes": op.quantized,
        f"wide {op.direction}": problem.dtype != problem.stream_dtype,
        f"mixed {op.direction}": mixed,
        "fused backward": backward and op.fused,
        "rms backward": backward and not op.centred and not (mixed and problem.offset),
        op.direction: True,
    }
    return next((kind, itemsize) for kind in kinds if kinds[kind] and (kind, itemsize) in WAYS)


def _variant_and_job(problem: Problem) -> tuple[Variant, Job]:
    """How a row is dealt out depends on its width and dtypes alone, and so do its bits."""
    op, width = problem.op, problem.width
    vectors = _ceil(width * DTYPES[problem.dtype].itemsize, VECTOR_BYTES)
    variant, slots, team, segment = _streaming(problem), 1, LARGEST_TEAM, width
    ways = (Way(*way) for way in WAYS[ways_key(problem)])
    fitting = (w for w in ways if _team(vectors, w.vectors) <= min(w.threads, LARGEST_TEAM))
    if variant.across:
        team = 1
    elif way := next(fitting, None):
        slots, team = way.vectors, _team(vectors, way.vectors)
        if accumulator(problem.x.dtype) == accumulator(problem.parameter_dtype):
            sums = 0 if op.direction == "forward" else 1 + op.centred
            variant = replace(variant, sums=sums, fused=op.fused or not sums, **way._asdict())
    elif width > WIDEST_WHOLE_ROW:
        segment = SEGMENT
    teams = SMALLEST_BLOCK // team if team <= WARP else 1
    run, strides = _strides(problem)
    sizes = problem.rows, width, run, team, teams, slots
    return variant, Job(strides, *sizes, op.centred, problem.offset, segment)


def _streaming(problem: Problem) -> Variant:
    op = problem.op
    stream = accumulator(problem.dtype) if op.gate_first else problem.stream_dtype
    dtypes, across = (problem.dtype, stream, problem.parameter_dtype), op.axis is not None
    offset = bool(problem.offset)
    return Variant(op.direction, *dtypes, LARGEST_TEAM, offset=offset, across=across, step=op.step)


def _team(vectors: int, slots: int) -> int:
    """The threads for a row: a power of two up to a warp, and whole warps beyond."""
    needed = max(min(vectors, GROUP), _ceil(vectors, slots))
    return 1 << (needed - 1).bit_length() if needed <= WARP else _ceil(needed, WARP) * WARP


def _strides(problem: Problem) -> tuple[int, tuple[int, ...]]:
    """The rows in a run, and the strides of the job."""
    (run, found), strides = walks(problem), list[int]()
    for name in inputs(problem.op):
        if walk := found.get(name):
            strides += [
                walk.outer - run * walk.stride if run < problem.rows else 0,
                walk.stride,
                walk.step,
            ]
        else:
            strides += [0, 0, problem.layouts[name].strides[-1] if name in problem.layouts else 0]
    return run, tuple(strides)


def _in_whole_vectors(problem: Problem, job: Job) -> bool:
    spans, dense = [job.width * DTYPES[problem.dtype].itemsize], True
    for place, name in enumerate(inputs(problem.op)):
        if name in problem.layouts and problem.op.operand(name).shape is not Shape.PER_ROW:
            spans += job.strides[3 * place : 3 * place + 2]
            dense &= problem.layouts[name].strides[-1] == problem.layouts[name].itemsize
    return dense and not any(span % VECTOR_BYTES for span in spans)


def _gathered_shares(rows: int, tiles: int, limits: Limits) -> int:
    """Enough to fill the GPU a few times over, as long as each warp gets several rows."""
    return min(_ceil(8 * limits.multiprocessors, tiles), _ceil(rows, 8 * COLUMN_THREADS // WARP))


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)
