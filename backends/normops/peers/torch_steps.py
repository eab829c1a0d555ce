"""The steps around a norm in PyTorch's own functions, as models write them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from normops.operations import Op
from normops.operations.options import LARGEST_CODES


def around(op: Op, operands: Mapping[str, Any], x: Tensor, norm: Callable[[Tensor], Tensor]) -> Any:
    """y, before any quantization. `norm` is the plain norm, with its gamma and beta."""
    if op.gate_first:
        return norm(x * silu(operands["gate"]))
    if op.gated:
        return norm(x) * silu(operands["gate"])
    if op.modulated:
        return norm(x) * (1 + operands["scale"]) + operands["shift"]
    return norm(x)


def quantize(op: Op, y: Tensor, scale: Tensor | None) -> list[Tensor]:
    """q, and then the rows' scales unless one is given."""
    to, found = op.dtype_of("q", ""), []
    largest, y = LARGEST_CODES[to], y.to(torch.promote_types(y.dtype, torch.float32))
    if scale is None:
        found = [(y.abs().amax(-1, keepdim=True) / largest).float()]
        scale = found[0].masked_fill(found[0] == 0, torch.inf)
    ratio = y / scale
    q = ratio.round().clamp(-128, largest) if to == "int8" else ratio.clamp(-largest, largest)
    return [q.to(getattr(torch, to)), *found]
