"""What a layer computes on one kind of input, and the kernel that can take its place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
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

    def operands(self, layer: Any, x: Tensor, gate: Tensor | None = None) -> Operands:
        parameters = (getattr(layer, name) for name in self.names)
        inputs = {"x": x} if gate is None else {"x": x, "gate": gate}
        return inputs | dict(zip(PARAMETERS, parameters, strict=False))

    def kernel(self, operands: Operands, backend: Backend | None = None) -> Kernel:
        """For operands laid out like these. Its result has the dtype and strides of the layer's."""
        op, x = self.op.whole, operands["x"]
        dtypes = {name: operands[name].dtype for name in ("x", "gate") if name in op.inputs}
        wide = functools.reduce(torch.promote_types, dtypes.values(), self.dtype)
        narrow = [name for name, dtype in dtypes.items() if dtype != wide]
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
            found = given | {name: given[name].to(wide) for name in narrow}
            found |= {name: given[name].reshape(-1) for name in shaped}
            return found | {"x": found["x"].movedim(axis, -1)} if moved else found

        def finished(y: Tensor) -> Tensor:
            y = y.movedim(-1, axis) if moved else y
            y = y if wide == self.dtype else y.to(self.dtype)
            return y if in_order else y.new_empty_strided(y.shape, self.strides).copy_(y)

        route = calls.for_a_layer() if backend is None else dispatch.DIRECT
        ready = dict.fromkeys(op.inputs) | prepared(operands)
        ready = {name: a if a is None else FRAMEWORK.accept(name, a) for name, a in ready.items()}
        kernel = dispatch.plan(op, ready, None, backend, route)
        if in_order and not (shaped or moved or narrow) and wide == self.dtype:
            return kernel
        return lambda given, eps, out: finished(kernel(prepared(given), eps, None))

    def forward(
        self, layer: Any, inputs: Sequence[Tensor], backend: Backend | None
    ) -> Callable[..., Tensor]:
        """What to call in place of the layer's forward, on an x and a gate laid out like these."""
        operands = dict.fromkeys(self.op.whole.inputs) | self.operands(layer, *inputs)
        kernel, eps = self.kernel(operands, backend), self.eps
        parameters = {name: operands.get(name) for name in PARAMETERS}

        def forward(*args: Tensor, **kwargs: Tensor) -> Any:
            x, *gate = (*args, *kwargs.values())
            return kernel({"x": x, "gate": gate[0] if gate else None, **parameters}, eps, None)

        return forward


def _same_order(a: Tensor, b: Tensor) -> bool:
    """Whether `a` is dense, with its axes in the order that they have in b's memory."""
    return a.permute(FRAMEWORK.layout(b).memory_order).is_contiguous()
