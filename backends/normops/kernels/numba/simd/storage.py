"""How each variant reads and writes memory."""

from __future__ import annotations

from collections.abc import Callable

from normops.kernels.numba.job import Variant
from normops.kernels.numba.simd.rows import Row, Storage, row_maker
from normops.kernels.numba.simd.vectors import Format


def row_makers(variant: Variant) -> tuple[Callable[..., Row], ...]:
    """The kinds of row for the data, for the residual stream, and for arrays like gamma."""
    dtypes = variant.dtype, variant.stream_dtype, variant.parameter_dtype
    paired = variant.dtype == variant.stream_dtype == "bfloat16" and variant.bits == 32
    paired &= not variant.across
    form = Format(variant.bits, variant.lanes, paired, variant.across, variant.short)
    mixed = len(set(dtypes)) > 1
    data, stream = (Storage(dtype, form, exactly=mixed) for dtype in dtypes[:2])
    return row_maker(data), row_maker(stream), row_maker(Storage(variant.parameter_dtype, form))
