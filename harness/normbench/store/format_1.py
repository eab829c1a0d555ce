"""Reads a folder of format 1, whose records are its CSV files."""

from __future__ import annotations

import csv
import dataclasses
import io
from pathlib import Path
from typing import TypeVar

from normbench.errors import UsageError
from normbench.records.results import SYSTEM, Row
from normbench.store import typed

Record = TypeVar("Record")


def rows(path: Path) -> list[Row]:
    """Format 1 was timed with the allocator as it was, in one process for each backend."""
    return [
        dataclasses.replace(row, allocator=SYSTEM, processes=1) if row.status == "ok" else row
        for row in records(Row, path)
    ]


def records(kind: type[Record], path: Path) -> list[Record]:
    """A spreadsheet may have saved the file again, with its own separator and decimal commas."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        separator = max(",;\t", key=text.partition("\n")[0].count)
        lines = list(csv.DictReader(io.StringIO(text, newline=None), delimiter=separator))
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    texts = {f.name for f in dataclasses.fields(kind) if f.type in ("str", "Grade")}  # type: ignore[arg-type]

    def value(column: str, cell: str) -> str:
        if column in texts:
            return cell.removeprefix("'")
        return cell if separator == "," else cell.replace(",", ".")

    given = [
        {
            c: value(c, cell)
            for c, cell in line.items()
            if c and cell is not None and (cell or c in texts)
        }
        for line in lines
    ]
    return [
        typed.validated(kind, cells, f"{path}, row {number},")
        for number, cells in enumerate(given, 2)
        if any(cells.values())
    ]
