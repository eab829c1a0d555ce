"""Shows a verdict with its tables as Markdown that fits a comment on a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from normbench.report.document import Table, Text, printable

LIMIT = 60_000
"""Characters. GitHub refuses a comment of more than 65,536."""


def render(verdict: Text, notes: Sequence[Text], tables: Sequence[Table]) -> str:
    lines = [f"**{escaped(verdict.text)}**"]
    for note in notes:
        lines += ["", escaped(note.text)]
    room = LIMIT - sum(len(line) + 1 for line in lines)
    for line in (line for table in tables for line in _lines(table)):
        if (room := room - len(line) - 1) < 0:
            lines += ["", "The rest is left out for length. The terminal form has it all."]
            break
        lines.append(line)
    return "\n".join(lines)


def _lines(table: Table) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    rules = ["--:" if i in table.figures else "---" for i in range(len(table.headers))]
    yield f"\n#### {escaped(table.title)}\n\n{line(table.headers)}\n|{'|'.join(rules)}|"
    yield from (line([f"{cell.text} {cell.note}" for cell in row]) for row in table.cells if row)


def escaped(content: str) -> str:
    """On one line, with no markup, HTML, mathematics, link, emoji or mention left in it."""
    flat = " ".join(printable(content).split())
    # GitHub finds mentions, emoji and bare links after it has undone backslashes.
    flat = re.sub(r"(?<=[@#])(?=\w)|(?<=:)(?=//|[\w+-]+:)|(?<=www)(?=\.)", "\u2060", flat)
    flat = re.sub(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", flat)
    return flat.replace("\u2060", "&#8288;")
