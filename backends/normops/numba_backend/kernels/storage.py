"""How each variant reads and writes memory."""

from __future__ import annotations

from collections.abc import Callable

from normops.numba_backend.job import Variant
from normops.numba_backend.kernels.rows import Row, Storage, row_maker
from normops.numba_backend.kernels.vectors import Format


def row_makers(variant: Variant) -> tuple[Callable[..., Row], Callable[..., Row]]:
    """The kinds of row for arrays like x, and for arrays like gamma."""
    form = Format(variant.bits, variant.lanes, variant.dtype == "bfloat16" and variant.bits == 32)
    data = Storage(variant.dtype, form, exactly=variant.parameter_dtype != variant.dtype)
    return row_maker(data), row_maker(Storage(variant.parameter_dtype, form))
