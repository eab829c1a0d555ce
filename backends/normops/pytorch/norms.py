"""What a layer computes on one kind of input, and the kernel that can take its place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normops import dispatch
from normops.arrays.torch_arrays import FRAMEWORK
from normops.interface import Backend, Kernel, Operands
from normops.operations import PARAMETERS, Op
from normops.pytorch import calls


@dataclass(frozen=True)
class Norm:
    op: Op
    eps: float
    names: tuple[str, ...]
    """What the layer calls its gamma and its beta, as far as it has them."""
    dtype: torch.dtype
    strides: tuple[int, ...]
    """Both are those of the layer's own result."""

    def operands(self, layer: Any, x: Tensor) -> Operands:
        parameters = (getattr(layer, name) for name in self.names)
        return {"x": x} | dict(zip(PARAMETERS, parameters, strict=False))

    def kernel(self, operands: Operands, backend: Backend | None = None) -> Kernel:
        """For operands laid out like these. Its result has the dtype and strides of the layer's."""
        op, x = self.op.whole, operands["x"]
        wide = torch.promote_types(x.dtype, self.dtype)
        like = torch.empty_strided(x.shape, self.strides, device="meta")
        axis, moved = op.axis or -1, False
        if op.axis is not None or not like.is_contiguous():
            # A result can have the order of x, or have its rows innermost, without a copy.
            moved = backend is None and not _same_order(like, x)
            moved &= like.movedim(axis, -1).is_contiguous()
            op = op.given(axis=None if moved else axis) if op.ndims == 1 else op
        in_order = moved or (_same_order(like, x) if op.axis is not None else like.is_contiguous())
        shaped = [n for n in PARAMETERS[: len(self.names)] if operands[n].ndim > op.ndims]

        def prepared(given: Operands) -> Operands:
            x = given["x"] if given["x"].dtype == wide else given["x"].to(wide)
            found = {name: given[name].reshape(-1) for name in shaped}
            return given | found | {"x": x.movedim(axis, -1) if moved else x}

        def finished(y: Tensor) -> Tensor:
            y = y.movedim(-1, axis) if moved else y
            y = y if wide == self.dtype else y.to(self.dtype)
            return y if in_order else y.new_empty_strided(y.shape, self.strides).copy_(y)

        route = calls.for_a_layer() if backend is None else dispatch.DIRECT
        ready = dict.fromkeys(op.inputs) | prepared(operands)
        ready = {name: a if a is None else FRAMEWORK.accept(name, a) for name, a in ready.items()}
        kernel = dispatch.plan(op, ready, None, backend, route)
        if in_order and not (shaped or moved) and x.dtype == self.dtype:
            return kernel
        return lambda given, eps, out: finished(kernel(prepared(given), eps, None))

    def forward(self, layer: Any, x: Tensor, backend: Backend | None) -> Callable[[Tensor], Tensor]:
        """What to call in place of the layer's forward, on inputs laid out like x."""
        parameters = dict.fromkeys(self.op.whole.inputs) | self.operands(layer, x)
        kernel, eps = self.kernel(parameters, backend), self.eps
        del parameters["x"]
        return lambda x: kernel({"x": x, **parameters}, eps, None)


def _same_order(a: Tensor, b: Tensor) -> bool:
    """Whether `a` is dense, with its axes in the order that they have in b's memory."""
    return a.permute(FRAMEWORK.layout(b).memory_order).is_contiguous()
