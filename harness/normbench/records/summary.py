"""Sums up rows and findings, for the terminal and the report alike. Pure functions."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from normbench.records.results import (
    FAILED,
    GRADES,
    INCOMPLETE,
    SYSTEM,
    THROUGH_ENGINE,
    Finding,
    Row,
    Subject,
)
from normbench.records.tuned_names import values_text

NOISY = 0.10
"""A row is flagged if its rounds leave the ratio this uncertain."""
_FAULT_US, _FELT = 1.0, 0.02
"""Page faults are worth a word if, at about this cost each, they are this share of the time."""
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """In order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def conditions(row: Row) -> str:
    """How a row was timed. Times under different conditions are never ranked together."""
    threads = f", {row.threads} thread{'s' * (row.threads > 1)}" if row.device == "cpu" else ""
    mode = "warm" if row.mode == SYSTEM else row.mode
    memory = ", system allocator" * (SYSTEM in (row.mode, row.device == "cpu" and row.allocator))
    return f"{row.device}{threads}, {mode}{memory}"


def operation(row: Row) -> str:
    plain = row.layout == "contiguous", row.input == "normal"
    extras = [text for text, usual in zip((row.layout, row.input), plain, strict=True) if not usual]
    return ", ".join([f"{row.op} {row.direction.replace('both', 'forward+backward')}", *extras])


def who(subject: Subject | Row) -> str:
    """A backend, with its device unless that is the CPU."""
    return subject.backend + ("" if subject.device == "cpu" else f" ({subject.device})")


def short_names(names: Iterable[str], room: int) -> dict[str, str]:
    """For a narrow column: the end of each name that is too long, if that tells it apart."""
    names = list(dict.fromkeys(names))
    found = {name: name for name in names}
    for shorten in (lambda name: name.rpartition(":")[2], values_text):
        short = {name: shorten(name) for name in names}
        for name in (name for name in names if len(found[name]) > room and short[name]):
            if [*short.values(), *names].count(short[name]) == 1:
                found[name] = short[name]
    return found


def bears_on(f: Finding, case: Any) -> bool:
    """Whether a finding is about the kernel that a row, or a case of a sweep, times."""
    alike = (f.device, f.op, f.dtype) == (case.device, case.op, case.dtype)
    return alike and case.direction in (f.direction, "both")


def is_noisy(row: Row) -> bool:
    return (row.noise or 0.0) > NOISY


@dataclass(frozen=True)
class Score:
    """One backend over some cases."""

    timed: int
    speedup: float | None
    """The geometric mean."""
    lowest: float | None

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Score:
        gains = [row.speedup for row in rows if row.speedup]
        mean = statistics.geometric_mean(gains) if gains else None
        timed = sum(row.status == "ok" for row in rows)
        return cls(timed, mean, min(gains, default=None))


def contested(rows: Sequence[Row]) -> list[Row]:
    """The timed rows of the cases that had several runners. Nobody wins a case alone."""
    cases = grouped((row for row in rows if row.status == "ok"), lambda row: row.case)
    return [row for runners in cases.values() if len(runners) > 1 for row in runners]


def baseline_text(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(row.baseline for row in rows if row.baseline))
    names = [n for n in names if not any(n == other + THROUGH_ENGINE for other in names)]
    return f"the fastest of {', '.join(names)}" if len(names) > 1 else "".join(names)


def verdicts(rows: Sequence[Row]) -> list[str]:
    """A sentence on the fastest backend under each of the conditions."""
    timed = grouped((row for row in rows if row.status == "ok"), conditions)
    return [f"On {how}, {_winner(group)}." for how, group in timed.items()]


