"""A progress bar on stderr. It has no thread of its own, which would disturb the timing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from normbench.report.terminal import console


@contextlib.contextmanager
def bar(title: str, total: int, hidden: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives a function to call for each step, with the step's name."""
    screen, drawn = console(stderr=True), 0.0
    step = TextColumn("{task.fields[step]}", markup=False, style="dim")
    columns = TextColumn(title), BarColumn(16), MofNCompleteColumn(), TimeElapsedColumn(), step
    disabled = hidden or not screen.file.isatty()  # Rich takes a notebook for a terminal.
    with Progress(
        *columns, console=screen, auto_refresh=False, transient=True, disable=disabled
    ) as progress:
        task = progress.add_task(title, total=total, step="")

        def advance(name: str) -> None:
            nonlocal drawn
            due = time.monotonic() - drawn > 0.05
            drawn = time.monotonic() if due else drawn
            progress.update(task, advance=1, step=name[:42], refresh=due)

        yield advance
