"""The public functions."""

from __future__ import annotations

from typing import Any

from normops.dispatch import run
from normops.interface import Backend
from normops.ops import OPS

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
        out: An array like `x` to write the result to. It must not overlap an input.
        backend: A registered name. By default the fastest kernel for the device.
    """
    return run(_LAYER_NORM, x, None, gamma, beta, eps, ndims, out, backend)


def rms_norm(
    x: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    ndims: int = 1,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `gamma * x / sqrt(mean(x**2) + eps)`. The arguments are those of `layer_norm`."""
    return run(_RMS_NORM, x, None, gamma, None, eps, ndims, out, backend)


def add_layer_norm(
    x: Any,
    residual: Any,
    gamma: Any = None,
    beta: Any = None,
    eps: float = 1e-8,
    *,
    ndims: int = 1,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(layer_norm(x + residual), x + residual)`, with the bits of the two steps apart.

    `residual` has the shape and dtype of `x`. `out` takes the first result.
    """
    return run(_ADD_LAYER_NORM, x, residual, gamma, beta, eps, ndims, out, backend)


def add_rms_norm(
    x: Any,
    residual: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    ndims: int = 1,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(rms_norm(x + residual), x + residual)`, as `add_layer_norm` does."""
    return run(_ADD_RMS_NORM, x, residual, gamma, None, eps, ndims, out, backend)


def layer_norm_backward(
    dy: Any,
    x: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    dresidual: Any = None,
    ndims: int = 1,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(dx, dgamma, dbeta)` for the gradient `dy` of `layer_norm`'s result.

    dgamma and dbeta have gamma's shape and dtype; without gamma, x's dtype. After
    `add_layer_norm`, pass the sum as `x` and the sum's own gradient as `dresidual`, which
    is added to dx. `out` takes dx.
    """
    op = _LAYER_NORM_BACKWARD[dresidual is not None]
    return run(op, x, dy, gamma, dresidual, eps, ndims, out, backend)


def rms_norm_backward(
    dy: Any,
    x: Any,
    gamma: Any = None,
    eps: float = 1e-8,
    *,
    dresidual: Any = None,
    ndims: int = 1,
    out: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """Return `(dx, dgamma)` for `rms_norm`, as `layer_norm_backward` does."""
    op = _RMS_NORM_BACKWARD[dresidual is not None]
    return run(op, x, dy, gamma, dresidual, eps, ndims, out, backend)
