"""Records to CSV text and back, through pandas."""

from __future__ import annotations

import dataclasses
import io
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pydantic

from normbench.errors import UsageError

Record = TypeVar("Record")
_SEPARATORS = {";": "semicolons", "\t": "tabs"}
_SINCE_FORMAT_2 = ("reason", "relative_error", "bias", "declined", "conventions")
"""The columns that a file of format 1 lacks. They read as empty."""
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


def _frame(path: Path) -> pd.DataFrame:
    try:
        content = path.read_bytes().decode("utf-8-sig")
        header = content.partition("\n")[0]
        if "," not in header and (found := [n for c, n in _SEPARATORS.items() if c in header]):
            raise UsageError(
                f"{path} is separated by {found[0]}; save it with commas and decimal points"
            )
        # With the header as a row like any other, a row with too many cells is an error.
        cells = pd.read_csv(io.StringIO(content), dtype=str, na_filter=False, header=None)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        cause = str(error).strip()
        raise UsageError(f"cannot read {path} as comma-separated values: {cause}") from None
    frame = cells.iloc[1:].set_axis(list(cells.iloc[0]), axis="columns").fillna("")
    return frame.loc[:, ~frame.columns.duplicated()]


def read(
    kind: type[Record], path: Path, fault: Callable[[Record], str] = lambda record: ""
) -> list[Record]:
    """The records in a file, which a spreadsheet may have saved again. `fault` objects to one."""
    frame, adapter = _frame(path), pydantic.TypeAdapter(kind)
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    required = [field.name for field in fields if field.name not in _SINCE_FORMAT_2]
    if missing := [name for name in required if name not in frame.columns]:
        raise UsageError(f"{path} lacks the columns {', '.join(missing)}")
    blank = {field.name: "" for field in fields if field.type == "str"}
    records: list[Record] = []
    columns: list[str] = list(frame.columns)
    for line, cells in enumerate(frame.to_numpy().tolist(), 2):
        given = {c: text.removeprefix("'") for c, text in zip(columns, cells, strict=True) if text}
        if not given:
            continue
        try:
            records.append(adapter.validate_python(blank | given))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            column = str(problem["loc"][0])
            cause = f"{problem['msg']}; got {given.get(column, '')!r}"
            raise UsageError(f"{path}, row {line}, column {column}: {cause}") from None
        if cause := fault(records[-1]):
            raise UsageError(f"{path}, row {line}: {cause}")
    return records
