"""What `check`, `run` and `load` return."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from normbench.comparison import verdict
from normbench.records.results import Finding, Row
from normbench.report import overview, terminal
from normbench.store import Run

if TYPE_CHECKING:
    import pandas as pd


class Result:
    """A stored check or run. Printing it shows what the command line does."""

    def __init__(self, stored: Run) -> None:
        self.stored = stored
        self.status, self.problem = verdict.exit_status(stored)
        """The command's exit status, and for status 2 the reason."""

    @property
    def ok(self) -> bool:
        """Whether all that was asked for was done, and nothing failed."""
        return self.status == 0

    @property
    def folder(self) -> Path:
        return self.stored.folder

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        """A row for each timed case and backend, with the columns of results.csv."""
        return _frame(Row, self.stored.rows)

    @functools.cached_property
    def checks(self) -> pd.DataFrame:
        """A row for each backend, operation, dtype and kind, with the columns of checks.csv."""
        return _frame(Finding, self.stored.checks.findings)

    def __repr__(self) -> str:
        return terminal.plain(overview.blocks(self.stored, self.problem))

    def _repr_html_(self) -> str:
        from normbench.report import html

        return html.fragment(overview.blocks(self.stored, self.problem))


def _frame(kind: type[Any], records: Sequence[Any]) -> pd.DataFrame:
    import pandas as pd

    fields = dataclasses.fields(kind)
    frame = pd.DataFrame(list(map(vars, records)), columns=[field.name for field in fields])
    # A column of numbers stays one, even if no row has a value.
    return frame.astype({field.name: float for field in fields if "| None" in str(field.type)})