def _winner(timed: Sequence[Row]) -> str:
    raced = contested(timed)
    if not raced:
        names = list(grouped(timed, lambda row: row.backend))
        return f"only {names[0]} was timed" if len(names) == 1 else "no case had two runners"
    by_backend = grouped(raced, lambda row: row.backend)
    name, own = max(
        by_backend.items(),
        key=lambda item: (
            sum(bool(row.place) for row in item[1]),
            Score.of(item[1]).speedup or 0,
        ),
    )
    wins, ties = map([row.place for row in own].count, ("fastest", "tie"))
    cases, alone = len({row.case for row in raced}), len(timed) - len(raced)
    text = f"{name} {'is fastest' if wins else 'ties for fastest'} in {wins or ties}"
    text += f" of {counted(cases, 'case')}" + f" and tied in {ties}" * bool(wins and ties)
    if (speedup := Score.of(own).speedup) and baseline_text(raced) != name:
        text += f": {speedup:.2f}x {baseline_text(raced)} by geometric mean"
    return text + f"; {counted(alone, 'more case')} had one runner" * bool(alone)


def unequal_terms(rows: Sequence[Row]) -> Iterator[str]:
    """Sentences on the times that include the cost of fresh memory, which others may not pay."""
    timed = [row for row in rows if row.status == "ok" and row.device == "cpu"]
    if any(row.allocator == SYSTEM for row in timed):
        yield (
            "With the system allocator, a backend without a pool pays for page faults. Such times "
            "compare allocators as much as kernels."
        )
    faulting = [
        row for row in timed if (row.page_faults or 0) * _FAULT_US > _FELT * (row.median_us or 0)
    ]
    for backend, own in grouped(faulting, lambda row: row.backend).items():
        most = math.ceil(max(row.page_faults or 0 for row in own))
        despite = ", though freed memory was kept for it" * (own[0].allocator != SYSTEM)
        yield (
            f"{backend} has up to {most:,} page faults a call in {counted(len(own), 'case')}"
            f"{despite}. Its time includes them."
        )


def engine_costs(rows: Sequence[Row]) -> Iterator[str]:
    """A sentence for each baseline that was timed through autograd's engine too."""
    times = {(row.case, row.backend): row.median_us for row in rows if row.median_us}
    paying = (row for row in rows if row.baseline.endswith(THROUGH_ENGINE))
    for twin, own in grouped(paying, lambda row: row.baseline).items():
        plain = twin.removesuffix(THROUGH_ENGINE)
        # The engine's cost is the same at any size, and noise hides it least in the quickest case.
        slower, quicker = min((times[row.case, twin], times[row.case, plain]) for row in own)
        yield (
            f"The backward of {', '.join(grouped(own, lambda row: row.backend))} runs through "
            f"autograd's engine, so its baseline is {twin}, which does too. That adds "
            f"{max(0, slower - quicker):.0f} us to a call of {plain}."
        )


def worst(findings: Sequence[Finding]) -> Finding:
    """The one that a cell of the check matrix shows."""

    return max(findings, key=_gravity)


def _gravity(f: Finding) -> tuple[bool, bool, int, float, float]:
    grade = GRADES.index(f.grade) if f.grade else -1
    errors = f.relative_error or 0.0, f.error_units or 0.0
    return f.status in FAILED, f.status in (INCOMPLETE, "skipped"), grade, *errors


def worst_layers(findings: Sequence[Finding]) -> list[Finding]:
    """Of a model's findings, each contender's three worst."""
    ordered = sorted(findings, key=_gravity, reverse=True)
    by_backend = grouped(ordered, lambda finding: finding.backend)
    return [
        f for backend in grouped(findings, lambda f: f.backend) for f in by_backend[backend][:3]
    ]


def ran(finding: Finding) -> bool:
    """Whether the backend was called on any case of it."""
    return bool(finding.cases) or finding.status in FAILED


def by_operation(findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    """The findings of each operation and direction in which something ran: one matrix each."""
    groups = grouped((f for f in findings if f.op), lambda f: f"{f.op} {f.direction}")
    return {name: own for name, own in groups.items() if any(map(ran, own))}


def dtypes_that_ran(findings: Sequence[Finding]) -> str:
    return ", ".join(dict.fromkeys(finding.dtype for finding in findings if ran(finding)))
