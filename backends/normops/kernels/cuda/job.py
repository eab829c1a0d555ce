"""What Python and the kernels agree on. source/job.cuh is the other side."""

from __future__ import annotations

import struct
from dataclasses import dataclass

WARP = 32
VECTOR_BYTES = 16
SUMS_BYTES = 64
"""Room for two compensated sums in the widest arithmetic."""
BOARD_BYTES = 2 * WARP * SUMS_BYTES
"""The shared memory through which the warps of a team exchange their sums."""

INPUTS = {
    "forward": ("x", "residual", "gamma", "beta"),
    "backward": ("x", "dy", "gamma", "dresidual"),
}
"""The order of a job's inputs. Its outputs are in the order of the operation's results."""
CALL = struct.Struct("=8Qd")
"""The part of a job that changes from call to call: inputs, outputs, scratch and eps."""
_PLAN = struct.Struct("=18qdd6i")
JOB_BYTES = CALL.size + _PLAN.size


@dataclass(frozen=True)
class Variant:
    """One compiled kernel."""

    kernel: str
    """forward, backward or columns."""
    dtype: str
    stream_dtype: str
    parameter_dtype: str
    threads: int
    """How many share the registers of a multiprocessor, and so the most in a block."""
    vectors: int = 0
    """How many vectors of a row each thread holds in registers. With none, rows are streamed."""
    sums: int = 0
    """How many of dgamma and dbeta the kernel gathers on its way."""
    offset: bool = False
    """Whether gamma has one."""
    across: bool = False
    """Whether rows lie side by side, so that each thread takes one and its neighbours the next."""

    def __str__(self) -> str:
        return "-".join(map(str, vars(self).values()))

    @property
    def entry(self) -> str:
        return f"normops_{self.kernel}"

    @property
    def definitions(self) -> tuple[str, ...]:
        """The compiler options that select it."""
        macros = {
            "ELEMENT": self.dtype,
            "STREAM": self.stream_dtype,
            "OFFSET": int(self.offset),
            "ACROSS": int(self.across),
            "PARAMETER": self.parameter_dtype,
            "THREADS": self.threads,
            "VECTORS": self.vectors,
            "SUMS": self.sums,
            "BOARD_BYTES": BOARD_BYTES,
            "JOB_BYTES": JOB_BYTES,
        }
        return tuple(f"-D{name}={value}" for name, value in macros.items())


@dataclass(frozen=True)
class Job:
    """The part of a kernel's argument that all calls of one plan share."""

    strides: tuple[int, ...]
    """For each of the four inputs: the extra after a run of rows, between rows, between columns."""
    rows: int
    width: int
    run: int
    team: int
    teams: int
    slots: int
    centred: bool
    offset: float
    shares: int = 0
    quick_offset: int = 0
    careful_offset: int = 0
    gathering: bool = False

    def pack(self) -> bytes:
        sizes = self.rows, self.width, self.run, self.shares, self.quick_offset, self.careful_offset
        threads = self.team, (self.team - 1).bit_length(), self.teams, self.slots
        flags = self.centred, self.gathering
        return _PLAN.pack(*self.strides, *sizes, 1 / self.width, self.offset, *threads, *flags)
