"""One self-contained HTML page on one run or several."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import jinja2

from normbench import comparison
from normbench.checking import headlines
from normbench.errors import UsageError
from normbench.records import FAILED, INCOMPLETE
from normbench.report import accuracy, bandwidth, drawing, grids, sources
from normbench.show import changes
from normbench.show.document import Document
from normbench.show.failures import failure_parts
from normbench.show.grades import LEGEND, notes, shown_cells, who
from normbench.show.style import text
from normbench.show.verdicts import remarks, verdict_text
from normbench.store import Run, facts
from normbench.summary import counted, grouped, is_noisy, subject, unequal_terms, verdicts


def page(runs: Sequence[Run]) -> bytes:
    named = sources.named(runs)
    timed, colours = sources.timed(named), drawing.colours(runs)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_control_codes,
    )
    content = templates.get_template("page.html").render(
        runs=[_account(name, run) for name, run in named.items()],
        legend=LEGEND,
        comparisons=_comparisons(named),
        bandwidth=_images(bandwidth.panels(timed, colours)),
        heat_maps=grids.heat_maps(timed),
        accuracy=_images(accuracy.panels(timed, colours)),
        environment=grids.environment(named),
    )
    return content.encode()


def bandwidth_plot(runs: Sequence[Run], kind: str) -> bytes:
    """The page's bandwidth panels as one image. `kind` is "svg" or "png"."""
    panels = bandwidth.panels(sources.timed(sources.named(runs)), drawing.colours(runs))
    if not panels:
        raise UsageError("no case was timed, so there is no bandwidth to plot")
    return drawing.image(panels, kind)


def _without_control_codes(value: object) -> object:
    return text(value).plain if type(value) is str else value


def _images(panels: Sequence[drawing.Panel]) -> list[tuple[str, str]]:
    """Each is an image of its own, so that they can stack on a narrow screen."""
    return [(p.title, base64.b64encode(drawing.image([p], "svg")).decode()) for p in panels]


def _account(name: str, run: Run) -> dict[str, Any]:
    findings = run.checks.findings
    failures = [finding for finding in findings if finding.cause]
    timed = [row for row in run.rows if row.status == "ok"]
    return {
        "name": name,
        "machine": sources.machine_text(facts.pooled(run.environment)),
        "failed": any(f.fails for f in findings) or any(row.status in FAILED for row in run.rows),
        "speed": verdicts(run.rows)
        or ["No case was timed."] * (run.environment["command"] == "run"),
        "noisy": sum(map(is_noisy, timed)),
        "timed": len(timed),
        "untimed": _untimed(run),
        "checks": [
            (
                backend,
                ". ".join([verdict_text(own).rstrip("."), " ".join(remarks(own))]).rstrip(". "),
                any(finding.fails or finding.status == INCOMPLETE for finding in own),
            )
            for backend, own in grouped(findings, who).items()
        ],
        "row_notes": [*unequal_terms(run.rows), *notes(run.rows)],
        "notes": list(notes(shown_cells(findings))),
        "matrices": grids.check_matrices(run.checks),
        "failures": [
            (finding.fails, *failure_parts(finding, failures))
            for finding in sorted(headlines(failures), key=lambda finding: not finding.fails)
        ],
    }


def _untimed(run: Run) -> list[tuple[str, str, bool]]:
    groups = grouped(run.rows, lambda row: (who(subject(row)), row.status))
    return [
        (backend, f"{status} in {counted(len(own), 'case')}: {own[0].detail}", status in FAILED)
        for (backend, status), own in groups.items()
        if status != "ok"
    ]


def _comparisons(named: dict[str, Run]) -> list[tuple[str, Document]]:
    """Each run against its earlier revision, if any, and each timed run against the first."""
    revised = [
        (
            f"{name} against {found.revision}",
            changes.document(found, run.environment["config"].get("fail_above")),
        )
        for name, run in named.items()
        if (found := comparison.against(run))
    ]
    runs = [(name, run) for name, run in named.items() if run.rows]
    return revised + [
        (
            f"{name} against {runs[0][0]}",
            changes.document(comparison.compare(runs[0][1], run), None),
        )
        for name, run in runs[1:]
    ]
