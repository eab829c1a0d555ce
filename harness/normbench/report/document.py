"""Tables and sentences of plain text. `terminal`, `markdown` and `html` each show them.

A style is a word such as "strong", "aside" or a grade, or several with spaces between.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from normbench.records.summary import grouped

Item = TypeVar("Item")


@dataclass(frozen=True)
class Cell:
    text: str = ""
    style: str = ""
    note: str = ""
    """Follows the text, less prominently."""
    hint: str = ""
    """A page shows it when the cell is pointed at."""


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    """A row may be short. An empty one parts two groups of rows."""
    figures: range = range(0)
    """The columns that are aligned right, and never wrapped."""
    caption: str = ""

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(c) if isinstance(c, str) else c for c in row] for row in self.rows]


@dataclass(frozen=True)
class Text:
    text: str
    style: str = ""
    """With "command" it is never broken, so that it can be pasted."""
    label: str = ""
    """The text wraps beside this."""


@dataclass(frozen=True)
class Image:
    title: str
    svg: bytes


@dataclass(frozen=True)
class Group:
    blocks: Sequence[Block]
    title: str = ""
    style: str = ""
    """With "folded", a page shows only the title until it is clicked."""


Block: TypeAlias = Table | Text | Image | Group


def crossed(
    title: str,
    items: Sequence[Item],
    label: Callable[[Item], Cell],
    column: Callable[[Item], str],
    cell: Callable[[Sequence[Item]], Cell],
) -> Table:
    """The items by a label and a column, with one cell for all that share both."""
    columns, rows = list(grouped(items, column)), []
    for heading, own in grouped(items, label).items():
        cells = grouped(own, column)
        rows.append(
            [heading, *(cell(cells[name]) if name in cells else Cell() for name in columns)]
        )
    return Table(title, ["", *columns], rows, range(1, len(columns) + 1))


def printable(text: str) -> str:
    """Without control codes, which a terminal would obey."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def duration(microseconds: float) -> str:
    for unit, size in [("us", 1), ("ms", 1e3)]:
        if microseconds < 999.5 * size:
            return f"{figure(microseconds / size)} {unit}"
    return f"{figure(microseconds / 1e6)} s"


def figure(value: float) -> str:
    """Three digits, or two decimals."""
    if value < 0.0995:
        return f"{value:.2g}"
    return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"
