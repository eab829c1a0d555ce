"""`normbench report`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

from normbench import report, store
from normbench.errors import UsageError
from normbench.show.style import console, text

_PAGES, _IMAGES = (".html", ".htm"), (".svg", ".png")


def write(folders: Sequence[Path], out: Path | None) -> None:
    suffix = out.suffix.lower() if out else ".html"
    if suffix not in _PAGES + _IMAGES:
        raise UsageError(f"--out takes a file that ends in .html, .svg or .png; got {out}")
    runs = [store.load(folder) for folder in folders]
    content = report.page(runs) if suffix in _PAGES else report.bandwidth_plot(runs, suffix[1:])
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
    print_path(path)


def print_path(path: Path) -> None:
    console().print(text(f"Report: {path}"), soft_wrap=True)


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
