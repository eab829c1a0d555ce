"""How each variant reads and writes memory."""

from __future__ import annotations

from collections.abc import Callable

from normops.kernels.numba.job import Variant
from normops.kernels.numba.simd.rows import Row, Storage, row_maker
from normops.kernels.numba.simd.vectors import Format


def _format(variant: Variant) -> Format:
    paired = variant.dtype == variant.stream_dtype == "bfloat16" and variant.bits == 32
    paired &= not variant.across
    return Format(variant.bits, variant.lanes, paired, variant.across, variant.short)


def row_makers(variant: Variant) -> tuple[Callable[..., Row], ...]:
    """The kinds of row for the data, for the residual stream, and for arrays like gamma."""
    dtypes, form = (variant.dtype, variant.stream_dtype, variant.parameter_dtype), _format(variant)
    mixed = len(set(dtypes)) > 1
    data, stream = (Storage(dtype, form, exactly=mixed) for dtype in dtypes[:2])
    return row_maker(data), row_maker(stream), row_maker(Storage(variant.parameter_dtype, form))


def code_maker(variant: Variant) -> Callable[..., Row]:
    """The kind of row for a quantized result."""
    return row_maker(Storage(variant.step, _format(variant)))
