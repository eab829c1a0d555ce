"""What changed between an old and a new backend, and whether it is a regression. Pure functions.

The two come from two stored runs, or from one run with `--against`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from normbench.comparison import drift
from normbench.comparison.drift import Pair, Shift
from normbench.errors import UsageError
from normbench.machine import Machine
from normbench.records.results import FAILED, INCOMPLETE, KEY, Finding, Row
from normbench.records.summary import grouped
from normbench.store import environment
from normbench.store.environment import HostRecord

if TYPE_CHECKING:
    from normbench.store import Run

VERDICTS = ("slower", "faster", "unclear", "same")
SAME_WITHIN = 1.10
ERROR_FACTOR = 2
"""An error counts as changed if it moves by this factor, and by one unit."""
PASS, FAIL, UNDECIDED = 0, 1, 3
"""A gate's exit statuses."""
OTHER_HARDWARE, OTHER_ALLOCATOR = "hardware", "allocator"
Key = tuple[object, ...]
Record = TypeVar("Record", Row, Finding)


@dataclass(frozen=True)
class Change:
    """One backend's time on a case that it got right both times."""

    old: Row
    new: Row
    shift: Shift
    control: str = ""
    """The backend that its drift was taken from, which may be itself. Empty if there is none."""
    obstacle: str = ""
    """What differs besides the code, if that leaves the change without meaning."""

    @property
    def verdict(self) -> str:
        if self.is_control or self.obstacle:
            return "control" if self.is_control else "unclear"
        if self.shift.low > 1:
            return "slower"
        if self.shift.high < 1:
            return "faster"
        return "same" if max(self.shift.high, 1 / self.shift.low) <= SAME_WITHIN else "unclear"

    @property
    def is_control(self) -> bool:
        return self.control == self.new.backend


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    statuses: list[Pair]
    """The rows whose status changed, and those that failed both times."""
    accuracy: list[Pair]
    findings: list[tuple[Finding, Finding]]
    """The checks whose outcome changed, and those that are incomplete."""
    only_old: list[Row]
    only_new: list[Row]
    environment: list[tuple[str, Any, Any]] = field(default_factory=list)
    revision: str = ""
    """What the old backends are, if both were timed in the same rounds."""

    @property
    def judged(self) -> list[Change]:
        return [change for change in self.changes if not change.is_control]

    @property
    def broken(self) -> list[Pair]:
        return [(old, new) for old, new in self.statuses if old.status == "ok"]

    @property
    def spoilt(self) -> list[Finding]:
        """The checks that fail now, and did not."""
        return [new for old, new in self.findings if new.fails and not old.fails]

    @property
    def unchecked(self) -> list[Finding]:
        """The checks that have no case now, though they had one or are due."""
        without = [(old, new) for old, new in self.findings if not (new.cases or new.fails)]
        return [new for old, new in without if old.cases or new.status == INCOMPLETE]

    @property
    def unmatched(self) -> list[Row]:
        """The results that have no time to be compared with."""
        alone = [row for row in (*self.only_old, *self.only_new) if row.status in ("ok", *FAILED)]
        due = [pair for pair in self.statuses if pair[1].status in ("ok", *FAILED)]
        return alone + [new for old, new in due if old.status != "ok"]

    def slower_than(self, percent: float) -> list[Change]:
        """Those whose whole interval lies above it."""
        return [c for c in self.judged if not c.obstacle and c.shift.low > 1 + percent / 100]

    def undecided_at(self, percent: float) -> list[Change]:
        limit = 1 + percent / 100
        return [c for c in self.judged if c.obstacle or c.shift.low <= limit < c.shift.high]

    def gate(self, percent: float) -> int:
        """It passes only if every result was compared, and is known to be within the limit."""
        if self.slower_than(percent) or self.broken or self.spoilt:
            return FAIL
        open_ends = self.undecided_at(percent) or self.unmatched or self.unchecked
        return UNDECIDED if open_ends or not self.judged else PASS


def compare(old: Run, new: Run) -> Comparison:
    found, timed = _matched(_by_key(old), _by_key(new), old.checks.findings, new.checks.findings)
    for case in grouped(timed, lambda pair: _key(pair[0], "backend")).values():
        steady = [(a, b) for a, b in case if len(case) > 1 and _same_code(old, a, new, b)]
        control = min(steady, key=lambda pair: _unfitness(pair[1]), default=None)
        for a, b in case:
            if shift := drift.shift((a, b), None if (a, b) == control else control):
                name = control[1].backend if control else ""
                found.changes.append(Change(a, b, shift, name, _obstacle(old, a, new, b)))
            else:
                found.only_new.append(b)
    before, after = old.environment.facts(), new.environment.facts()
    return replace(
        found, environment=[*environment.differences(before, after), *_libraries(old, new)]
    )


