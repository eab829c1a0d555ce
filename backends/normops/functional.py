"""The public functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from sys import modules
from typing import Any

from numpy import ndarray

from normops import registry
from normops.arrays import Array
from normops.dispatch import DIRECT, arguments, plans
from normops.interface import Backend, Wrapper
from normops.operations import OPS, Op, pack, unpack
from normops.runtime import import_module

_LAYER_NORM, _RMS_NORM = OPS["layer_norm", "forward"], OPS["rms_norm", "forward"]
_ADD_LAYER_NORM, _ADD_RMS_NORM = OPS["add_layer_norm", "forward"], OPS["add_rms_norm", "forward"]
# By whether there is a dresidual.
_LAYER_NORM_BACKWARD = OPS["layer_norm", "backward"], OPS["add_layer_norm", "backward"]
_RMS_NORM_BACKWARD = OPS["rms_norm", "backward"], OPS["add_rms_norm", "backward"]
_GATED, _GATED_BACKWARD = (OPS["gated_rms_norm", way] for way in ("forward", "backward"))
_MODULATED, _MODULATED_BACKWARD = (
    OPS["modulated_layer_norm", way] for way in ("forward", "backward")
)
# By whether there is a residual.
_DYNAMIC = OPS["quantized_rms_norm", "forward"], OPS["add_quantized_rms_norm", "forward"]
_STATIC = tuple(op.given(static=True) for op in _DYNAMIC)


def layer_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    eps: float = 1e-8,
    *,
    ndims: int = 1,
    axis: int | None = None,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `gamma * (x - mean) / sqrt(var + eps) + beta` over the last axes of `x`.

    Args:
        x: Nested lists, a NumPy array, a torch tensor or a CuPy array. The result has its
            kind, device and dtype; lists and integers give float64.
        gamma: The scale, in the normalised shape with any leading ones. By default 1.
        beta: The shift, likewise. By default 0.
        eps: Added to the variance. PyTorch's default is 1e-5, not 1e-8.
        ndims: How many trailing axes are normalised.
        axis: Normalise this one axis instead. The result then has the memory order of `x`.
        offset: The scale is `offset + gamma`, added in float32 or better. Without gamma it is 1.
        out: An array like `x` to write the result to. It must not overlap an input.
        backend: A registered name. By default the fastest kernel for the device.
    """
    operands = {"x": x, "gamma": gamma, "beta": beta}
    return _runner(x)(_LAYER_NORM, operands, eps, (ndims, axis, offset), out, backend, DIRECT)


