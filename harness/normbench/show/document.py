"""Headed tables and sentences of plain text, printed for a terminal or as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console

from normbench.show.style import table, text

MARKDOWN_LIMIT = 60_000
"""Characters. GitHub refuses a comment of more than 65,536."""


@dataclass(frozen=True)
class Section:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: range = range(0)
    """The columns that are aligned right."""


@dataclass(frozen=True)
class Document:
    sections: Sequence[Section]
    notes: Sequence[str]
    verdict: str


def print_document(console: Console, document: Document, colours: Mapping[str, str]) -> None:
    """The verdict comes last, where the eye rests. `colours` styles the cells that it names."""
    for section in document.sections:
        found = table(*section.headers, right=section.figures)
        for index in section.figures:
            found.columns[index].no_wrap = True
        for row in section.rows:
            found.add_row(*(text(cell, colours.get(cell, "")) for cell in row))
        console.print(text(section.title, "bold"), found, "")
    for note in document.notes:
        console.print(text(note))
    console.print(text(document.verdict, "bold"))


def markdown(document: Document) -> str:
    """The verdict comes first, and the whole fits a comment on a pull request."""
    lines = [f"**{escaped(document.verdict)}**"]
    for note in document.notes:
        lines += ["", escaped(note)]
    room = MARKDOWN_LIMIT - sum(len(line) + 1 for line in lines)
    for line in (line for section in document.sections for line in _table(section)):
        if (room := room - len(line) - 1) < 0:
            lines += ["", "The rest is left out for length. The terminal form has it all."]
            break
        lines.append(line)
    return "\n".join(lines)


def _table(section: Section) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    rules = ["--:" if i in section.figures else "---" for i in range(len(section.headers))]
    yield f"\n#### {escaped(section.title)}\n\n{line(section.headers)}\n|{'|'.join(rules)}|"
    yield from map(line, section.rows)


def escaped(content: str) -> str:
    """On one line, with no markup, HTML, mathematics, link, emoji or mention left in it."""
    flat = " ".join(text(content).plain.split())
    # GitHub finds mentions, emoji and bare links after it has undone backslashes.
    flat = re.sub(r"(?<=[@#])(?=\w)|(?<=:)(?=//|[\w+-]+:)|(?<=www)(?=\.)", "\u2060", flat)
    flat = re.sub(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", flat)
    return flat.replace("\u2060", "&#8288;")
