"""The tables of a run, and its closing summary."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.text import Text

from normbench.records import FAILED, Row
from normbench.show.grades import grade_text, notes
from normbench.show.style import COLOURS, duration, figure, hanging, print_notes, table, text
from normbench.summary import (
    Standing,
    baseline_text,
    conditions,
    contested,
    grouped,
    is_noisy,
    operation,
    unequal_terms,
    verdicts,
)

_MARKS = {"fastest": "* ", "tie": "= ", "": "  "}
_LEGEND = (
    "* fastest; = tied for fastest; ~ noisy. Brackets hold the 95% interval. "
    "copy: the share of a plain copy's speed. accuracy: grade and worst error in units."
)


def print_timings(console: Console, rows: Sequence[Row]) -> None:
    present = [row for row in rows if row.status != "unavailable"]
    several_hosts = len({row.host for row in rows}) > 1

    def title(row: Row) -> str:
        host = f" on {row.host}" if several_hosts else ""
        return f"{operation(row)}, {row.dtype} ({conditions(row)}){host}"

    for heading, group in grouped(present, title).items():
        console.print(text(f"\n{heading}", "bold"))
        console.print(_cases(group))
    if present:
        console.print(text(f"\n{_LEGEND}", "dim"))
        print_notes(console, notes(present))


def _cases(rows: Sequence[Row]) -> RenderableType:
    baselines = {row.baseline for row in rows if row.baseline}
    against = "vs best baseline" if baselines else "speed-up"
    against = f"vs {baselines.pop()}" if len(baselines) == 1 else against
    found = table(
        "shape", "  backend", "time", against, "GB/s", "copy", "accuracy", right=range(2, 6)
    )
    for column in found.columns[2:]:
        column.no_wrap = True
    for case in grouped(rows, lambda row: row.case).values():
        if case[0].name:
            labels = [
                text(case[0].shape),
                *(text(word, "dim") for word in case[0].name.split(None, 1)),
            ]
        else:
            labels = [text(case[0].shape)]
        for index in range(max(len(case), len(labels))):
            cells = _cells(case[index]) if index < len(case) else []
            found.add_row(labels[index] if index < len(labels) else "", *cells)
        found.add_section()
    return found


def _cells(row: Row) -> list[Text | str]:
    name = text(_MARKS[row.place] + row.backend, "bold" if row.place else "")
    accuracy = text(grade_text(row) if row.grade else "", COLOURS.get(row.grade, ""))
    if row.median_us is None:
        return [name, "", text(row.status, COLOURS.get(row.status, "dim")), "", "", accuracy]
    gain = "baseline" if row.baseline == row.backend else ""
    if not gain and row.speedup and row.speedup_low and row.speedup_high:
        gain = f"{figure(row.speedup)}x ({figure(row.speedup_low)}-{figure(row.speedup_high)})"
    share = f"{row.copy_share:.0%}" if row.copy_share else ""
    time = "~" * is_noisy(row) + duration(row.median_us)
    return [name, time, gain, figure(row.gb_per_s or 0.0), share, accuracy]


def print_summary(console: Console, rows: Sequence[Row]) -> None:
    timed = [row for row in rows if row.status == "ok"]
    for how, group in grouped(timed, conditions).items():
        if any(row.speedup and row.backend != row.baseline for row in group):
            console.print(text(f"\nSpeed-up over {baseline_text(group)} ({how})", "bold"))
            console.print(text("geometric mean, and the lowest in brackets", "dim"))
            console.print(_standings(group))
    if timed:
        console.print(text("\nCosts, at their highest", "bold"))
        console.print(_costs(timed))
    console.print()
    for (backend, status), own in grouped(rows, lambda row: (row.backend, row.status)).items():
        if status != "ok":
            first, count = own[0], f"{len(own)} case{'s' * (len(own) > 1)}"
            where = f"On {first.dtype} {first.shape}: " if status in FAILED else ""
            console.print(hanging(f"{backend}: ", f"{status} in {count}. {where}{first.detail}"))
    if noisy := [row for row in timed if is_noisy(row)]:
        most = max(row.noise or 0.0 for row in noisy)
        remedy = "Stop other programs, or allow more rounds with --budget."
        console.print(
            text(
                f"{len(noisy)} of {len(timed)} results are noisy, by up to {most:.0%}. {remedy}",
                "yellow",
            )
        )
    for sentence in unequal_terms(rows):
        console.print(text(sentence, "yellow"))
    for sentence in verdicts(rows):
        console.print(text(sentence, "bold"))


def _standings(rows: Sequence[Row]) -> RenderableType:
    dtypes = list(dict.fromkeys(row.dtype for row in rows))
    sections = grouped(rows, operation)
    found = table("backend", *dtypes, "fastest", right=range(1, len(dtypes) + 2))
    for heading, section in sections.items():
        if len(sections) > 1:
            found.add_row(text(heading, "italic"))
        for backend, own in grouped(section, lambda row: row.backend).items():
            each = [Standing.of([row for row in own if row.dtype == dtype]) for dtype in dtypes]
            gains = [
                f"{figure(s.speedup)}x ({figure(s.lowest)})" if s.speedup and s.lowest else ""
                for s in each
            ]
            name = "  " * (len(sections) > 1) + backend
            places = [row.place for row in contested(section) if row.backend == backend]
            wins = f"{places.count('fastest')}/{len(places)}" if places else ""
            found.add_row(text(name), *gains, wins)
    return found


def _costs(rows: Sequence[Row]) -> RenderableType:
    found = table("backend", "device", "first call", "extra memory", right=range(2, 4))
    for (backend, device), own in grouped(rows, lambda row: (row.backend, row.device)).items():
        first = max(row.first_call_ms or 0.0 for row in own)
        extra = [row.extra_mb for row in own if row.extra_mb is not None]
        found.add_row(
            text(backend), device, duration(first * 1e3), f"{max(extra):.1f} MB" if extra else ""
        )
    return found