def rms_norm(
    x: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    ndims: int = 1,
    axis: int | None = None,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `gamma * x / sqrt(mean(x**2) + eps)`. The arguments are those of `layer_norm`."""
    operands = {"x": x, "gamma": gamma}
    return _runner(x)(_RMS_NORM, operands, eps, (ndims, axis, offset), out, backend, DIRECT)


def add_layer_norm(
    x: Any,
    residual: Any,
    gamma: Any = None,
    beta: Any = None,
    eps: float = 1e-8,
    *,
    ndims: int = 1,
    axis: int | None = None,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(layer_norm(x + residual), x + residual)`, with the bits of the two steps apart.

    `residual` has the shape and dtype of `x`, or is float32 beside a 16-bit `x`. The sum has the
    residual's dtype, and the first result that of `x`. `out` takes the first result.
    """
    operands = {"x": x, "residual": residual, "gamma": gamma, "beta": beta}
    return _runner(x)(_ADD_LAYER_NORM, operands, eps, (ndims, axis, offset), out, backend, DIRECT)


def add_rms_norm(
    x: Any,
    residual: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    ndims: int = 1,
    axis: int | None = None,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(rms_norm(x + residual), x + residual)`, as `add_layer_norm` does."""
    operands = {"x": x, "residual": residual, "gamma": gamma}
    return _runner(x)(_ADD_RMS_NORM, operands, eps, (ndims, axis, offset), out, backend, DIRECT)


def gated_rms_norm(
    x: Any,
    gate: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    gate_first: bool = False,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `rms_norm(x) * silu(gate)`, or with `gate_first`, `rms_norm(x * silu(gate))`.

    `gate` has the shape and dtype of `x`. Only the result is rounded to that dtype.
    """
    operands = {"x": x, "gate": gate, "gamma": gamma}
    return _runner(x)(_GATED, operands, eps, (gate_first, offset), out, backend, DIRECT)


def modulated_layer_norm(
    x: Any,
    scale: Any,
    shift: Any,
    gamma: Any = None,
    beta: Any = None,
    eps: float = 1e-8,
    *,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `layer_norm(x) * (1 + scale) + shift`.

    `scale` and `shift` have x's shape, in which any axis but the last may be 1, as in
    `(batch, 1, width)`. Like gamma and beta, they may have any dtype.
    """
    operands = {"x": x, "scale": scale, "shift": shift, "gamma": gamma, "beta": beta}
    return _runner(x)(_MODULATED, operands, eps, (offset,), out, backend, DIRECT)


def quantized_rms_norm(
    x: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    to: str = "float8_e4m3fn",
    scale: Any = None,
    residual: Any = None,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(q, scale)`, with `q * scale` as near to `y = rms_norm(x)` as q's type allows.

    Args:
        to: The type of q: "float8_e4m3fn" or "int8". Values beyond its range saturate.
        scale: One number, or one for each row. It is returned in float32. By default each row gets
            its largest `|y|` over the type's largest number, with shape `(..., 1)`.
        residual: It is added to x first, as in `add_rms_norm`, and the sum is a third result.
        out: It takes q.
    """
    operands = {"x": x, "residual": residual, "gamma": gamma}
    run, fused = _runner(x), residual is not None
    if scale is None:
        return run(_DYNAMIC[fused], operands, eps, (to, offset), out, backend, DIRECT)
    if hasattr(x, "new_full") and isinstance(scale, float | int):  # torch can trace this.
        scale = x.new_full((), arguments.check_scale(scale), dtype=modules["torch"].float32)
    operands["scale"] = scale = arguments.static_scale(scale, x)
    q, *total = unpack(run(_STATIC[fused], operands, eps, (to, offset), out, backend, DIRECT))
    return q, scale, *total


def layer_norm_backward(
    dy: Any,
    x: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    dresidual: Any = None,
    ndims: int = 1,
    axis: int | None = None,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(dx, dgamma, dbeta)` for the gradient `dy` of `layer_norm`'s result.

    dgamma and dbeta have gamma's shape and dtype; without gamma, x's dtype. After
    `add_layer_norm`, pass the sum as `x` and the sum's own gradient as `dresidual`, which
    is added to dx. A float32 sum may come with a 16-bit `dy`. dx has x's dtype, and `out` takes it.
    """
    op = _LAYER_NORM_BACKWARD[dresidual is not None]
    operands = {"dy": dy, "x": x, "gamma": gamma, "dresidual": dresidual}
    return _runner(x)(op, operands, eps, (ndims, axis, offset), out, backend, DIRECT)


def rms_norm_backward(
    dy: Any,
    x: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    dresidual: Any = None,
    ndims: int = 1,
    axis: int | None = None,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(dx, dgamma)` for `rms_norm`, as `layer_norm_backward` does."""
    op = _RMS_NORM_BACKWARD[dresidual is not None]
    operands = {"dy": dy, "x": x, "gamma": gamma, "dresidual": dresidual}
    return _runner(x)(op, operands, eps, (ndims, axis, offset), out, backend, DIRECT)


def gated_rms_norm_backward(
    dy: Any,
    x: Any,
    gate: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    gate_first: bool = False,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(dx, dgate, dgamma)` for the gradient `dy` of `gated_rms_norm`'s result."""
    operands = {"dy": dy, "x": x, "gate": gate, "gamma": gamma}
    return _runner(x)(_GATED_BACKWARD, operands, eps, (gate_first, offset), out, backend, DIRECT)


def modulated_layer_norm_backward(
    dy: Any,
    x: Any,
    scale: Any,
    gamma: Any = None,
    beta: Any = None,
    eps: float = 1e-8,
    *,
    offset: float = 0.0,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(dx, dscale, dshift, dgamma, dbeta)`. dshift has the shape and dtype of `scale`."""
    operands = {"dy": dy, "x": x, "scale": scale, "gamma": gamma, "beta": beta}
    return _runner(x)(_MODULATED_BACKWARD, operands, eps, (offset,), out, backend, DIRECT)


def _runner(x: Any) -> Callable[..., Any]:
    """`dispatch.run`, or its counterpart for tensors and for code that torch is compiling."""
    if (compiler := modules.get("torch.compiler")) is None:
        return plans.quickest
    try:
        compiling = compiler.is_dynamo_compiling()
        on_tensors = type(x) is not ndarray and isinstance(x, modules["torch"].Tensor)
    except (AttributeError, KeyError):  # Another thread is still importing torch.
        return plans.quickest
    if compiling:
        from normops.pytorch.calls import traced  # Dynamo can trace a plain import.

        return traced
    return _on_tensors() if on_tensors else plans.quickest


@cache
def _on_tensors() -> Any:
    return import_module("normops.pytorch.calls").run  # It imports torch.


def bind(
    backend: Backend, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
) -> Callable[[], Any]:
    """The call that a benchmark times: a wrapped kernel itself, or else the public function."""
    if op.whole is not op and not _lacks_parameters(backend, op):
        call, count = bind(backend, op.whole, operands, eps, out), len(op.outputs)
        return call if op.direction == "forward" else lambda: pack(call()[:count])
    if isinstance(backend, Wrapper):
        return backend.bind(op, operands, eps, out)
    named = ("residual", "scale") if op.quantized else ("dresidual",)
    in_order = [operands.get(name) for name in op.inputs if name not in named]
    keywords = {option.name: op.form.get(option.name) for option in op.keywords}
    keywords |= {"out": out} | {name: operands.get(name) for name in named}
    if backend.name != registry.DEFAULTS.get(backend.devices[0]):
        keywords["backend"] = backend
    given = {name: value for name, value in keywords.items() if value is not None}
    function = partial(globals()[op.function], *in_order, eps, **given)
    # The function returns a static scale too, which is no result of the operation.
    return (lambda: pack(function()[::2])) if "static" in op.form else function


def _lacks_parameters(backend: Backend, op: Op) -> bool:
    """Whether the backend's own kernel has none of the parameters that `op` leaves out."""
    return isinstance(backend, Wrapper) and not backend.takes(op.whole)
