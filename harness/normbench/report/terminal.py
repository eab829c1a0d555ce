"""Shows a document with Rich. Text is never read as markup."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from typing import Any

import rich.box
import rich.table
import rich.text
from rich.cells import cell_len
from rich.console import Console

from normbench.report.document import Block, Group, Table, Text, printable

_STYLES = {
    **dict.fromkeys(["tight", "faster", "ready"], "green"),
    **dict.fromkeys(["stable", "unclear", "warning"], "yellow"),
    **dict.fromkeys(["wrong", "crashed", "timeout", "slower", "fails"], "bold red"),
    **dict.fromkeys(["aside", "unsupported", "unavailable", "skipped", "out_of_memory"], "dim"),
    "coarse": "magenta",
    "incomplete": "bold yellow",
    "strong": "bold",
    "subheading": "italic",
}
_GAP = 2
"""Between two columns."""


def console(**options: Any) -> Console:
    return Console(markup=False, emoji=False, highlight=False, force_jupyter=False, **options)


def show(blocks: Iterable[Block], **options: Any) -> None:
    """`options` are those of Rich's Console, such as `stderr`."""
    _print(console(**options), blocks)


def plain(blocks: Iterable[Block]) -> str:
    show(blocks, file=(text := io.StringIO()), color_system=None)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _print(screen: Console, blocks: Iterable[Block]) -> None:
    """An empty line parts each table or group from its neighbours."""
    previous = None
    for block in (b for b in blocks if not isinstance(b, Group) or b.blocks):
        if previous and not (isinstance(block, Text) and isinstance(previous, Text)):
            screen.line()
        previous = block
        if isinstance(block, Text):
            _print_text(screen, block)
        elif isinstance(block, Table):
            for line, style in [(block.title, "strong"), (block.caption, "aside")]:
                _print(screen, [Text(line, style)] * bool(line))
            screen.print(_table(block, screen.width))
        elif isinstance(block, Group):
            _print(screen, [Text(block.title, block.style)] * bool(block.title))
            _print(screen, block.blocks)


def _text(content: str, style: str = "") -> rich.text.Text:
    return rich.text.Text(
        printable(content), " ".join(filter(None, map(_STYLES.get, style.split())))
    )


def _print_text(screen: Console, block: Text) -> None:
    if "command" in block.style or not block.label:
        screen.print(
            _text(block.label + block.text, block.style), soft_wrap="command" in block.style
        )
        return
    if len(block.label) > screen.width // 2:
        screen.print(_text(block.label.rstrip(), block.style), overflow="fold")
        block = Text(block.text, block.style, "  ")
    grid = rich.table.Table.grid()
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(_text(block.label, block.style), _text(block.text, block.style))
    screen.print(grid)


def _table(table: Table, room: int) -> rich.table.Table:
    """Cells fold when they must, so that nothing is cut short."""
    bare = {"show_edge": False, "pad_edge": False, "collapse_padding": True}
    found = rich.table.Table(box=rich.box.SIMPLE_HEAD, **bare)  # type: ignore[arg-type]
    for index, header in enumerate(table.headers):
        right = index in table.figures
        unbroken = right and len(header) < 20
        found.add_column(
            _text(header), justify="right" if right else "left", overflow="fold", no_wrap=unbroken
        )
    for row in table.cells:
        if row:
            found.add_row(*(_text(" ".join(filter(None, [c.text, c.note])), c.style) for c in row))
        else:
            found.add_section()
    _wrap_between_words(found.columns, room)
    return found


def _wrap_between_words(columns: Sequence[rich.table.Column], room: int) -> None:
    """Narrows the cells that have spaces. Rich narrows the widest, and so would split a name."""
    texts = [[str(each) for each in (column.header, *column.cells)] for column in columns]
    widths = [max(map(cell_len, own)) for own in texts]
    spare = [
        0 if column.no_wrap else width - max(map(cell_len, " ".join(own).split()), default=0)
        for column, width, own in zip(columns, widths, texts, strict=True)
    ]
    excess = sum(widths) + _GAP * (len(columns) - 1) - room
    for _ in range(excess if excess <= sum(spare) else 0):
        place = spare.index(max(spare))
        spare[place] -= 1
        columns[place].max_width = widths[place] = widths[place] - 1
