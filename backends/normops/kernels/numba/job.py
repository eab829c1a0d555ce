"""The record that the planner fills in and the kernels read, and the variants they come in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from normops.operations import OPS
from normops.runtime.records import LAUNCH_FIELDS, LINE, SAVED_BYTES, words

VECTOR_BYTES = 128
"""The most bytes in a vector. It takes several registers, which hides the latency of a sum."""
RECENT_ROWS = 8
"""How many rows of dgamma and dbeta are summed plainly before a compensated addition."""
FEW_ROWS = SAVED_BYTES // LINE
"""The most rows of a job in strips. A cache line holds each one's statistics between stages."""
_COMPILED = [op for op in OPS.values() if op.direction == "forward" or not op.has_step]
ARRAYS = tuple(dict.fromkeys(name for op in _COMPILED for name in (*op.inputs, *op.outputs)))


def tile_rows(lanes: int, short: bool, across: bool) -> int:
    """The most rows whose statistics are finished together, one in each lane of a vector."""
    return lanes if across else 32 if short else 16


ARRAY = np.dtype(
    words(
        "address",
        "outer",  # Bytes from one run of rows to the next.
        "stride",  # Bytes from row to row within a run.
        "step",  # Bytes from element to element; zero for an array that is absent.
        "mask",  # All ones, but zero for an absent gamma or beta.
        "gather",  # Address of the function that makes its rows dense; zero if they are.
        "staging",  # Where in a thread's scratch its dense rows go.
    )
)

JOB = np.dtype(
    [
        *LAUNCH_FIELDS,
        *((name, ARRAY) for name in ARRAYS),
        ("offset", np.float64),  # It is added to gamma.
        ("leeway", np.float64),  # The most that mean**2 / variance may be, measured in one pass.
        *words(
            "width",
            "run",  # Rows that are evenly spaced in every operand.
            "panel",  # Rows made dense at a time.
            "tile",  # Rows measured at a time.
            "strip",  # Columns in a strip.
            "lookahead",  # Elements from one that is read to the one prefetched with it.
            "lead",  # Likewise in a result.
            "depth",  # Terms that a lane adds plainly before a compensated addition.
            "centred",
            "fused",
            "static",  # Whether the scale of a quantized result is given.
            "scratch_stride",  # Bytes from one thread's scratch to the next one's.
            "sums",  # Where in a thread's scratch the sums over rows start.
            "sums_width",  # The width, rounded up to whole vectors.
            "compensated",  # Whether a share has more than RECENT_ROWS items.
        ),
    ]
)


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for. Everything else is a field of the job."""

    direction: str
    dtype: str
    stream_dtype: str
    parameter_dtype: str
    bits: int
    """The precision of its arithmetic."""
    lanes: int
    short: bool = False
    """Whether a row fits in one vector."""
    offset: bool = False
    """Whether gamma has one."""
    across: bool = False
    """Whether a vector holds one element of each of several rows, which lie side by side."""
    in_strips: bool = False
    """Whether results are written in a second stage. That changes no row's bits."""
    step: str = ""
    """Of `forward_steps`: "gate", "gate_first", "modulation", or the type to quantize to."""

    @property
    def module(self) -> str:
        """The kernel's source."""
        ending = "_across" * self.across + "_steps" * bool(self.step)
        return f"{__package__}.source.{self.direction}{ending}"
