"""What stored results must satisfy beyond their types, since people edit and merge them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pydantic

from normbench.errors import UsageError
from normbench.grading import GRADES
from normbench.records import INCOMPLETE, STATUSES, Finding, Row
from normbench.store.environment import Environment

_INTERVALS = (
    ("median_low_us", "median_us", "median_high_us"),
    ("speedup_low", "speedup", "speedup_high"),
    ("copy_low_us", "copy_us", "copy_high_us"),
)


class _Backend(pydantic.BaseModel):
    source_hash: str
    versions: dict[str, str]


class _Machine(pydantic.BaseModel):
    gpu: dict[str, Any] = {}


class _Host(pydantic.BaseModel):
    machine: _Machine
    backends: dict[str, _Backend]


class _Environment(pydantic.BaseModel):
    config: dict[str, Any]
    hosts: dict[str, _Host]


def require_layout(found: Environment, path: Path) -> None:
    try:
        _Environment.model_validate(found)
    except pydantic.ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(f"{path} is damaged: {place} is missing or of the wrong type") from None


def fault(record: object) -> str:
    """What is wrong with a record, or nothing."""
    if not isinstance(record, Row | Finding):
        return ""
    if record.status not in STATUSES + ("skipped", INCOMPLETE) * isinstance(record, Finding):
        return f"{record.status!r} is not a status"
    if record.grade not in ("", *GRADES):
        return f"{record.grade!r} is not a grade"
    return _timing_fault(record) if isinstance(record, Row) and record.status == "ok" else ""


def _timing_fault(row: Row) -> str:
    if not all(map(_is_positive, [row.median_low_us, row.median_us, row.median_high_us])):
        times = row.median_us, row.median_low_us, row.median_high_us
        return f"an ok row needs times above zero; got {times}"
    for columns in _INTERVALS:
        values = [getattr(row, column) for column in columns]
        if values != [None] * 3 and not all(map(_is_positive, values)):
            return f"{', '.join(columns)} must all be above zero; got {values}"
    if not _is_positive(row.gb_per_s):
        return f"an ok row needs a gb_per_s above zero; got {row.gb_per_s}"
    return ""


def _is_positive(value: float | None) -> bool:
    return value is not None and 0 < value < float("inf")
