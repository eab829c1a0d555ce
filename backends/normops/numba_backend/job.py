"""The records that the planner and the compiled code share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

LINE = 64
VECTOR_BYTES = 128
"""The size of a vector. Rows that fit in less have a variant with shorter ones."""
RECENT_ROWS = 8
"""How many rows of dgamma and dbeta are summed plainly before a compensated addition."""
FEW_ROWS = 12
"""The most rows of a job in strips. A cache line holds each one's statistics between stages."""
ARRAYS = ("x", "b", "c", "d", "first", "second", "third", "scratch")
"""The operands in the order of `Op.slots`, up to three results, and working memory."""


def is_short_vector(bits: int, lanes: int) -> bool:
    return bits * lanes < 8 * VECTOR_BYTES


def tile_rows(bits: int, lanes: int) -> int:
    """The most rows whose statistics are finished together, one in each lane of a vector."""
    return 32 if is_short_vector(bits, lanes) else 16


def _words(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


ARRAY = np.dtype(
    _words(
        "address",
        "outer",  # Bytes from one run of rows to the next.
        "stride",  # Bytes from row to row within a run.
        "step",  # Bytes from element to element; zero for an absent gamma or beta.
        "mask",  # All ones, but zero for an absent gamma or beta.
        "staging",  # Where in a thread's scratch its rows are made dense; -1 if they are.
    )
)

JOB = np.dtype(
    [
        *((name, ARRAY) for name in ARRAYS),
        ("eps", np.float64),
        ("leeway", np.float64),  # The most that mean**2 / variance may be, measured in one pass.
        *_words(
            "work",  # Address of work(job, first_row, last_row, slot).
            "work_strips",  # Likewise for the strips of columns that follow; or zero.
            "finish",  # Address of finish(job), which follows all work; or zero.
            "gather",  # Address of the function that makes rows dense; or zero.
            "rows",
            "width",
            "run",  # Rows that are evenly spaced in every operand.
            "panel",  # Rows made dense at a time.
            "tile",  # Rows measured at a time.
            "chunk",  # Rows that a thread takes at a time; zero for its whole share.
            "strip",  # Columns in a strip.
            "strips",
            "saved",  # Address of the rows' statistics, from one stage to the next.
            "lookahead",  # Bytes between an element and the one prefetched with it.
            "lead",  # Likewise in a result.
            "depth",  # Terms that a lane adds plainly before a compensated addition.
            "centred",
            "fused",
            "streaming_threads",  # The most threads with which results bypass the cache...
            "streaming",  # ...and whether they do in this call.
            "sums",  # Where in a thread's scratch the sums over rows start.
            "sums_width",  # The width, rounded up to whole vectors.
            "compensated",  # Whether a share has more than RECENT_ROWS rows.
            "release",  # Whether the job is long enough to let go of the GIL.
            "none",  # Address of None.
            "ndarray",  # Address of NumPy's array type. Other arrays have...
            "data_ptr",  # ...a method of this name.
            "threads",
            "team",  # Address of the team's mailboxes.
            "parallel",  # Address of GOMP_parallel, to be used in place of the team; or zero.
            "member",  # Address of what GOMP_parallel is to run.
            "thread_number",  # Address of omp_get_thread_num.
            "cpu",  # The core that the caller runs on.
            "task",  # The function that the threads are running...
            "items",  # ...and the number of rows or strips that they share.
            "cursors",  # Address of one cache line per thread: the next item of its share.
            "deferred",  # Set when rows were left, as NaN, for want of exponent range.
        ),
    ]
)

TENSOR_METHODS = ("is_neg", "storage_offset", "untyped_storage", "nbytes")
READER = np.dtype(
    _words("none", "ndarray", "tensor", "parameter", "describe", "false", *TENSOR_METHODS)
)
"""Addresses: of None, three types, DLPack's function that describes a tensor, False, and names."""

MOST_AXES = 8
BLANK = np.dtype(
    [
        *_words("version", "context", "deleter", "flags"),
        *_words("data", "device", "form", "shape", "strides", "offset"),
        *_words("size", "wrap"),
        ("sizes", np.int64, (2, MOST_AXES)),
    ]
)
"""A DLManagedTensorVersioned, where `form` holds ndim and dtype. Then its bytes, the function
that makes a tensor of it, and its shape and strides."""

MAILBOX = np.dtype(
    {"names": ["state", "lock", "number"], "formats": [np.int64] * 3, "itemsize": 2 * LINE}
)


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for. Everything else is a field of the job."""

    direction: str
    dtype: str
    parameter_dtype: str
    bits: int
    """The precision of its arithmetic."""
    lanes: int
    in_strips: bool = False
    """Whether results are written in a second stage. That changes no row's bits."""
