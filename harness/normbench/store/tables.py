"""Records to CSV text and back, through pandas."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pydantic

from normbench.errors import UsageError

Record = TypeVar("Record")
_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r]")


def _cell(column: str, value: Any) -> Any:
    if isinstance(value, str):  # A spreadsheet would run a formula; after a quote it is text.
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, float) and column != "eps" and math.isfinite(value):
        return float(f"{value:.6g}")
    return value


def to_text(kind: type[Any], records: Sequence[Any], header: bool = True) -> str:
    columns = [field.name for field in dataclasses.fields(kind)]
    cells = [[_cell(column, getattr(record, column)) for column in columns] for record in records]
    frame = pd.DataFrame(cells, columns=columns, dtype=object)
    return frame.to_csv(index=False, header=header, lineterminator="\r\n")


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def read(kind: type[Record], path: Path) -> list[Record]:
    """The records in a file, which a spreadsheet may have saved again."""
    try:
        frame = pd.read_csv(path, dtype=str, na_filter=False, encoding="utf-8-sig", index_col=False)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path} as comma-separated values: {error}") from None
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    if missing := [field.name for field in fields if field.name not in frame.columns]:
        if len(frame.columns) == 1:
            raise UsageError(
                f"{path} is not separated by commas; save it with commas and decimal points"
            )
        raise UsageError(f"{path} lacks the columns {', '.join(missing)}")
    records = []
    for line, cells in enumerate(frame.to_dict("records"), 2):
        given = {str(column): text.removeprefix("'") for column, text in cells.items() if text}
        blank = {field.name: "" for field in fields if field.type == "str"}
        try:
            records += [_adapter(kind).validate_python(blank | given)] if given else []
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            column = str(problem["loc"][0])
            raise UsageError(
                f"{path}, row {line}, column {column}: {problem['msg']}; got {given.get(column, '')!r}"
            ) from None
    return records
