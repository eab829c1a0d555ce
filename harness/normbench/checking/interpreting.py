"""Chooses the cases for a kernel in Triton's interpreter, which takes milliseconds for a row."""

from __future__ import annotations

import math

from normbench.cases.corpus import Case, Kind, variants

SECONDS = 75.0
"""For all the cases of one backend. Loading it and finding the causes of its faults come on top."""
ROWS_OF_A_PROBE = 40
_ROWS, _MOST_ROWS, _MOST_ELEMENTS = 8, 65, 1 << 17
_ABOUT_THE_ROWS = ("row-counts", "many-rows", "tall", "large", "gradient-sums", "narrow-gradients")
_SHARES = 4
"""Kinds differ in size, so one may take this many equal shares of the time that is left."""

TOO_LARGE = "too large or slow for the interpreter"
NOTE = (
    f"Without a GPU it ran in Triton's interpreter, on at most {_MOST_ROWS} rows, and on one "
    "configuration of an autotuned kernel. That leaves out bfloat16, races between programs, the "
    "compiler, the GPU's limits and its approximate arithmetic."
)


class Allowance:
    """One backend's time in the interpreter."""

    def __init__(self, kinds: int) -> None:
        """`kinds` counts each kind once for every operation and dtype."""
        self._kinds, self._left, self._for_this_kind = kinds, SECONDS, 0.0

    def begin_kind(self) -> None:
        """Even with no time left, a kind gets its first case."""
        self._for_this_kind = max(0.0, self._left) * min(0.5, _SHARES / max(1, self._kinds))
        self._kinds -= 1

    def spend(self, seconds: float) -> None:
        self._left -= seconds
        self._for_this_kind -= seconds

    def admitted(self, case: Case, kind: Kind) -> Case | None:
        """The case, or a few of its rows where their number is not its point."""
        if kind.from_file and math.prod(case.shape[:-1]) > _MOST_ROWS:
            case = variants.with_fewer_rows(case, _MOST_ROWS)
        elif not kind.from_file and kind.name not in _ABOUT_THE_ROWS:
            case = (
                variants.with_fewer_rows(case, _ROWS)
                if math.prod(case.shape[:-1]) > _ROWS
                else case
            )
        small = math.prod(case.shape[:-1]) <= _MOST_ROWS and math.prod(case.shape) <= _MOST_ELEMENTS
        return case if (small or kind.from_file) and self._for_this_kind >= 0 else None
