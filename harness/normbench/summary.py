"""Sums up rows and findings, for the terminal and the report alike. Pure functions."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from normbench.grading import GRADES
from normbench.records import FAILED, Finding, Row, Subject

NOISY = 0.10
"""A row is flagged if its rounds leave the ratio this uncertain."""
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
    return f"{row.device}{threads}, {row.mode}"


def operation(row: Row) -> str:
    plain = row.layout == "contiguous", row.input == "normal"
    extras = [text for text, usual in zip((row.layout, row.input), plain, strict=True) if not usual]
    return ", ".join([f"{row.op} {row.direction.replace('both', 'forward+backward')}", *extras])


def subject(row: Row) -> Subject:
    return Subject(row.backend, row.device, row.op, row.direction, row.dtype)


def is_noisy(row: Row) -> bool:
    return (row.noise or 0.0) > NOISY


@dataclass(frozen=True)
class Standing:
    """One backend over some cases."""

    timed: int
    wins: int
    ties: int
    speedup: float | None
    """The geometric mean."""
    lowest: float | None

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Standing:
        gains, places = [r.speedup for r in rows if r.speedup], [row.place for row in rows]
        mean = statistics.geometric_mean(gains) if gains else None
        timed = sum(row.status == "ok" for row in rows)
        return cls(
            timed, places.count("fastest"), places.count("tie"), mean, min(gains, default=None)
        )


def baseline_text(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(row.baseline for row in rows if row.baseline))
    return f"the fastest of {', '.join(names)}" if len(names) > 1 else "".join(names)


def verdicts(rows: Sequence[Row]) -> list[str]:
    """A sentence on the fastest backend under each of the conditions."""
    sentences = []
    for how, group in grouped(rows, conditions).items():
        standings = {n: Standing.of(own) for n, own in grouped(group, lambda r: r.backend).items()}
        name = max(
            standings,
            key=lambda n: (standings[n].wins + standings[n].ties, standings[n].speedup or 0),
        )
        best, cases = standings[name], len({row.case for row in group if row.status == "ok"})
        if not cases:
            continue
        place = "is fastest" if best.wins else "ties for fastest"
        text = f"{name} {place} in {best.wins or best.ties} of {counted(cases, 'case')}"
        text += f" and tied in {best.ties}" * bool(best.wins and best.ties)
        if sum(standing.timed > 0 for standing in standings.values()) == 1:
            text = f"only {name} was timed"
        elif best.speedup and baseline_text(group) != name:
            text += f": {best.speedup:.2f}x {baseline_text(group)} by geometric mean"
        sentences.append(f"On {how}, {text}.")
    return sentences


def worst(findings: Sequence[Finding]) -> Finding:
    """The one that a cell of the check matrix shows."""

    def rank(finding: Finding) -> tuple[bool, int, float]:
        grade = GRADES.index(finding.grade) if finding.grade else -1
        return finding.status in FAILED, grade, finding.error_units or 0.0

    return max(findings, key=rank)


def check_verdict(findings: Sequence[Finding]) -> str:
    """On one backend's findings."""
    cases = sum(finding.cases for finding in findings)
    failing = list(dict.fromkeys(f.kind for f in findings if f.fails))
    excused = list(dict.fromkeys(f.kind for f in findings if f.cause and not f.fails))
    if failing:
        return f"FAILS on {', '.join(failing)}"
    if not cases:
        return f"no case was checked: {findings[0].detail}"
    if excused:
        return f"passes the core kinds; wrong on the extreme {', '.join(excused)}"
    tight = all(finding.grade == "tight" for finding in findings if finding.grade)
    return f"{'tight' if tight else 'tight or stable'} on {cases:,} case{'s' * (cases > 1)}"
