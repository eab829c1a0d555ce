"""What a run stores. Each class is a JSON record, and is exported as a row of a CSV file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Grade = Annotated[str, Field(pattern="^(|tight|stable|coarse|wrong)$")]
FAILED = ("wrong", "crashed", "timeout")
STATUSES = ("ok", *FAILED, "unsupported", "unavailable", "out_of_memory")
INCOMPLETE = "incomplete"
"""The status of a check that was due, and had no case."""
ASKED = "asked"
"""In place of a kind, for an operation, direction or device that was named and had no case."""
ROUNDED_SUM, UNROUNDED_SUM, NAN_ROWS = "rounded-sum", "unrounded-sum", "nan-rows"
ROUNDED_XHAT, UNROUNDED_XHAT = "rounded-xhat", "unrounded-xhat"
"""The conventions in which honest kernels differ."""
THROUGH_ENGINE = "+autograd"
"""Ends the name of a baseline whose backward is called through torch's autograd engine."""
IN_MODEL = "in-model"
"""In place of a mode, for a time that was taken between a model's other layers."""
REUSING, SYSTEM = "reusing", "system"
"""Allocators: freed memory stays in the process and is used again; or it is left as it is."""
GRADES = ("tight", "stable", "coarse", "wrong")
KEY = (
    *("host", "backend", "op", "direction", "shape", "dtype", "layout", "input"),
    *("eps", "device", "mode", "threads"),
)


@dataclass(frozen=True)
class Row:
    """One backend on one timed case: results.csv. docs/results.md defines the columns."""

    host: str
    backend: str
    op: str
    direction: str
    shape: str
    dtype: str
    layout: str
    input: str
    eps: float
    device: str
    mode: str
    threads: int
    status: str
    grade: Grade = ""
    error_units: float | None = None
    median_us: Positive | None = None
    speedup: Positive | None = None
    speedup_low: Positive | None = None
    speedup_high: Positive | None = None
    gb_per_s: Positive | None = None
    median_low_us: Positive | None = None
    median_high_us: Positive | None = None
    baseline: str = ""
    place: str = ""
    copy_us: Positive | None = None
    copy_low_us: Positive | None = None
    copy_high_us: Positive | None = None
    copy_share: Positive | None = None
    first_call_ms: float | None = None
    extra_mb: float | None = None
    rounds: int | None = None
    noise: float | None = None
    name: str = ""
    detail: str = ""
    reason: str = ""
    relative_error: float | None = None
    bias: float | None = None
    processes: int | None = None
    allocator: str = ""
    page_faults: float | None = None
    change: Positive | None = None
    change_low: Positive | None = None
    change_high: Positive | None = None
    copy_share_low: Positive | None = None
    copy_share_high: Positive | None = None

    @property
    def case(self) -> tuple[object, ...]:
        """The key without the backend."""
        return tuple(getattr(self, column) for column in KEY if column != "backend")


@dataclass(frozen=True)
class Subject:
    """What was checked."""

    backend: str
    device: str
    op: str
    direction: str
    dtype: str


@dataclass(frozen=True)
class Finding(Subject):
    """One backend on all cases of one kind, by its worst case: checks.csv."""

    kind: str
    tier: str
    status: str
    """One of STATUSES, INCOMPLETE, or "skipped" once a backend has hung or died too often."""
    grade: Grade = ""
    error_units: float | None = None
    cases: int = 0
    """How many were graded."""
    fails: bool = False
    """Whether it makes the command exit with status 1."""
    case: str = ""
    detail: str = ""
    cause: str = ""
    reproducer: str = ""
    """A file in the run's folder."""
    reproducer_shape: str = ""
    replay: str = ""
    reason: str = ""
    """Why it has its grade, where the units do not tell."""
    relative_error: float | None = None
    bias: float | None = None
    """Of this operation and dtype, on random values: 0 if there is none, None if not measured."""
    declined: int = 0
    """How many cases the backend did not take, in any form."""
    conventions: str = ""
    """Those that it follows where honest kernels differ, with spaces between."""
    left_out: int = 0
    """How many cases were too large or too slow for an interpreter."""


@dataclass(frozen=True)
class Property(Subject):
    """properties.csv."""

    repeatable: bool
    batch_invariant: bool


@dataclass(frozen=True)
class Difference(Subject):
    """The most units by which two backends' results differ: differences.csv."""

    other: str
    ordinary_units: float
    core_units: float


@dataclass(frozen=True)
class Checks:
    findings: list[Finding] = field(default_factory=list)
    properties: list[Property] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    printed: dict[str, str] = field(default_factory=dict)
    """For each backend whose output was hidden, a note on that."""
    notes: dict[str, list[str]] = field(default_factory=dict)
    """For each backend, sentences on how it was taken, such as what it was recognised as."""
