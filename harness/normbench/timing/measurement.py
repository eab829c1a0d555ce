"""What timing one case gives, and the rows of results.csv that follow from it."""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from normbench.cases.inputs import shape_text
from normbench.cases.workloads import Workload
from normbench.records.results import THROUGH_ENGINE, Row
from normbench.timing.statistics import Estimate, ratio, typical


@dataclass(frozen=True)
class Entry:
    """One backend's part."""

    status: str
    detail: str = ""
    grade: str = ""
    units: float | None = None
    first_call_seconds: float | None = None
    extra_bytes: int | None = None
    seconds: list[float] = field(default_factory=list)
    """Per call, for each round."""
    reason: str = ""
    relative_error: float | None = None
    bias: float | None = None
    page_faults: float | None = None
    """Per call, in the median round."""

    def biased(self, steps: float, detail: str) -> Entry:
        """With a rounding bias, which is never tight."""
        if self.status != "ok" or self.reason:
            return replace(self, bias=steps)
        return replace(self, grade="stable", reason="bias", bias=steps, detail=detail)


@dataclass(frozen=True)
class Measurement:
    host: str
    workload: Workload
    baselines: tuple[str, ...]
    """Speed-ups are over the fastest of these that was right."""
    entries: dict[str, Entry]
    copy_seconds: list[float]
    blocks: list[int]
    """How many of the rounds each set of processes ran."""
    allocator: str
    earlier: dict[str, str] = field(default_factory=dict)
    """For each backend that is held against an earlier revision: the name of that."""
    libraries: dict[str, dict[str, str]] = field(default_factory=dict)
    """Fingerprints of the code that each backend has loaded since the host's last case."""
    through_engine: list[str] = field(default_factory=list)
    """The backends whose backward pays for autograd's engine. Their baseline does too."""

    def _ratio(self, top: list[float], bottom: list[float]) -> Estimate:
        return ratio(top, bottom, self.blocks)

    def rows(self) -> list[Row]:
        key: dict[str, Any] = {**asdict(self.workload), "shape": shape_text(self.workload.shape)}
        timed = {name: e.seconds for name, e in self.entries.items() if e.status == "ok"}
        by_speed = sorted(timed, key=lambda name: statistics.median(timed[name]))
        baseline = next((name for name in by_speed if name in self.baselines), "")
        twin = baseline + THROUGH_ENGINE if baseline + THROUGH_ENGINE in timed else baseline
        rivals = [name for name in by_speed if not name.endswith(THROUGH_ENGINE)]
        leaders = [name for name in rivals if self._ratio(timed[name], timed[rivals[0]]).low <= 1]
        rows = []
        for name, entry in self.entries.items():
            row = Row(**key, host=self.host, backend=name, status=entry.status, detail=entry.detail)
            row = replace(row, grade=entry.grade, error_units=entry.units, reason=entry.reason)
            row = replace(row, relative_error=entry.relative_error, bias=entry.bias)
            if name in timed:
                place = "" if name not in leaders else "tie" if len(leaders) > 1 else "fastest"
                own = twin if name in self.through_engine else baseline
                row = replace(self._with_times(row, entry, own), place=place)
            rows.append(row)
        return rows

    def _with_times(self, row: Row, entry: Entry, baseline: str) -> Row:
        own = typical(entry.seconds, self.blocks)
        row = replace(
            row,
            median_us=own.value * 1e6,
            median_low_us=own.low * 1e6,
            median_high_us=own.high * 1e6,
            gb_per_s=self.workload.bytes_moved / own.value / 1e9,
            first_call_ms=entry.first_call_seconds and entry.first_call_seconds * 1e3,
            extra_mb=None if entry.extra_bytes is None else entry.extra_bytes / 1e6,
            rounds=len(entry.seconds),
            noise=math.expm1(own.spread),
            processes=list(itertools.accumulate(self.blocks)).index(len(entry.seconds)) + 1,
            allocator=self.allocator,
            page_faults=entry.page_faults,
        )
        if (old := self.entries.get(self.earlier.get(row.backend, ""))) and old.status == "ok":
            change = self._ratio(entry.seconds, old.seconds)
            row = replace(row, change=change.value, change_low=change.low, change_high=change.high)
        if baseline == row.backend:
            row = replace(row, baseline=baseline, speedup=1.0, speedup_low=1.0, speedup_high=1.0)
        elif baseline:
            gain = self._ratio(self.entries[baseline].seconds, entry.seconds)
            row = replace(row, speedup=gain.value, speedup_low=gain.low, speedup_high=gain.high)
            row = replace(row, baseline=baseline, noise=math.expm1(gain.spread))
        if self.copy_seconds:
            copy, share = (
                typical(self.copy_seconds, self.blocks),
                self._ratio(self.copy_seconds, entry.seconds),
            )
            row = replace(row, copy_low_us=copy.low * 1e6, copy_high_us=copy.high * 1e6)
            row = replace(row, copy_us=copy.value * 1e6, copy_share=share.value)
            row = replace(row, copy_share_low=share.low, copy_share_high=share.high)
        return row
