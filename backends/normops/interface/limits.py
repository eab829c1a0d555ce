"""The limits of a kernel that is honest about them."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from normops.errors import UnsupportedError


@dataclass(frozen=True)
class Limits:
    eps: float | None = None
    """The one eps that it computes with."""
    width_multiple: int = 1
    max_width: int | None = None
    max_rows: int | None = None

    def __post_init__(self) -> None:
        if self.eps is not None:
            if not (isinstance(self.eps, numbers.Real) and 0 <= float(self.eps) < math.inf):
                raise ValueError(f"eps must be a finite number of 0 or more, got {self.eps!r}")
            object.__setattr__(self, "eps", float(self.eps))
        for name in ("width_multiple", "max_width", "max_rows"):
            value = getattr(self, name)
            whole = isinstance(value, numbers.Real) and value % 1 == 0 and not value < 1
            if not whole and (value is not None or name == "width_multiple"):
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
            object.__setattr__(self, name, value and int(value))
        if self.max_width and self.max_width < self.width_multiple:
            raise ValueError("max_width must be at least width_multiple")

    def refusal(self, rows: int, width: int) -> str | None:
        """Why a call of that size is not taken."""
        if self.max_width and width > self.max_width:
            return f"takes widths up to {self.max_width}"
        if width % self.width_multiple:
            return f"takes widths that are multiples of {self.width_multiple}"
        if self.max_rows and rows > self.max_rows:
            return f"takes up to {self.max_rows} rows"
        return None

    def require_eps(self, eps: float) -> None:
        if self.eps is not None and eps != self.eps:
            raise UnsupportedError(f"its eps is fixed at {self.eps:g}, and the call has {eps:g}")
