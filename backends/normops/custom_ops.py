"""The operations as torch operators, for torch.compile, torch.export, the tracers and modes.

Their dispatch costs more than a small kernel, so plain eager calls never come here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from normops import arguments, dispatch, formulas, gradients, modes, registry
from normops.frameworks.torch_arrays import FRAMEWORK
from normops.interface import Backend
from normops.ops import OPS, Array, Op

_SCHEMA = (
    "(str name, Tensor x, Tensor? b, Tensor? c, Tensor? d, float eps, int ndims, str? backend)"
    " -> Tensor[]"
)


def run(
    op: Op,
    x: Any,
    b: Any,
    c: Any,
    d: Any,
    eps: float,
    ndims: int,
    out: Any,
    backend: str | Backend | None,
) -> Any:
    """`dispatch.run` as one node of a graph, or as torch's operators where a node will not do."""
    if not torch.compiler.is_dynamo_compiling():
        if isinstance(out, Tensor):
            FRAMEWORK.accept("out", out)  # `copy_` would write past the end of a shrunk storage.
        results = _uncompiled(op, (x, b, c, d), eps, ndims, backend)
    elif isinstance(backend, Backend) or not _are_tensors(x, b, c, d, out):
        return torch.compiler.disable(dispatch.run)(op, x, b, c, d, eps, ndims, out, backend)
    else:
        results = _operator(op)(op.name, x, b, c, d, eps, ndims, backend)
    if out is not None:
        if not isinstance(out, Tensor):
            raise TypeError(f"out must be a torch array like x, got {type(out).__name__}")
        first = results[0]
        if out.shape != first.shape or out.dtype != first.dtype or out.device != first.device:
            raise ValueError("out must have x's shape, dtype and device")
        results = [out.copy_(first), *results[1:]]
    return dispatch.pack(results)


def _uncompiled(
    op: Op, values: tuple[Any, ...], eps: float, ndims: int, backend: str | Backend | None
) -> Any:
    arguments.check_backend(backend)
    if not _are_tensors(*values) or any(a is not None and a.is_nested for a in values):
        values = tuple(map(arguments.accept(op, values)[1].get, op.slots))
    if _needs_formulas(values):
        return _by_formulas(op, values, eps, ndims, backend)
    if not isinstance(backend, Backend):
        return _operator(op)(op.name, *values, eps, ndims, backend)
    if modes.recording() or any(map(FRAMEWORK.is_opaque, values)):
        raise TypeError("in a traced call, backend must be a name")
    x, b, c, d = values
    with torch._C._DisableTorchDispatch():  # A mode could replace the memory of the results.
        return dispatch.unpack(dispatch.run(op, x, b, c, d, eps, ndims, None, backend, True))


def _operator(op: Op) -> Any:
    return FORWARD if op.direction == "forward" else BACKWARD


def _are_tensors(*values: Any) -> bool:
    return all(value is None or isinstance(value, Tensor) for value in values)


def _needs_formulas(values: tuple[Array, ...]) -> bool:
    """Transforms, and subclasses such as DTensor, have rules for torch's own operators only."""
    return modes.transformed(*values) or any(
        FRAMEWORK.is_opaque(a) and not (a.is_meta or isinstance(a, FakeTensor | FunctionalTensor))
        for a in values
    )


def _by_formulas(
    op: Op, values: tuple[Array, ...], eps: float, ndims: int, backend: str | Backend | None
) -> list[Tensor]:
    if isinstance(backend, str):
        registry.get(backend)  # A wrong name is an error here too.
    return formulas.run(op, values, eps, ndims)


def _define(direction: str) -> Any:
    def compute(name: str, x: Array, b: Array, c: Array, d: Array, *options: Any) -> list[Tensor]:
        eps, ndims, backend = options
        op = OPS[name, direction]
        with torch.no_grad():
            results = dispatch.run(op, x, b, c, d, eps, ndims, None, backend, True)
        return [result.contiguous() for result in dispatch.unpack(results)]

    def describe(name: str, x: Array, b: Array, c: Array, d: Array, *options: Any) -> list[Tensor]:
        _, ndims, _ = options
        like_gamma = x.new_empty(x.shape[-ndims:]) if c is None else c
        outputs = OPS[name, direction].outputs
        return [_new_like(like_gamma if o in ("dgamma", "dbeta") else x) for o in outputs]

    def choose(name: str, x: Array, b: Array, c: Array, d: Array, *options: Any) -> Any:
        if _needs_formulas((x, b, c, d)):
            return _by_formulas(OPS[name, direction], (x, b, c, d), *options)
        return kernel(name, x, b, c, d, *options)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        name, x, b, c, d, eps, ndims, backend = inputs
        call = gradients.Call(OPS[name, direction], ndims, backend)
        gradients.remember(ctx, call, eps, x, b, c, d, output)

    name = f"normops::{direction}"
    kernel = torch.library.custom_op(f"{name}_kernel", compute, mutates_args=(), schema=_SCHEMA)
    kernel.register_fake(describe)
    kernel.register_autograd(_differentiate, setup_context=remember)
    torch.library.define(name, _SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, ("CompositeImplicitAutograd", "FuncTorchBatched"), choose)
    return getattr(torch.ops.normops, direction).default


def _new_like(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype if tensor.is_floating_point() else torch.float64
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Array, ...]:
    return None, *gradients.compute(ctx, *incoming), None, None, None


FORWARD, BACKWARD = _define("forward"), _define("backward")
