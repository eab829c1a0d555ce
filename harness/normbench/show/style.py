"""What all tables share. Text is never read as markup, and never holds control codes."""

from __future__ import annotations

import re
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

COLOURS = {
    "tight": "green",
    "stable": "yellow",
    "coarse": "magenta",
    "incomplete": "bold yellow",
    "wrong": "bold red",
    "crashed": "bold red",
    "timeout": "bold red",
}


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def text(content: str, style: str = "") -> Text:
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", content), style)


def table(*headers: str, right: range = range(0)) -> Table:
    """Cells fold when they must, so that no figure is cut short."""
    found = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        found.add_column(
            text(header), justify="right" if index in right else "left", overflow="fold"
        )
    return found


def hanging(label: str, content: str, indent: int = 0) -> Table:
    """Text that wraps beside its label."""
    grid = Table.grid()
    grid.add_column(no_wrap=len(label) < 40, overflow="fold")
    grid.add_column(overflow="fold")
    grid.add_row(text(" " * indent + label), text(content))
    return grid


def print_notes(console: Console, notes: Iterable[str]) -> None:
    for note in notes:
        console.print(hanging("- ", note), style="dim")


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
