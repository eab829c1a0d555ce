"""Records as CSV text, for spreadsheets and scripts. Nothing reads it back."""

from __future__ import annotations

import csv
import dataclasses
import io
import math
import re
from collections.abc import Sequence
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r]")


def _cell(column: str, value: Any) -> Any:
    if isinstance(value, str):  # A spreadsheet would run a formula; after a quote it is text.
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, float) and column != "eps" and math.isfinite(value):
        return float(f"{value:.6g}")
    return value


def to_csv(kind: type[Any], records: Sequence[Any], header: bool = True) -> bytes:
    columns, text = [field.name for field in dataclasses.fields(kind)], io.StringIO()
    cells = [[_cell(column, getattr(record, column)) for column in columns] for record in records]
    csv.writer(text).writerows([columns] * header + cells)
    return text.getvalue().encode(errors="backslashreplace")