def against(run: Run) -> Comparison | None:
    """The backends of a run with `--against`, each beside its earlier revision."""
    if not (revision := run.environment.config.against):
        return None
    suffix = f"@{revision}"

    def sides(records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
        old = [r for r in records if r.backend.endswith(suffix)]
        old = [replace(r, backend=r.backend.removesuffix(suffix)) for r in old]
        names = {record.backend for record in old}
        return old, [record for record in records if record.backend in names]

    before, after = ({_key(row): row for row in rows} for rows in sides(run.rows))
    found, timed = _matched(before, after, *sides(run.checks.findings))
    changes = [
        Change(a, b, Shift(b.change, b.change_low, b.change_high))
        for a, b in timed
        if b.change and b.change_low and b.change_high
    ]
    return replace(found, changes=changes, revision=revision)


def _matched(
    before: Mapping[Key, Row],
    after: Mapping[Key, Row],
    checks_before: Sequence[Finding],
    checks_after: Sequence[Finding],
) -> tuple[Comparison, list[Pair]]:
    """A comparison of everything but the times, and the pairs of rows that both have times."""
    pairs = [(before[key], row) for key, row in after.items() if key in before]
    timed = [(a, b) for a, b in pairs if a.status == b.status == "ok"]
    found = Comparison(
        [],
        [(a, b) for a, b in pairs if a.status != b.status or b.status in FAILED],
        [(a, b) for a, b in timed if _accuracy_changed(a, b)],
        list(_changed_findings(checks_before, checks_after)),
        [row for key, row in before.items() if key not in after],
        [row for key, row in after.items() if key not in before],
    )
    return found, timed


def _key(row: Row, *without: str) -> Key:
    """Without the host: a CI runner has a new name each time, and a cluster deals cases anew."""
    return tuple(getattr(row, column) for column in KEY if column not in ("host", *without))


def _by_key(run: Run) -> dict[Key, Row]:
    found: dict[Key, Row] = {}
    for row in run.rows:
        if found.setdefault(_key(row), row) is not row:
            raise UsageError(
                f"{run.folder} has two rows for {row.backend} on {row.op} {row.direction}, "
                f"{row.dtype} {row.shape}; keep one"
            )
    return found


def _host(run: Run, row: Row) -> HostRecord:
    """A host that the environment does not name gives no controls."""
    unknown = HostRecord(machine=Machine(cpu=row.host), backends={})
    return run.environment.hosts.get(row.host, unknown)


def _same_code(old: Run, a: Row, new: Run, b: Row) -> bool:
    """Whether the source, the libraries' versions and every file that both loaded are the same."""
    before, after = (_host(r, row).backends.get(row.backend) for r, row in [(old, a), (new, b)])
    return before is not None and before == after and not _changed_libraries(old, a, new, b)


def _changed_libraries(old: Run, a: Row, new: Run, b: Row) -> list[tuple[str, str, str]]:
    before = old.libraries.get((a.host, a.backend), {})
    after = new.libraries.get((b.host, b.backend), {})
    return [(name, was, after[name]) for name, was in before.items() if after.get(name, was) != was]


def _libraries(old: Run, new: Run) -> list[tuple[str, str, str]]:
    before, after = ({row.backend: row for row in run.rows} for run in (old, new))
    changed = [
        (f"{name}, as loaded", was, now)
        for backend in before.keys() & after.keys()
        for name, was, now in _changed_libraries(old, before[backend], new, after[backend])
    ]
    return sorted(set(changed))


def _unfitness(control: Row) -> tuple[bool, bool]:
    """A user's file is more likely under test than a library. The baseline is known best."""
    return ".py:" in control.backend, control.baseline != control.backend


def _obstacle(old: Run, a: Row, new: Run, b: Row) -> str:
    if _hardware(old, a) != _hardware(new, b):
        return OTHER_HARDWARE
    return OTHER_ALLOCATOR if a.device == "cpu" and a.allocator != b.allocator else ""


def _hardware(run: Run, row: Row) -> list[object]:
    machine = _host(run, row).machine
    return (
        [machine.cpu, machine.vectors, machine.cores] if row.device == "cpu" else [machine.gpu.name]
    )


def _accuracy_changed(old: Row | Finding, new: Row | Finding) -> bool:
    least, most = sorted([old.error_units or 0.0, new.error_units or 0.0])
    moved = most >= ERROR_FACTOR * least and most - least >= 1
    return old.grade != new.grade or (moved and old.grade != "wrong")


def _changed_findings(
    old: Sequence[Finding], new: Sequence[Finding]
) -> Iterator[tuple[Finding, Finding]]:
    def key(f: Finding) -> Key:
        return f.backend, f.device, f.op, f.direction, f.dtype, f.kind

    before = {key(finding): finding for finding in old}
    for now in new:
        if (was := before.get(key(now))) and (
            was.status != now.status or now.status == INCOMPLETE or _accuracy_changed(was, now)
        ):
            yield was, now
