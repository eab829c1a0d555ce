"""What passes between the harness and a worker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from normops.arrays import Array
from normops.interface import Limits, takes_form
from normops.operations import Op, find

Results: TypeAlias = list[Array]
"""One call's results on the host. Anything that is not an array is its description."""


class Failure(Exception):
    """A request that gave no result. `status` is one of those in results.csv."""

    def __init__(
        self, status: str, detail: str, fatal: bool = False, declared: bool = False
    ) -> None:
        super().__init__(status, detail, fatal, declared)
        self.status, self.detail = status, detail
        self.fatal = fatal
        """Whether the worker's process is lost."""
        self.declared = declared
        """Whether the call lay outside what the backend says it takes, and so was never made."""


@dataclass(frozen=True)
class Description:
    """What a backend declares, and which version of it this is."""

    ops: tuple[str, ...]
    options: tuple[str, ...]
    directions: tuple[str, ...]
    dtypes: tuple[str, ...]
    devices: dict[str, str]
    """For each device that it takes: why it cannot run there now, or nothing."""
    backward_by_autograd: bool
    tight: bool
    by_default: bool
    writes_out: bool
    compile_seconds: float
    source_hash: str
    versions: dict[str, str]
    limits: Limits
    interpreted: bool
    notes: tuple[str, ...]
    pays_engine: bool
    """Whether its backward is a call of torch's autograd engine."""
    fits_engine: bool
    """Whether its backward can be made one, with no other change."""

    def runs_on(self, device: str) -> bool:
        return self.devices.get(device) == ""

    def knows(self, op: Op) -> bool:
        return takes_form(self.ops, self.options, op)

    def forms_for(self, name: str) -> list[str]:
        """If it does not take the plain operation of that name: the forms of it that it takes."""
        return [] if self.knows(find(name)) else [op for op in self.ops if find(op).name == name]

    def takes(self, op: Op, dtype: str) -> bool:
        return self.knows(op) and op.direction in self.directions and dtype in self.dtypes


@dataclass(frozen=True)
class Outcome:
    """What some calls returned, and what else they did."""

    results: list[Results]
    """For each call. A case with repeats may have two sets for its one call."""
    changed: str = ""
    """The operands that were written to, and should not have been."""
    disturbed: bool = False
    """Whether a later call changed an earlier call's result."""


@dataclass(frozen=True)
class FirstCall:
    """The first call of a timed case."""

    outcome: Outcome | None
    """None if the results have the checksum that was expected, and no operand changed."""
    checksum: int
    seconds: float


@dataclass(frozen=True)
class Round:
    seconds: float
    page_faults: float
    """Both are per call."""
    elapsed: float
    """The seconds that the whole round took."""


@dataclass(frozen=True)
class FinalChecks:
    """What was seen while a case was timed."""

    suspects: dict[str, list[Results]]
    """Results whose bits differ from the first call's, by when they were seen."""
    changed: str
    extra_bytes: int | None
