"""The records that Python fills in, and the runtime's compiled functions read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

LINE = 64
"""The bytes in a cache line."""
MOST_JOB_BYTES = 2048
SAVED_BYTES = 12 * LINE
"""Room on the caller's stack for what a job's first stage hands to its second."""
Fields: TypeAlias = list[tuple[str, Any]]
Test: TypeAlias = Callable[[Any, dict[str, int]], bool]
"""Given a variant and the addresses of its compiled functions: whether they work."""


def words(*names: str) -> Fields:
    return [(name, np.int64) for name in names]


LAUNCH_FIELDS = [
    ("eps", np.float64),
    *words(
        # What the job is. A kernel's own fields follow this record.
        "size",  # The bytes of both together.
        "work",  # Address of work(job, first_item, last_item, slot), which does some items.
        "items",  # Rows, or tiles of rows.
        "chunk",  # Items that a thread takes at a time; zero for its whole share.
        "work_strips",  # A second stage like `work`, on strips of columns; or zero.
        "strips",
        "finish",  # Address of finish(job), which follows all work; or zero.
        "release",  # Whether the job is long enough to let go of the GIL.
        "streaming_threads",  # The most threads with which results bypass the cache.
        # Python objects, by address. A table after the job has (name, place) for each operand,
        # and then (allocator, place) for each result. A place is where its address goes.
        "operand_count",
        "result_count",
        "prepare",  # Returns (threads, parallel) and perhaps scratch; or zero, for one thread.
        "complete",  # Is called with (operands, eps, results) if rows were deferred.
        "none",
        "ndarray",  # NumPy's array type. Other arrays are tensors, which have...
        "data_ptr",  # ...this method.
        # The threads.
        "team",  # Address of our own helpers' mailboxes.
        "member",  # Address of what GOMP_parallel is to run.
        "thread_number",  # Address of omp_get_thread_num.
        # Set during a call.
        "threads",
        "parallel",  # Address of GOMP_parallel, to be used in place of the team; or zero.
        "streaming",
        "scratch",  # Address of working memory, which starts on a cache line.
        "saved",  # Address of SAVED_BYTES.
        "cpu",  # The core that the caller runs on.
        "task",  # The function that the threads are running...
        "task_items",  # ...and the number of items or strips that they share.
        "cursors",  # Address of one cache line per thread: the next item of its share.
        "deferred",  # Set by a kernel that has left rows as NaN, for `complete` to compute.
    ),
]
LAUNCH = np.dtype(LAUNCH_FIELDS)

TENSOR_METHODS = ("is_neg", "storage_offset", "untyped_storage")
READER = np.dtype(
    words(
        *("none", "false", "float", "ndarray", "tensor", "parameter"),  # Constants and types.
        *(*TENSOR_METHODS, "nbytes"),  # Methods of a tensor, and of its storage.
        "inputs",  # That name, of an operation's attribute.
        "describe",  # DLPack's function that describes a tensor.
        *("plans", "run"),  # The dispatcher's cache, and its function for what is not in it.
    )
)
"""The addresses that it takes to read a call's arguments."""

MOST_AXES = 8
BLANK = np.dtype(
    [
        *words("version", "context", "deleter", "flags"),
        *words("data", "device", "form", "shape", "strides", "offset"),
        *words("size", "wrap"),
        ("sizes", np.int64, (2, MOST_AXES)),
    ]
)
"""A DLManagedTensorVersioned, where `form` holds ndim and dtype. Then its bytes, the function
that makes a tensor of it, and its shape and strides."""

BLANK_ARRAY = np.dtype([*words("new", "type", "dtype", "ndim"), ("shape", np.int64, (MOST_AXES,))])
"""The address of PyArray_NewFromDescr, and its arguments."""

MAILBOX = np.dtype(
    {"names": ["state", "lock", "number"], "formats": [np.int64] * 3, "itemsize": 2 * LINE}
)
"""Through which a helper thread is given a job."""
