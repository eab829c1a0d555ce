"""What each command does. It returns the exit status."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from normbench import api, store
from normbench.api import steps
from normbench.api.result import Result
from normbench.comparison import changes as comparing
from normbench.config.settings import Settings, presets
from normbench.errors import UsageError
from normbench.hosts.host import Host
from normbench.report import changes, markdown, overview, terminal
from normbench.report.backends import listing
from normbench.report.document import Group, Text

_PAGES, _IMAGES = (".html", ".htm"), (".svg", ".png")


def complain(*lines: str) -> None:
    terminal.show([Text(line, "command") for line in lines], stderr=True)


def list_backends(backends: Sequence[str] = ()) -> int:
    setup = replace(steps.set_up(Settings(backends=tuple(backends)), {}), everything=True)
    with contextlib.closing(Host(setup)) as hosts:
        listed = list(listing(hosts.inventories[0]))
    terminal.show([*listed, Group([Text(", ".join(presets()), label="Presets: ")])])
    return 0


def check(**options: Any) -> int:
    return _shown(api.check(**options))


def run(as_markdown: bool = False, **options: Any) -> int:
    if as_markdown and not {"against", "config", "resume"} & set(options):
        raise UsageError("--markdown needs a revision; add --against")
    try:
        return _shown(api.run(**options), as_markdown)
    except KeyboardInterrupt as interruption:
        complain(*getattr(interruption, "__notes__", ()))
        return 130


def model(dtype: str | None = None, **options: Any) -> int:
    return _shown(api.model(dtypes=dtype, **options))


def _shown(result: Result, as_markdown: bool = False) -> int:
    if as_markdown and (found := comparing.against(result.stored)):
        _show_changes(found, result.stored.environment.config.fail_above, True)
    else:
        terminal.show(overview.blocks(result.stored))
    if result.problem:
        raise UsageError(result.problem)
    return result.status


def compare(old: Path, new: Path, percent: float | None = None, as_markdown: bool = False) -> int:
    if percent is not None and not 0 <= percent < math.inf:
        raise UsageError(f"--fail-above takes a percentage of 0 or more; got {percent:g}")
    found = comparing.compare(store.load(old), store.load(new))
    _show_changes(found, percent, as_markdown)
    return 0 if percent is None else found.gate(percent)


def _show_changes(found: comparing.Comparison, percent: float | None, as_markdown: bool) -> None:
    if as_markdown:
        terminal.console().out(markdown.render(*changes.account(found, percent)))
    else:
        terminal.show(changes.verdict_last(found, percent))


def report(folders: Sequence[Path], out: Path | None = None) -> int:
    from normbench.report import page  # Matplotlib is slow to import.

    suffix = out.suffix.lower() if out else ".html"
    if suffix not in _PAGES + _IMAGES:
        raise UsageError(f"--out takes a file that ends in .html, .svg or .png; got {out}")
    runs = [store.load(folder) for folder in folders]
    content = page.page(runs) if suffix in _PAGES else page.bandwidth_plot(runs, suffix[1:])
    path = out or (runs[0].folder if len(runs) == 1 else Path()) / store.REPORT
    try:
        if out:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        else:
            path = _add_beside(path, content)
    except OSError as error:
        remedy = "name another file with --out"
        raise UsageError(f"cannot write {path}: {error.strerror}; {remedy}") from None
    terminal.show([Text(f"Report: {path}", "command")])
    return 0


def _add_beside(first: Path, content: bytes) -> Path:
    """Under the first of report.html, report-2.html and so on that holds nothing else."""
    path, numbers = first, itertools.count(2)
    while True:
        try:
            with path.open("xb") as file:
                file.write(content)
            return path
        except FileExistsError:
            if path.is_file() and path.read_bytes() == content:
                return path
        path = first.with_stem(f"{first.stem}-{next(numbers)}")
