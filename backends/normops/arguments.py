"""Checks a call's arguments. Every error names the argument and what was expected."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from normops import frameworks
from normops.frameworks import Framework
from normops.interface import Backend
from normops.ops import PARAMETERS, Array, Layout, Op


def check_eps(eps: Any) -> float:
    imaginary = isinstance(eps, complex) or "complex" in str(getattr(eps, "dtype", ""))
    if imaginary or isinstance(eps, bool | str | bytes) or not hasattr(eps, "__float__"):
        raise TypeError(f"eps must be a real number, got {eps!r}")
    if frameworks.of(eps).tracks_gradient(eps):
        raise ValueError("eps must not require a gradient")
    if getattr(eps, "ndim", 0) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be one finite number, zero or more, got {eps!r}")
    return float(eps)


def check_ndims(ndims: Any) -> int:
    if isinstance(ndims, bool) or not isinstance(ndims, numbers.Integral):
        raise TypeError(f"ndims must be an integer, got {ndims!r}")
    return int(ndims)


def check_backend(backend: Any) -> None:
    if not isinstance(backend, str | Backend | None):
        raise TypeError(f"backend must be a name or a Backend, got {backend!r}")


def accept(op: Op, values: tuple[Any, ...]) -> tuple[Framework, dict[str, Array]]:
    """The operands that are present, as arrays of x's framework on x's device."""
    framework = frameworks.of(values[0])
    operands = {"x": framework.accept("x", values[0])}
    device = framework.layout(operands["x"]).device
    for name, value in zip(op.slots[1:], values[1:], strict=True):
        if value is None:
            if name in ("residual", "dy") and name in op.inputs:
                raise TypeError(f"{name} must be an array of x's shape, got None")
            continue
        source = frameworks.of(value)
        array = source.accept(name, value)
        if isinstance(value, list | tuple):
            array = framework.from_numpy(array, device)
        elif (found := source.layout(array).device) != device:
            raise ValueError(f"{name} must be on x's device, {device}, but is on {found}")
        elif source is not framework:
            if source.tracks_gradient(array):
                raise TypeError(f"{name} requires a gradient, so x must be a torch tensor too")
            if source.is_opaque(array):
                raise TypeError(f"{name} has no memory to share, so x must be a torch tensor too")
            array = frameworks.share(array, source, framework)
        operands[name] = array
    return framework, operands


def check_shapes(layouts: Mapping[str, Layout], ndims: int) -> None:
    x = layouts["x"]
    if not x.shape:
        raise ValueError("x must have at least one axis, got a scalar")
    if not 1 <= ndims <= len(x.shape):
        raise ValueError(f"ndims must be between 1 and x's rank, {len(x.shape)}; got {ndims}")
    normalised = x.shape[-ndims:]
    for name, layout in layouts.items():
        if name in PARAMETERS:
            if layout.shape != (1,) * (len(layout.shape) - ndims) + normalised:
                raise ValueError(
                    f"{name} must have shape {normalised}, with any leading ones, "
                    f"to match x of shape {x.shape}; got {layout.shape}"
                )
        else:
            _check_like_x(name, layout, x)


def accept_out(out: Any, framework: Framework, x: Layout) -> Array:
    """`out` as a plain array, if a result like `x` can be written to it. It may be a copy."""
    if frameworks.of(out) is not framework or not isinstance(out, tuple(framework.signatures)):
        raise TypeError(f"out must be a {framework.name} array like x, got {type(out).__name__}")
    plain = framework.accept("out", out)
    layout = framework.layout(out)
    _check_like_x("out", layout, x)
    if layout.device != x.device:
        raise ValueError(f"out must be on x's device, {x.device}, but is on {layout.device}")
    reach = layout.itemsize
    for stride, size in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if size > 1 and stride < reach and 0 not in layout.shape:
            raise ValueError("out must not overlap itself, as a broadcast array does")
        reach += (size - 1) * stride
    return plain


def _check_like_x(name: str, layout: Layout, x: Layout) -> None:
    if layout.shape != x.shape:
        raise ValueError(f"{name} must have x's shape, {x.shape}; got {layout.shape}")
    if layout.dtype != x.dtype:
        raise TypeError(f"{name} must have x's dtype, {x.dtype}; got {layout.dtype}")
