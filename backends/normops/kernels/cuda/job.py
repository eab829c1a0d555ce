"""What Python and the kernels agree on. source/job.cuh is the other side."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass

from normops.operations import Op

WARP = 32
VECTOR_BYTES = 16
SUMS_BYTES = 32
"""Room for one compensated sum in the widest arithmetic."""
LARGEST_TEAM = 512
BOARD_BYTES = 2 * (LARGEST_TEAM // WARP) * 4 * SUMS_BYTES
"""The shared memory through which the warps of a team exchange up to four sums."""

_CALL = struct.Struct("=9Qd")
"""The part of a job that changes from call to call: inputs, outputs, scratch and eps."""
_PLAN = struct.Struct("=23qdd8i")
JOB_BYTES = _CALL.size + _PLAN.size


def inputs(op: Op) -> tuple[str, ...]:
    """The operand that each of a job's five inputs is, if the call has it."""
    if op.direction == "backward":
        return "x", "dy", "gamma", "dresidual", ""
    if op.modulated:
        return "x", "scale", "gamma", "beta", "shift"
    return "x", "gate" if op.gated else "residual", "gamma", "scale" if op.quantized else "beta", ""


def packer(op: Op, present: Collection[str]) -> Callable[..., bytes]:
    """Makes a job of the addresses of the present inputs and of the results, the scratch's
    address, eps, and what `Job.pack` gave. An array that is absent gets a null pointer."""
    outputs = ("dx", "dgamma", "dbeta") if op.direction == "backward" else ("", "scale", "sum")
    held = [name in present for name in inputs(op)] + [True]
    held += [name in op.outputs for name in outputs[1:]]
    return struct.Struct(f"={''.join('Q' if each else '8x' for each in held)}Qd{_PLAN.size}s").pack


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
    early: int = 0
    """How many vectors of gamma, beta and the like are loaded with the row, and then at a time."""
    fused: bool = True
    """Whether a backward may have a dresidual."""
    step: str = ""
    """`Op.step`."""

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
            "EARLY": self.early,
            "FUSED": int(self.fused),
            "STEP": f"Step::{self.step or 'none'}",
            "BOARD_BYTES": BOARD_BYTES,
            "JOB_BYTES": JOB_BYTES,
        }
        return tuple(f"-D{name}={value}" for name, value in macros.items())


@dataclass(frozen=True)
class Job:
    """The part of a kernel's argument that all calls of one plan share."""

    strides: tuple[int, ...]
    """For each of the five inputs: the extra after a run of rows, between rows, between columns."""
    rows: int
    width: int
    run: int
    team: int
    teams: int
    slots: int
    centred: bool
    offset: float
    segment: int
    sums_offset: int = 0
    parts: int = 1
    tile: int = WARP
    shares: int = 0
    quick_offset: int = 0
    careful_offset: int = 0
    gathering: bool = False

    def pack(self) -> bytes:
        sizes = self.rows, self.width, self.run, self.shares, self.quick_offset, self.careful_offset
        segments = self.segment, self.sums_offset
        threads = self.team, (self.team - 1).bit_length(), self.teams, self.slots
        flags = self.centred, self.gathering, self.parts, self.tile
        return _PLAN.pack(
            *self.strides, *sizes, *segments, 1 / self.width, self.offset, *threads, *flags
        )
