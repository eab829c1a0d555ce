"""Checks a call against its operation's declaration. Every error names the argument at fault."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from normops.arrays import Array, Framework, Layout, frameworks
from normops.interface import Backend, Operands, Problem
from normops.operations import Dtype, Op, Shape
from normops.operations.options import real_number


def check_eps(eps: Any) -> float:
    if type(eps) is not float and frameworks.of(eps).tracks_gradient(eps):
        raise ValueError("eps must not require a gradient")
    if not 0 <= (number := real_number("eps", eps)) < math.inf:
        raise ValueError(f"eps must be one finite number, zero or more, got {eps!r}")
    return number


def check_backend(backend: Any) -> None:
    if not isinstance(backend, str | Backend | None):
        raise TypeError(f"backend must be a name or a Backend, got {backend!r}")


def in_form(op: Op, options: tuple[Any, ...]) -> Op:
    """`op` with these values for its keywords."""
    return op.given(**{o.name: value for o, value in zip(op.keywords, options, strict=True)})


def accept(op: Op, given: Mapping[str, Any]) -> tuple[Framework, Operands]:
    """The operands as arrays of x's framework on x's device."""
    framework = frameworks.of(given["x"])
    x = framework.accept("x", given["x"])
    device, operands = framework.layout(x).device, {}
    for operand in op.operands:
        name, value = operand.name, given.get(operand.name)
        if name == "x":
            value = x
        elif value is not None:
            value = _beside_x(name, value, framework, device)
        elif operand.neutral is None:
            shape = " of x's shape" * operand.like_x
            raise TypeError(f"{name} must be an array{shape}, got None")
        operands[name] = value
    return framework, operands


def _beside_x(name: str, value: Any, framework: Framework, device: str) -> Array:
    source = frameworks.of(value)
    array = source.accept(name, value)
    if isinstance(value, list | tuple):
        return framework.from_numpy(array, device)
    if (found := source.layout(array).device) != device:
        raise ValueError(f"{name} must be on x's device, {device}, but is on {found}")
    if source is not framework and source.tracks_gradient(array):
        raise TypeError(f"{name} requires a gradient, so x must be a torch tensor too")
    if source is not framework and source.is_opaque(array):
        raise TypeError(f"{name} has no memory to share, so x must be a torch tensor too")
    return frameworks.share(array, source, framework)


def check_layouts(problem: Problem) -> None:
    """The operands' shapes and dtypes, against their rules."""
    op, x = problem.op, problem.x
    _check_axes(op, len(x.shape))
    for name, layout in problem.layouts.items():
        if op.operand(name).per_column:
            _check_per_column(name, layout, problem)
            continue
        if not op.operand(name).like_x:
            _check_broadcast(name, layout, x, op.operand(name).shape)
            continue
        others: tuple[str, ...] = ()
        if op.operand(name).dtype is not op.operand("x").dtype:  # One is data, and one the stream.
            if op.operand(name).dtype is Dtype.STREAM:
                others = ("float32",) * (x.itemsize == 2)
            else:
                others = ("float16", "bfloat16") * (x.dtype == "float32")
        _check_like_x(name, layout, x, others)


def _check_axes(op: Op, rank: int) -> None:
    if not rank:
        raise ValueError("x must have at least one axis, got a scalar")
    if not 1 <= op.ndims <= rank:
        raise ValueError(f"ndims must be between 1 and x's rank, {rank}; got {op.ndims}")
    if op.axis is not None and op.ndims > 1:
        raise ValueError(f"axis names a single axis, so ndims must be 1; got {op.ndims}")
    if op.axis is not None and not -rank <= op.axis < rank:
        raise ValueError(f"axis must be between {-rank} and {rank - 1} for x's rank; got {op.axis}")


def _check_per_column(name: str, layout: Layout, problem: Problem) -> None:
    """Beside the normalised shape itself, any shape that broadcasts along it will do."""
    shape, normalised = layout.shape, problem.normalised_shape
    lined_up = normalised + (1,) * (len(problem.x.shape) - 1 - problem.axis)
    if not any(shape == (1,) * (len(shape) - len(end)) + end for end in (normalised, lined_up)):
        raise ValueError(
            f"{name} must have shape {normalised}, with any leading ones, "
            f"to match x of shape {problem.x.shape}; got {shape}"
        )


def _check_broadcast(name: str, layout: Layout, x: Layout, rule: Shape) -> None:
    shape, rank, per_row = layout.shape, len(x.shape), rule is Shape.PER_ROW
    if per_row:
        shape = (1,) * (rank - len(shape)) + shape
    fits = len(shape) == rank and shape[-1] == (1 if per_row else x.shape[-1])
    if not (fits and all(own in (1, size) for own, size in zip(shape, x.shape, strict=True))):
        usual = (*x.shape[:1], *[1] * (rank - 2), x.shape[-1])[-rank:]
        wanted = f"one value, or the shape {(*x.shape[:-1], 1)}" if per_row else f"shape {usual}"
        raise ValueError(
            f"{name} must have {wanted}{'' if per_row else ' or that of x'}, "
            f"to match x of shape {x.shape}; got {layout.shape}"
        )
    if per_row and layout.dtype != "float32":
        raise TypeError(f"{name} must be float32, got {layout.dtype}")


def static_scale(scale: Any, x: Any) -> Array:
    """A quantized result's given scale, as a float32 array beside x."""
    if type(scale) is type(x) and str(scale.dtype) in ("float32", "torch.float32"):
        return scale
    framework = frameworks.of(x)
    device = framework.layout(framework.accept("x", x)).device
    if (
        isinstance(scale, list | tuple)
        or getattr(scale, "shape", None)
        or hasattr(scale, "data_ptr")
    ):
        return framework.dense(_beside_x("scale", scale, framework, device), "float32")
    return framework.from_numpy(np.array(check_scale(scale), np.float32), device)


def check_scale(scale: Any) -> float:
    if not 2.0**-149 <= (number := real_number("scale", scale)) <= 3.4e38:
        raise ValueError(f"scale must be above zero, and within float32's range; got {scale!r}")
    return number


def _check_like_x(name: str, layout: Layout, x: Layout, other_dtypes: tuple[str, ...] = ()) -> None:
    if layout.shape != x.shape:
        raise ValueError(f"{name} must have x's shape, {x.shape}; got {layout.shape}")
    if layout.dtype not in (x.dtype, *other_dtypes):
        allowed = ", or ".join([x.dtype, *other_dtypes])
        raise TypeError(f"{name} must have x's dtype, {allowed}; got {layout.dtype}")


def accept_out(out: Any, framework: Framework, x: Layout, op: Op) -> Array:
    """`out` as a plain array, if the first result can be written to it. It may be a copy."""
    if frameworks.of(out) is not framework or not isinstance(out, tuple(framework.signatures)):
        raise TypeError(f"out must be a {framework.name} array like x, got {type(out).__name__}")
    plain = framework.accept("out", out)
    layout = framework.layout(out)
    if op.quantized:
        x = x.dense(op.dtype_of("q", x.dtype))
        if layout.dtype != x.dtype:
            raise TypeError(f"out must have the dtype {x.dtype}; got {layout.dtype}")
    _check_like_x("out", layout, x)
    if layout.device != x.device:
        raise ValueError(f"out must be on x's device, {x.device}, but is on {layout.device}")
    reach = layout.itemsize
    for stride, size in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if size > 1 and stride < reach and 0 not in layout.shape:
            raise ValueError("out must not overlap itself, as a broadcast array does")
        reach += (size - 1) * stride
    return plain
