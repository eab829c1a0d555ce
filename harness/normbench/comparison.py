"""What changed between two runs, and whether it is a regression. Pure functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from normbench import drift
from normbench.drift import Shift
from normbench.errors import UsageError
from normbench.records import KEY, Finding, Row
from normbench.store import environment, facts
from normbench.summary import grouped

if TYPE_CHECKING:
    from normbench.store import Run

VERDICTS = ("slower", "faster", "unclear", "same")
SAME_WITHIN = 1.10
ERROR_FACTOR = 2
"""An error counts as changed if it moves by this factor, and by one unit."""
_HARDWARE = ("cpu", "vectors", "cores")
Key = tuple[object, ...]


@dataclass(frozen=True)
class Change:
    """One backend's time on a case that it got right in both runs."""

    old: Row
    new: Row
    shift: Shift
    same_hardware: bool

    @property
    def verdict(self) -> str:
        if self.shift.low > 1:
            return "slower"
        if self.shift.high < 1:
            return "faster"
        return "same" if max(self.shift.high, 1 / self.shift.low) <= SAME_WITHIN else "unclear"


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    statuses: list[tuple[Row, Row]]
    """The rows whose status changed."""
    accuracy: list[tuple[Row, Row]]
    findings: list[tuple[Finding, Finding]]
    """The checks whose outcome changed."""
    only_old: list[Row]
    only_new: list[Row]
    environment: list[tuple[str, Any, Any]]

    @property
    def broken(self) -> list[tuple[Row, Row]]:
        return [(old, new) for old, new in self.statuses if old.status == "ok"]

    def slower_than(self, percent: float) -> list[Change]:
        """Those whose whole interval lies above it."""
        return [change for change in self.changes if change.shift.low > 1 + percent / 100]

    def undecided_at(self, percent: float) -> list[Change]:
        return [c for c in self.changes if c.shift.low <= 1 + percent / 100 < c.shift.high]

    def fails(self, percent: float) -> bool:
        return bool(self.slower_than(percent) or self.broken or not self.changes)


def compare(old: Run, new: Run) -> Comparison:
    before, after = _by_key(old), _by_key(new)
    pairs = [(before[key], row) for key, row in after.items() if key in before]
    timed = [(a, b) for a, b in pairs if a.status == b.status == "ok"]
    changes = []
    for case in grouped(timed, lambda pair: _key(pair[0], "backend")).values():
        steady = {a.backend: (a, b) for a, b in case if _is_control(_code(old, a), _code(new, b))}
        for a, b in case:
            peers = {name: pair for name, pair in steady.items() if name != a.backend}
            alike = _hardware(old, a) == _hardware(new, b)
            shift = drift.shift((a, b), peers, len(timed), a.backend in steady, alike)
            changes.append(Change(a, b, shift, alike))
    return Comparison(
        changes,
        [(a, b) for a, b in pairs if a.status != b.status],
        [(a, b) for a, b in timed if _accuracy_changed(a, b)],
        list(_changed_findings(old, new)),
        [row for key, row in before.items() if key not in after],
        [row for key, row in after.items() if key not in before],
        list(environment.differences(facts.pooled(old.environment), facts.pooled(new.environment))),
    )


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


def _host(run: Run, row: Row) -> Mapping[str, Any]:
    """A host that the environment does not name gives no controls."""
    unknown = {"machine": {"cpu": row.host}, "backends": {}}
    return dict(run.environment["hosts"].get(row.host, unknown))


def _code(run: Run, row: Row) -> tuple[str, Any]:
    backend = _host(run, row)["backends"].get(row.backend, {})
    return backend.get("source_hash", ""), backend.get("versions")


def _is_control(old: tuple[str, Any], new: tuple[str, Any]) -> bool:
    return bool(old[0]) and old == new


def _hardware(run: Run, row: Row) -> list[object]:
    machine = _host(run, row)["machine"]
    if row.device != "cpu":
        return [machine.get("gpu", {}).get("name")]
    return [machine.get(fact) for fact in _HARDWARE]


def _accuracy_changed(old: Row | Finding, new: Row | Finding) -> bool:
    least, most = sorted([old.error_units or 0.0, new.error_units or 0.0])
    moved = most >= ERROR_FACTOR * least and most - least >= 1
    return old.grade != new.grade or (moved and old.grade != "wrong")


def _changed_findings(old: Run, new: Run) -> Iterator[tuple[Finding, Finding]]:
    def key(f: Finding) -> Key:
        return f.backend, f.device, f.op, f.direction, f.dtype, f.kind

    before = {key(finding): finding for finding in old.checks.findings}
    for now in new.checks.findings:
        if (was := before.get(key(now))) and (
            was.status != now.status or _accuracy_changed(was, now)
        ):
            yield was, now
