"""One self-contained HTML page on one run or several."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from normbench.comparison.changes import against, compare
from normbench.errors import UsageError
from normbench.records.results import FAILED
from normbench.report import changes, checks, heat_maps, html, models, sources, timings, tuning
from normbench.report.document import Block, Cell, Group, Image, Table, Text
from normbench.report.failures import failures
from normbench.report.grades import notes
from normbench.report.plots import accuracy, bandwidth, drawing
from normbench.report.verdicts import verdicts
from normbench.store import Run

_INTRODUCTIONS = {
    "Bandwidth against size": "Higher is better. The copy limit is the fastest plain copy of as "
    "many bytes, timed in the same rounds. A dot is a case; a line follows the geometric mean of "
    "cases of like size.",
    "Speed-up": "Blue is faster than the baseline, and orange slower. Bold marks the fastest of a "
    "case, or those tied for it; ~ marks a noisy time. Point at a case for its 95% interval.",
    "Speed against accuracy": "Top left is best. The error is the worst on the timed cases and on "
    "the core checks that were run; one unit is the dtype's epsilon at the result's scale. A "
    "hollow marker was wrong on one of them.",
}


def page(runs: Sequence[Run]) -> bytes:
    every = sources.named(runs)
    named = {name: run for name, run in every.items() if not run.model}
    timed, colours = sources.timed(named), drawing.colours(runs)
    chapters: dict[str, list[Block]] = {
        "Verdict": [*(_verdict(name, run) for name, run in every.items()), *_comparisons(every)],
        **{
            f"{title} ({name})" if len(every) > 1 else title: own
            for name, run in every.items()
            for title, own in (models.chapters(run) if run.model else {}).items()
        },
        "Bandwidth against size": _plots(bandwidth.panels(timed, colours)),
        "Speed-up": [block for source in timed for block in heat_maps.heat_maps(source)],
        "Tuning": [table for run in runs for table in tuning.tables(run.rows)],
        "Speed against accuracy": _plots(accuracy.panels(timed, colours)),
        "Checks": [block for name in named for block in _checks(name, named)],
        "Environment": [_environment(every)],
    }
    for title, introduction in _INTRODUCTIONS.items() if timed else ():
        chapters[title].insert(0, Text(introduction, "aside"))
    blocks = [Group(own, title, "chapter") for title, own in chapters.items()]
    return html.whole(f"normbench: {', '.join(every)}", blocks).encode()


def bandwidth_plot(runs: Sequence[Run], kind: str) -> bytes:
    """The page's bandwidth panels as one image. `kind` is "svg" or "png"."""
    panels = bandwidth.panels(sources.timed(sources.named(runs)), drawing.colours(runs))
    if not panels:
        raise UsageError("no case was timed, so there is no bandwidth to plot")
    return drawing.image(panels, kind)


def _plots(panels: Sequence[drawing.Panel]) -> list[Block]:
    """Each is an image of its own, so that they can stack on a narrow screen."""
    images = [Image(panel.title, drawing.image([panel], "svg")) for panel in panels]
    return [Group(images, style="plots")] if images else []


def _verdict(name: str, run: Run) -> Group:
    findings = run.checks.findings
    failed = any(f.fails for f in findings) or any(row.status in FAILED for row in run.rows)
    untimed = run.environment.command == "run" and not any(row.status == "ok" for row in run.rows)
    origin = Text(f"{name}: {sources.machine_text(run.environment.facts())}", "aside")
    if run.model:
        own = [origin, Text(run.model.name, "strong"), *models.verdict(run)]
        return Group(own, style="verdict" + " failed" * failed)
    blocks = [
        origin,
        *[Text("A backend was wrong, crashed or timed out.", "strong fails")] * failed,
        *[Text("No case was timed.", "strong")] * untimed,
        *timings.winners(run.rows),
        *tuning.best_choices(run.rows),
        *verdicts(findings, run.checks.notes),
        *timings.caveats(run.rows),
        *notes(run.rows),
    ]
    return Group(blocks, style="verdict" + " failed" * failed)


def _comparisons(named: Mapping[str, Run]) -> Iterator[Group]:
    """Each run against its earlier revision, if any, and each timed run against the first."""
    timed = [name for name, run in named.items() if run.rows]
    found = [
        (f"{name} against {own.revision}", own, run.environment.config.fail_above)
        for name, run in named.items()
        if (own := against(run))
    ]
    found += [
        (f"{n} against {timed[0]}", compare(named[timed[0]], named[n]), None) for n in timed[1:]
    ]
    for title, comparison, percent in found:
        verdict, remarks, tables = changes.account(comparison, percent)
        details = Group([*remarks, *tables], "What changed", "folded")
        yield Group([Text(title, "aside"), verdict, details], style="verdict")


def _checks(name: str, named: Mapping[str, Run]) -> list[Block]:
    found = named[name].checks
    heading = [Text(name, "strong")] * (len(named) > 1 and bool(found.findings))
    return [*heading, *checks.for_a_page(found), *failures(found.findings, gravest_first=True)]


def _environment(runs: Mapping[str, Run]) -> Table:
    """A column for each host of each run. The facts that differ stand out."""
    columns = {
        f"{name} on {host}" if len(run.environment.hosts) > 1 else name: (
            {"started": run.environment.started, "host": host}
            | record.facts()
            | run.environment.common_facts()
        )
        for name, run in runs.items()
        for host, record in run.environment.hosts.items()
    }
    rows = []
    for fact in dict.fromkeys(fact for known in columns.values() for fact in known):
        values = [known.get(fact, "") for known in columns.values()]
        style = "differs" * (len(set(values)) > 1 and fact != "started")
        rows.append([Cell(fact), *(Cell(value, style) for value in values)])
    return Table("", ["", *columns], rows)
