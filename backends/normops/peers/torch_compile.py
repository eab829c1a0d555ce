"""PyTorch's operators, compiled by Inductor for each exact shape."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType
from typing import Any

from normops.arrays import Array, accumulator, frameworks
from normops.interface import Problem
from normops.operations import Op
from normops.peers.torch_eager import TorchBackend, forward_call, gamma_or_neutral

_COMPILER = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")


class TorchCompileBackend(TorchBackend):
    options = ("gate_first", "to", "static")
    differentiable = False
    by_default = False
    compile_seconds = 120.0

    def unavailable(self, device: str) -> str | None:
        for switch in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
            if os.environ.get(switch) == "1":
                return f"{switch}=1 would make it run in eager mode: unset it"
        if device == "cpu" and not shutil.which(compiler := os.environ.get("CXX", _COMPILER)):
            return f"Inductor needs a C++ compiler: install {compiler}, or name another in CXX"
        return super().unavailable(device)

    def unsupported(self, problem: Problem) -> str | None:
        if problem.op.has_step and problem.op.direction == "backward":
            return f"takes {problem.op.name} forward only"
        return super().unsupported(problem)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        import torch

        given = {name: tensor.detach() for name, tensor in operands.items() if tensor is not None}
        layouts = tuple((name, frameworks.get("torch").layout(a)) for name, a in given.items())
        function, x = _compiled(op, eps, (layouts, torch.get_num_threads())), given["x"]
        if op.direction == "forward":
            return functools.partial(function, *map(given.get, op.inputs))
        others = gamma_or_neutral(op, given), given.get("dresidual"), *_statistics(op, x, eps)
        return functools.partial(function, given["dy"], x, *others)


@functools.lru_cache(maxsize=256)
def _compiled(op: Op, eps: float, case: Hashable) -> Any:
    import torch

    def forward(*operands: Array) -> Any:
        return forward_call(op, dict(zip(op.inputs, operands, strict=True)), eps)()

    def backward(dy: Array, x: Array, gamma: Array, dresidual: Array, *saved: Array) -> Any:
        aten, shape, wanted = torch.ops.aten, x.shape[-1:], [True] * len(op.outputs)
        if op.centred:
            results = aten.native_layer_norm_backward(dy, x, shape, *saved, gamma, gamma, wanted)
        else:
            results = aten._fused_rms_norm_backward(dy, x, shape, *saved, gamma, wanted)
        dx, *sums = results
        return dx + dresidual if op.fused else dx, *(total.to(gamma.dtype) for total in sums)

    # Dynamo keeps its versions on the code object, tries each in turn and allows only a few.
    source: Any = forward if op.direction == "forward" else backward
    own = FunctionType(source.__code__.replace(), source.__globals__, closure=source.__closure__)
    # Without the option, a fused sum would be normalised before it is rounded.
    options: dict[str, Any] = {"emulate_precision_casts": op.fused and op.direction == "forward"}
    return torch.compile(own, fullgraph=True, dynamic=False, options=options)


def _statistics(op: Op, x: Array, eps: float) -> tuple[Array, ...]:
    """What a compiled forward pass saves for its backward."""
    import torch

    wide = x.to(getattr(torch, accumulator(str(x.dtype).removeprefix("torch."))))
    if op.centred:
        return tuple(torch.native_layer_norm(wide, x.shape[-1:], None, None, eps)[1:])
    return (torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps),)
