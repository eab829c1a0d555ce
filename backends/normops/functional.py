"""The public functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from sys import modules
from typing import Any

from numpy import ndarray

from normops import registry
from normops.arrays import Array
from normops.dispatch import DIRECT, plans
from normops.interface import Backend, Wrapper
from normops.operations import OPS, Op, pack
from normops.runtime import import_module

_LAYER_NORM, _RMS_NORM = OPS["layer_norm", "forward"], OPS["rms_norm", "forward"]
_ADD_LAYER_NORM, _ADD_RMS_NORM = OPS["add_layer_norm", "forward"], OPS["add_rms_norm", "forward"]
# By whether there is a dresidual.
_LAYER_NORM_BACKWARD = OPS["layer_norm", "backward"], OPS["add_layer_norm", "backward"]
_RMS_NORM_BACKWARD = OPS["rms_norm", "backward"], OPS["add_rms_norm", "backward"]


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
    arguments = [operands.get(name) for name in op.inputs if name != "dresidual"]
    keywords = {option.name: op.form.get(option.name) for option in op.keywords}
    keywords |= {"out": out, "dresidual": operands.get("dresidual")}
    if backend.name != registry.DEFAULTS.get(backend.devices[0]):
        keywords["backend"] = backend
    given = {name: value for name, value in keywords.items() if value is not None}
    return partial(globals()[op.function], *arguments, eps, **given)


def _lacks_parameters(backend: Backend, op: Op) -> bool:
    """Whether the backend's own kernel has none of the parameters that `op` leaves out."""
    return isinstance(backend, Wrapper) and not backend.takes(op.whole)
