"""The way that a call on tensors takes: to a kernel, or to something that torch can follow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normops import dispatch
from normops.arrays.torch_arrays import FRAMEWORK
from normops.dispatch import Route, arguments, plans
from normops.interface import Backend, Kernel, Operands
from normops.operations import Op, pack, unpack
from normops.pytorch import autograd, gradients, modes
from normops.runtime import import_module

Options = tuple[Any, ...]


def run(
    op: Op,
    operands: Operands,
    eps: float,
    options: Options,
    out: Any,
    backend: str | Backend | None,
    route: Route = dispatch.DIRECT,
) -> Any:
    """`dispatch.run` for the public functions, in eager mode. It chooses its own route."""
    if modes.any_active():
        if modes.intercepted(*operands.values(), out):
            return traced(op, operands, eps, options, out, backend)
        if backend is None:
            with modes.without_default_device():
                return dispatch.run(op, operands, eps, options, out, backend, _POOLED)
    return plans.quickest(op, operands, eps, options, out, backend, _POOLED)


def run_ordinary(
    op: Op, operands: Operands, eps: float, options: Options, backend: str | Backend | None
) -> Any:
    """For modules and gradients, whose results must be tensors like any of torch's own."""
    if is_dynamo_compiling() or (modes.any_active() and modes.intercepted(*operands.values())):
        return traced(op, operands, eps, options, None, backend)
    return plans.quickest(op, operands, eps, options, None, backend, ORDINARY)


def traced(
    op: Op,
    operands: Operands,
    eps: float,
    options: Options,
    out: Any,
    backend: str | Backend | None,
    route: Route = dispatch.DIRECT,
) -> Any:
    """The call as one node of a graph, or as torch's own operators where a node will not do."""
    if not is_dynamo_compiling():
        import_module("normops.pytorch.operators")  # Dynamo can only trace the plain import.
    elif isinstance(backend, Backend) or not _are_tensors(*operands.values(), out):
        return torch.compiler.disable(_untraced)(op, operands, eps, options, out, backend)
    from normops.pytorch import operators

    eps = arguments.check_eps(eps)
    options = tuple([o.check(value) for o, value in zip(op.keywords, options, strict=True)])
    if is_dynamo_compiling():
        results = operators.call(op, operands, eps, options, backend)
    else:
        if isinstance(out, Tensor):
            FRAMEWORK.accept("out", out)  # `copy_` would write past the end of a shrunk storage.
        results = _under_a_mode(op, operands, eps, options, backend)
    if out is not None:
        if not isinstance(out, Tensor):
            raise TypeError(f"out must be a torch array like x, got {type(out).__name__}")
        first = results[0]
        if out.shape != first.shape or out.dtype != first.dtype or out.device != first.device:
            raise ValueError("out must have x's shape and device, and the result's dtype")
        results = [out.copy_(first), *results[1:]]
    return pack(results)


def _untraced(op: Op, operands: Operands, *others: Any) -> Any:
    return (run if isinstance(operands["x"], Tensor) else dispatch.run)(op, operands, *others)


def _under_a_mode(
    op: Op, operands: Operands, eps: float, options: Options, backend: str | Backend | None
) -> Any:
    from normops.pytorch import operators

    arguments.check_backend(backend)
    given = list(operands.values())
    if not _are_tensors(*given) or any(a is not None and a.is_nested for a in given):
        operands = arguments.accept(op, operands)[1]
    if operators.needs_formulas(operands):
        return operators.by_formulas(op, operands, eps, options, backend)
    if not isinstance(backend, Backend):
        return operators.call(op, operands, eps, options, backend)
    if modes.recording() or any(map(FRAMEWORK.is_opaque, operands.values())):
        raise TypeError("in a traced call, backend must be a name")
    with torch._C._DisableTorchDispatch():  # A mode could replace the memory of the results.
        return unpack(dispatch.run(op, operands, eps, options, None, backend, ORDINARY))


def _are_tensors(*values: Any) -> bool:
    return all(value is None or isinstance(value, Tensor) for value in values)


def _recorded(kernel: Kernel, op: Op, backend: str | Backend | None) -> Kernel:
    """Autograd records the call, and the same backend computes its gradient."""
    return autograd.differentiable(kernel, gradients.Call(op, op.values, backend, run_ordinary))


_POOLED = Route(record=_recorded, divert=traced)
ORDINARY = Route(ordinary=True, record=_recorded, divert=traced)
_UNRECORDED = Route(ordinary=True)


def for_a_layer() -> Route:
    """The route for a layer's calls while gradients stay on, or off, as they are now."""
    return ORDINARY if torch.is_grad_enabled() else _UNRECORDED
