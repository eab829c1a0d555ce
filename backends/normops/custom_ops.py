"""The operations as torch operators, for torch.compile, torch.export and the tracers.

Their dispatch costs more than a small kernel, so eager calls never come here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normops import autograd, dispatch, gradients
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
    """`dispatch.run` as one node of a graph."""
    others = [a for a in (b, c, d, out) if a is not None]
    if isinstance(backend, Backend) or not all(isinstance(a, Tensor) for a in (x, *others)):
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(dispatch.run)(op, x, b, c, d, eps, ndims, out, backend)
        raise TypeError("in a traced call every operand must be a tensor, and backend a name")
    operator = FORWARD if op.direction == "forward" else BACKWARD
    results = operator(op.name, x, b, c, d, eps, ndims, backend)
    if out is not None:
        if out.shape != results[0].shape or out.dtype != results[0].dtype:
            raise ValueError("out must have x's shape and dtype")
        results = [out.copy_(results[0]), *results[1:]]
    return dispatch.pack(results)


def _define(direction: str) -> Any:
    def compute(name: str, x: Array, b: Array, c: Array, d: Array, *options: Any) -> list[Tensor]:
        eps, ndims, backend = options
        with torch.no_grad():
            results = dispatch.run(OPS[name, direction], x, b, c, d, eps, ndims, None, backend)
        return [result.contiguous() for result in dispatch.unpack(results)]

    def describe(name: str, x: Array, b: Array, c: Array, d: Array, *options: Any) -> list[Tensor]:
        _, ndims, _ = options
        like_gamma = x.new_empty(x.shape[-ndims:]) if c is None else c
        outputs = OPS[name, direction].outputs
        return [_new_like(like_gamma if o in ("dgamma", "dbeta") else x) for o in outputs]

    def checked(name: str, x: Array, b: Array, c: Array, d: Array, *options: Any) -> Any:
        autograd.refuse_tangents(x, b, c, d)  # A custom operator would drop them unnoticed.
        return kernel(name, x, b, c, d, *options)

    name = f"normops::{direction}"
    kernel = torch.library.custom_op(f"{name}_kernel", compute, mutates_args=(), schema=_SCHEMA)
    kernel.register_fake(describe)
    if direction == "forward":
        kernel.register_autograd(_differentiate, setup_context=_remember)
    torch.library.define(name, _SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "CompositeImplicitAutograd", checked)
    return getattr(torch.ops.normops, direction).default


def _new_like(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype if tensor.is_floating_point() else torch.float64
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    name, x, _, gamma, beta, eps, ndims, backend = inputs
    call = gradients.Call(OPS[name, "forward"], ndims, backend)
    gradients.remember(ctx, call, eps, output[1] if call.op.fused else x, gamma, beta)


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Array, ...]:
    return None, *gradients.compute(ctx, *incoming), None, None, None


FORWARD, BACKWARD = _define("forward"), _define("backward")
