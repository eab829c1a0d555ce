"""The oracle's word on some elements: their right values, and the errors that each grade allows."""

from __future__ import annotations

from dataclasses import dataclass

from normops.arrays import Array


@dataclass(frozen=True)
class Expected:
    """Some rows of one result. dgamma and dbeta count as one row."""

    output: str
    rows: slice
    value: Array
    remainder: Array
    """What the float64 `value` leaves over, or None."""
    unit: Array
    tight: Array
    stable: Array
    """The largest error that an honest kernel makes."""
    from_mean: Array
    """The part of `stable` that allows for rounding the mean."""
    coarse: Array
    """`stable`, plus what it costs to hold sums over rows or a saved mean in 16 bits."""
    may_be_nan: Array = False
    """For each row: whether NaN throughout is right too, because an operand holds infinity."""
    static_scale: Array = None
    """For q, whose other fields are those of y: each row's scale, if that is given."""
    first_column: int = 0
    """A very wide row of y comes in strips, so that the work stays in the cache."""

    @property
    def place(self) -> tuple[slice, slice]:
        return self.rows, slice(self.first_column, self.first_column + self.value.shape[1])


def tight_units(dtype: Array) -> int:
    """The most units of error that the grade `tight` allows."""
    return 1 if dtype.itemsize == 2 else 4
