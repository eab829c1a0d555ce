"""What `--param` found: the best choice for each case, and the best one for all of them."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from normbench.records.results import Row
from normbench.records.summary import conditions, counted, grouped, operation
from normbench.records.tuned_names import untuned, values_text
from normbench.report.document import Table, Text, duration


@dataclass(frozen=True)
class _Tuning:
    """One backend's choices, under one set of conditions."""

    title: str
    cases: list[list[Row]]
    """The timed rows of each case, the fastest first."""
    losses: dict[str, list[float]]
    """For each choice that was timed in every case: its time over the best one's, in each."""

    @property
    def single(self) -> str:
        means = {name: statistics.geometric_mean(own) for name, own in self.losses.items()}
        return min(means, key=means.__getitem__, default="")


def _tunings(rows: Sequence[Row]) -> Iterator[_Tuning]:
    timed = [row for row in rows if row.median_us and values_text(row.backend)]
    for (name, how), own in grouped(timed, lambda r: (untuned(r.backend), conditions(r))).items():
        cases = [sorted(case, key=_time) for case in grouped(own, lambda row: row.case).values()]
        pairs = [(row.backend, _time(row) / _time(case[0])) for case in cases for row in case]
        losses = {
            choice: [loss for _, loss in found]
            for choice, found in grouped(pairs, lambda pair: pair[0]).items()
            if len(found) == len(cases)
        }
        yield _Tuning(f"{name} ({how})", cases, losses)


def _time(row: Row) -> float:
    """Speed-ups are paired by round, so where there are any they order the choices best."""
    return 1 / row.speedup if row.speedup else row.median_us or 0.0


def tables(rows: Sequence[Row]) -> Iterator[Table]:
    for found in _tunings(rows):
        kinds = {(operation(case[0]), case[0].dtype) for case in found.cases}
        lines, losses = [], found.losses.get(found.single)
        for number, (best, *others) in enumerate(found.cases):
            what = f" {best.dtype} {operation(best)}" * (len(kinds) > 1)
            close = sum(_overlaps(best, other) for other in others)
            choice = values_text(best.backend) + f" ({close} more as fast)" * bool(close)
            loss = f"{losses[number] - 1:.0%}" if losses else ""
            lines.append([best.shape + what, choice, duration(best.median_us or 0.0), loss])
        single = f"{values_text(found.single)} loses" if losses else ""
        yield Table(f"Tuning {found.title}", ["shape", "best", "time", single], lines, range(2, 4))


def _overlaps(best: Row, other: Row) -> bool:
    """Whether their intervals meet."""
    if best.speedup_low and other.speedup_high:
        return other.speedup_high >= best.speedup_low
    return (other.median_low_us or 0.0) <= (best.median_high_us or 0.0)


def best_choices(rows: Sequence[Row]) -> Iterator[Text]:
    for found in _tunings(rows):
        if not (losses := found.losses.get(found.single)):
            yield Text(f"No one choice for {found.title} was timed in every case.", "strong")
            continue
        mean, worst = statistics.geometric_mean(losses) - 1, max(losses) - 1
        text = f"The best single choice for {found.title} is {values_text(found.single)}"
        loses = f"Over {counted(len(losses), 'case')} it loses {mean:.1%} to the best for each"
        yield Text(
            f"{text}. {loses}, and {worst:.0%} at worst." if len(losses) > 1 else f"{text}.",
            "strong",
        )
