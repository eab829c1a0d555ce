"""Chooses the kernels and their grids. Pure functions: nothing here is compiled or run."""

from __future__ import annotations

from dataclasses import dataclass, replace

from normops.arrays import DTYPES, accumulator
from normops.interface import Problem
from normops.kernels.cuda.job import (
    BOARD_BYTES,
    INPUTS,
    SUMS_BYTES,
    VECTOR_BYTES,
    WARP,
    Job,
    Variant,
)
from normops.kernels.preparation import walks

_FORWARD = {2: [(4, 1024), (8, 512)], 4: [(4, 1024), (16, 512)], 8: [(4, 512), (16, 512)]}
_BACKWARD = {2: [(4, 384)], 4: [(8, 384)], 8: [(4, 512)]}
_RMS_BACKWARD = _BACKWARD | {2: [(4, 512)]}
_WIDE_STREAM = {"forward": [(2, 512), (4, 512)], "backward": [(2, 384)]}
"""By the bytes of an element, the ways to hold a row in registers: the first that fits is taken.

Each is a `Variant`'s vectors and threads, with as many threads as spill no register. A float32
stream beside 16-bit data takes twice the registers.
"""
LARGEST_TEAM = 512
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
    if variant.kernel == "forward":
        return Schedule((Launch(variant, blocks, threads, shared, job),))

    # As many blocks as run at once, and all with the same number of rounds.
    at_once = limits.multiprocessors * min(
        variant.threads // threads, limits.shared_bytes // shared
    )
    blocks = _ceil(blocks, _ceil(blocks, at_once))
    tiles = _ceil(job.width, WARP)
    shares = blocks if variant.sums else _gathered_shares(job.rows, tiles, limits)
    # Partial sums, then three numbers for each row, then three of twice the size.
    quick = _ceil(shares * share_bytes, VECTOR_BYTES) * VECTOR_BYTES
    careful = quick + _ceil(job.rows * 3 * real, VECTOR_BYTES) * VECTOR_BYTES
    job = replace(job, shares=shares, quick_offset=quick, careful_offset=careful)
    dtypes = variant.dtype, variant.stream_dtype, variant.parameter_dtype
    columns = Variant("columns", *dtypes, COLUMN_THREADS)
    down = min(COLUMN_THREADS, WARP * _ceil(job.rows, 4))
    finish = Launch(columns, tiles, down, down * SUMS_BYTES, job)
    gather = replace(finish, blocks=tiles * shares, job=replace(job, gathering=True))
    first = Launch(variant, blocks, threads, shared, job)
    launches = (first, finish) if variant.sums else (first, gather, finish)
    return Schedule(launches, careful + job.rows * 6 * real)


def _variant_and_job(problem: Problem) -> tuple[Variant, Job]:
    """How a row is dealt out depends on its width and dtypes alone, and so do its bits."""
    op, itemsize = problem.op, DTYPES[problem.dtype].itemsize
    vectors = _ceil(problem.width * itemsize, VECTOR_BYTES)
    variant, slots, team = _streaming(problem), 1, LARGEST_TEAM
    table = _FORWARD if op.direction == "forward" else _BACKWARD if op.centred else _RMS_BACKWARD
    ways = table[itemsize] if problem.dtype == problem.stream_dtype else _WIDE_STREAM[op.direction]
    if variant.across:
        ways, team = [], 1
    for slots, threads in ways:
        if (needed := _team(vectors, slots)) <= min(threads, LARGEST_TEAM):
            team = needed
            if accumulator(problem.x.dtype) == accumulator(problem.parameter_dtype):
                sums = 0 if op.direction == "forward" else 1 + op.centred
                variant = replace(variant, threads=threads, vectors=slots, sums=sums)
            break
    teams = SMALLEST_BLOCK // team if team <= WARP else 1
    run, strides = _strides(problem)
    sizes = problem.rows, problem.width, run, team, teams, slots
    return variant, Job(strides, *sizes, op.centred, problem.offset)


def _streaming(problem: Problem) -> Variant:
    op, dtypes = problem.op, (problem.dtype, problem.stream_dtype, problem.parameter_dtype)
    offset, across = bool(problem.offset), op.axis is not None
    return Variant(op.direction, *dtypes, LARGEST_TEAM, offset=offset, across=across)


def _team(vectors: int, slots: int) -> int:
    """The threads for a row: a power of two up to a warp, and whole warps beyond."""
    needed = max(min(vectors, GROUP), _ceil(vectors, slots))
    return 1 << (needed - 1).bit_length() if needed <= WARP else _ceil(needed, WARP) * WARP


def _strides(problem: Problem) -> tuple[int, tuple[int, ...]]:
    """The rows in a run, and the strides of the job."""
    (run, found), strides = walks(problem), list[int]()
    for name in INPUTS[problem.op.direction]:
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
    spans = [job.width * DTYPES[problem.dtype].itemsize, *job.strides[0::3], *job.strides[1::3]]
    dense = all(layout.strides[-1] == layout.itemsize for layout in problem.layouts.values())
    return dense and not any(span % VECTOR_BYTES for span in spans)


def _gathered_shares(rows: int, tiles: int, limits: Limits) -> int:
    """Enough to fill the GPU a few times over, as long as each warp gets several rows."""
    return min(_ceil(8 * limits.multiprocessors, tiles), _ceil(rows, 8 * COLUMN_THREADS // WARP))


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)
