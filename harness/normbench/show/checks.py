"""The check matrix, the properties and the failures."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console, RenderableType
from rich.text import Text

from normbench.checking import headlines
from normbench.records import INCOMPLETE, Checks, Difference, Finding, Property
from normbench.show.failures import failure_parts
from normbench.show.grades import LEGEND, bias_text, error_text, notes, shown_cells, units_text, who
from normbench.show.style import COLOURS, hanging, print_notes, table, text
from normbench.show.verdicts import remarks, verdict_text
from normbench.summary import by_operation, dtypes_that_ran, grouped, ran, worst
from normbench.worker.session import backend_traceback

_COLUMNS = 4


def print_checks(console: Console, checks: Checks, excused: bool = True) -> None:
    """`excused` is whether to explain the failures that do not fail the command."""
    matrices = by_operation(checks.findings)
    for name, findings in matrices.items():
        console.print(text(f"\n{name}: grade and worst error in units", "bold"))
        console.print(text(f"over {dtypes_that_ran(findings)}", "dim"))
        properties = [p for p in checks.properties if f"{p.op} {p.direction}" == name]
        for number, matrix in enumerate(_matrices(findings, properties)):
            console.line(min(number, 1))
            console.print(matrix)
    if matrices:
        console.print(text(f"\n{LEGEND}", "dim"))
        print_notes(console, notes(shown_cells(checks.findings)))
    if checks.differences and checks.properties:
        console.print(text("\nHow far backends differ, in units", "bold"))
        console.print(_differences(checks.differences))
    print_failures(console, [f for f in checks.findings if f.fails or excused])


def _matrices(
    findings: Sequence[Finding], properties: Sequence[Property]
) -> Iterator[RenderableType]:
    backends = [name for name, own in grouped(findings, who).items() if any(map(ran, own))]
    for start in range(0, len(backends), _COLUMNS):
        shown = backends[start : start + _COLUMNS]
        matrix = table("kind", *shown)
        for tier, of_tier in grouped(findings, lambda f: f.tier).items():
            if tier != "core":
                matrix.add_row(text(f"{tier}:", "italic"))
            for kind, of_kind in grouped(of_tier, lambda f: f.kind).items():
                cells = grouped(of_kind, who)
                name = "  " * (tier != "core") + kind
                matrix.add_row(name, *(_cell(worst(cells[b])) if b in cells else "" for b in shown))
        observed = grouped(properties, who)
        if observed:
            matrix.add_row(text("properties:", "italic"))
        for name in ("repeatable", "batch_invariant") if observed else ():
            held = [{getattr(p, name) for p in observed.get(backend, ())} for backend in shown]
            answers = ["no" if False in values else "yes" if values else "" for values in held]
            matrix.add_row("  " + name.replace("_", "-"), *answers)
        if observed:
            by_backend = grouped(findings, who)
            matrix.add_row("  rounding bias", *(bias_text(by_backend[name]) for name in shown))
        yield matrix


def _cell(finding: Finding) -> Text:
    word = finding.grade or finding.status
    shown = word.upper() if finding.cause or word == INCOMPLETE else word
    return text(f"{shown:6} {error_text(finding):>5}".rstrip(), COLOURS.get(word, "dim"))


def _differences(differences: Sequence[Difference]) -> RenderableType:
    found = table("backends", "on ordinary input", "on any core kind", right=range(1, 3))
    for pair, own in grouped(differences, lambda d: f"{who(d)} and {d.other}").items():
        plain, core = max(d.ordinary_units for d in own), max(d.core_units for d in own)
        found.add_row(text(pair), units_text(plain), units_text(core))
    return found


def print_failures(console: Console, findings: Sequence[Finding]) -> None:
    for finding in sorted(headlines(findings), key=lambda f: (f.fails, who(f))):
        heading, parts = failure_parts(finding, findings)
        console.print(text(f"\n{heading}", "bold red" if finding.fails else "yellow"))
        for label, content in parts.items():
            if label == "replay":  # Unbroken, so that it can be pasted.
                console.print(text(f"  {label + ':':8}{content}"), soft_wrap=True)
            else:
                console.print(hanging(f"{label + ':':8}", content, 2))


def print_verdicts(console: Console, findings: Sequence[Finding]) -> None:
    for backend, own in grouped(findings, who).items():
        console.print(hanging(f"{backend}: ", verdict_text(own)))
        for remark in remarks(own):
            console.print(hanging("", remark, 2))


def print_tracebacks(console: Console, errors: Mapping[str, Sequence[BaseException]]) -> None:
    for backend, own in errors.items():
        for error in own:
            lines = traceback.format_exception(type(error), error, backend_traceback(error))
            console.print(text(f"\n{backend} raised:", "bold red"))
            console.print(text("".join(lines).rstrip()), soft_wrap=True)
