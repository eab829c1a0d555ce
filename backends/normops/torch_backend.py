"""PyTorch's own kernels, as they are."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from normops import frameworks
from normops.interface import Wrapper
from normops.ops import Array, Op


class TorchBackend(Wrapper):
    devices = ("cpu", "cuda")
    frameworks = ("torch",)
    requires: Mapping[str, str] = {"torch": "pip install torch"}
    differentiable = True

    def unavailable(self, device: str) -> str | None:
        return super().unavailable(device) or frameworks.get("torch").missing(device)

    def set_threads(self, count: int) -> None:
        import torch

        torch.set_num_threads(count)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        from torch.nn import functional

        x = operands["x"]
        gamma, beta = _parameters(x, operands.get("gamma"), operands.get("beta"))
        return partial(functional.layer_norm, x, (x.shape[-1],), gamma, beta, eps)


def _parameters(x: Array, *parameters: Array) -> list[Array]:
    """torch takes x's dtype for gamma and beta or, for 16-bit x on the CPU, float32."""
    import torch

    mixed = any(p is not None and p.dtype != x.dtype for p in parameters)
    dtype = torch.float32 if mixed and x.is_cpu and x.element_size() == 2 else x.dtype
    return [p if p is None else p.to(dtype) for p in parameters]
