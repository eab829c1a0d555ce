"""The tables of a run, and its closing sentences."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from normbench.records import summary
from normbench.records.results import FAILED, THROUGH_ENGINE, Row
from normbench.records.summary import Score, conditions, counted, grouped, is_noisy, operation, who
from normbench.report.document import Block, Cell, Group, Table, Text, duration, figure
from normbench.report.grades import grade_text, notes

_MARKS = {"fastest": "* ", "tie": "= ", "": "  "}
_NAME_ROOM = 14
"""What 80 columns leave for a backend's name."""
_LEGEND = (
    "* fastest; = tied for fastest; ~ noisy. Brackets hold the 95% interval. "
    "copy: the share of a plain copy's speed. accuracy: grade and worst error in units."
)


def tables(rows: Sequence[Row]) -> Iterator[Block]:
    present = [row for row in rows if row.status != "unavailable"]
    timed = [row for row in rows if row.status == "ok"]
    several_hosts = len({row.host for row in rows}) > 1

    def title(row: Row) -> str:
        return (
            f"{operation(row)}, {row.dtype} ({conditions(row)})" + f" on {row.host}" * several_hosts
        )

    yield from itertools.starmap(_cases, grouped(present, title).items())
    yield Group([Text(_LEGEND, "aside"), *notes(present)] * bool(present))
    for how, group in grouped(timed, conditions).items():
        if any(row.speedup and row.backend != row.baseline for row in group):
            yield _scores(f"Speed-up over {summary.baseline_text(group)} ({how})", group)
    if timed:
        yield _costs(timed)


def _cases(title: str, rows: Sequence[Row]) -> Table:
    baselines = {row.baseline.removesuffix(THROUGH_ENGINE) for row in rows if row.baseline}
    against = "vs best baseline" if baselines else "speed-up"
    short = summary.short_names([*baselines, *(row.backend for row in rows)], _NAME_ROOM)
    against = f"vs {short[baselines.pop()]}" if len(baselines) == 1 else against
    lines: list[list[Cell | str]] = []
    for case in grouped(rows, lambda row: row.case).values():
        labels = [
            Cell(case[0].shape),
            *(Cell(word, "aside") for word in case[0].name.split(None, 1)),
        ]
        pairs = itertools.zip_longest(labels, (_cells(row, short[row.backend]) for row in case))
        lines += [*([label or "", *(cells or ())] for label, cells in pairs), []]
    headers = "shape", "  backend", "time", against, "GB/s", "copy", "accuracy"
    return Table(title, headers, lines, range(2, 7))


def _cells(row: Row, backend: str) -> list[Cell | str]:
    name = Cell(_MARKS[row.place] + backend, "strong" * bool(row.place))
    accuracy = Cell(grade_text(row) if row.grade else "", row.grade)
    if row.median_us is None:
        return [name, "", Cell(row.status, row.status), "", "", accuracy]
    gain = "baseline" if row.baseline == row.backend else ""
    if not gain and row.speedup and row.speedup_low and row.speedup_high:
        gain = f"{figure(row.speedup)}x ({figure(row.speedup_low)}-{figure(row.speedup_high)})"
    share = f"{row.copy_share:.0%}" if row.copy_share else ""
    time = "~" * is_noisy(row) + duration(row.median_us)
    return [name, time, gain, figure(row.gb_per_s or 0.0), share, accuracy]


def _scores(title: str, rows: Sequence[Row]) -> Table:
    dtypes, sections = list(dict.fromkeys(row.dtype for row in rows)), grouped(rows, operation)
    lines: list[list[Cell | str]] = []
    for heading, section in sections.items():
        lines += [[Cell(heading, "subheading")]] * (len(sections) > 1)
        for backend, own in grouped(section, lambda row: row.backend).items():
            each = [Score.of([row for row in own if row.dtype == dtype]) for dtype in dtypes]
            gains = [
                f"{figure(s.speedup)}x ({figure(s.lowest)})" if s.speedup and s.lowest else ""
                for s in each
            ]
            places = [row.place for row in summary.contested(section) if row.backend == backend]
            wins = f"{places.count('fastest')}/{len(places)}" if places else ""
            lines.append(["  " * (len(sections) > 1) + backend, *gains, wins])
    headers, caption = ["backend", *dtypes, "fastest"], "geometric mean, and the lowest in brackets"
    return Table(title, headers, lines, range(1, len(headers)), caption)


def _costs(rows: Sequence[Row]) -> Table:
    lines = []
    for (backend, device), own in grouped(rows, lambda row: (row.backend, row.device)).items():
        first = duration(1e3 * max(row.first_call_ms or 0.0 for row in own))
        extra = [row.extra_mb for row in own if row.extra_mb is not None]
        lines.append([backend, device, first, f"{max(extra):.1f} MB" if extra else ""])
    headers = "backend", "device", "first call", "extra memory"
    return Table("Costs, at their highest", headers, lines, range(2, 4))


def caveats(rows: Sequence[Row]) -> Iterator[Text]:
    """What was not timed, and which times deserve doubt."""
    for (backend, status), own in grouped(rows, lambda row: (who(row), row.status)).items():
        if status != "ok":
            where = f"On {own[0].dtype} {own[0].shape}: " * (status in FAILED)
            text = f"{status} in {counted(len(own), 'case')}. {where}{own[0].detail}"
            yield Text(text, "fails" * (status in FAILED), f"{backend}: ")
    timed = [row for row in rows if row.status == "ok"]
    if noise := [row.noise or 0.0 for row in timed if is_noisy(row)]:
        text = f"{len(noise)} of {len(timed)} results are noisy, by up to {max(noise):.0%}."
        yield Text(f"{text} Stop other programs, or allow more rounds with --budget.", "warning")
    yield from (Text(sentence, "warning") for sentence in summary.unequal_terms(rows))
    yield from map(Text, summary.engine_costs(rows))


def winners(rows: Sequence[Row]) -> list[Text]:
    return [Text(sentence, "strong") for sentence in summary.verdicts(rows)]
