"""The public functions."""

from __future__ import annotations

from typing import Any

from normops.dispatch import run
from normops.interface import Backend
from normops.ops import OPS

_LAYER_NORM = OPS["layer_norm", "forward"]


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
