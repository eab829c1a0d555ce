"""One call of a module in `normops.nn`: our kernels on plain dense tensors, else torch's layer."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from normops import dispatch, modes, registry
from normops.frameworks.torch_arrays import FRAMEWORK, TORCH_DTYPES
from normops.ops import Array, Kernel, Op

_EPS32, _EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps
_DTYPES, _16_BITS = tuple(TORCH_DTYPES.values()), (torch.float16, torch.bfloat16)
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_AUTOCAST = {
    (name, device): modes.autocasts_to_float32(name, device)
    for name in ("layer_norm", "rms_norm")
    for device in registry.DEFAULTS
}

_plans: dict[Hashable, tuple[Kernel, float]] = {}
"""The kernel and eps of each form of call that is ours. Only plain dense tensors have a key."""


def normalise(op: Op, x: Array, shape: Sequence[int], weight: Array, bias: Array, eps: Any) -> Any:
    """What `torch.nn.functional` returns for these arguments, in shape, dtype and strides."""
    if is_dynamo_compiling() or modes.intercepted(x, weight, bias):
        return _intercepted(op, x, shape, weight, bias, eps)
    if modes.has_function_mode() and _have_plain_types(x, weight, bias):
        with modes.without_default_device():
            return normalise(op, x, shape, weight, bias, eps)
    if modes.any_autocast() and _have_plain_types(x, weight, bias):
        x, weight, bias = _autocast(op, x, weight, bias)
    key: Hashable
    try:
        layouts = dispatch.fingerprint(x, weight, bias) or dispatch.signature(x, weight, bias)
        key = op, tuple(shape), eps, layouts
        plan = _plans.get(key)
    except dispatch.NO_SIGNATURE:
        key = plan = None
    if plan is None:
        return _first_call(op, x, shape, weight, bias, eps, key)
    kernel, eps = plan
    return kernel(x, None, weight, bias, eps, None)


def _first_call(
    op: Op, x: Array, shape: Sequence[int], weight: Array, bias: Array, eps: Any, key: Hashable
) -> Any:
    if isinstance(x, Tensor) and x.is_nested:
        return _nested(op, x, shape, weight, bias, eps)
    # Types come first: a subclass may refuse any question, as per-sample weights do.
    operands_are_plain = _have_plain_types(x, weight, bias) and not any(
        map(FRAMEWORK.is_opaque, (x, weight, bias))
    )
    if not (operands_are_plain and _fits(op, x, shape, weight, bias, eps)):
        return _torchs(op, x, shape, weight, bias, eps)
    given = {"x": x, "gamma": weight, "beta": bias}
    operands = {name: FRAMEWORK.accept(name, a) for name, a in given.items() if a is not None}
    kernel = dispatch.plan(op, operands, len(shape), None, None, ordinary=True)
    if (memory_format := _memory_format(op, x)) != torch.contiguous_format:
        kernel = _rearranging(kernel, memory_format)
    eps = _number(eps, x)
    if key is not None:
        if len(_plans) >= dispatch.MAX_PLANS:
            _plans.clear()
        _plans[key] = kernel, eps
    x, weight, bias = map(operands.get, given)
    return kernel(x, None, weight, bias, eps, None)


def _torchs(op: Op, x: Array, shape: Any, weight: Array, bias: Array, eps: Any) -> Tensor:
    if op.centred:
        return functional.layer_norm(x, shape, weight, bias, eps)
    return functional.rms_norm(x, shape, weight, eps)


def _intercepted(
    op: Op, x: Array, shape: Sequence[int], weight: Array, bias: Array, eps: Any
) -> Any:
    """Tracers, transforms and modes get torch's layer, save in two cases that get our operator."""
    if modes.transformed(x, weight, bias):
        ours = False
    elif is_dynamo_compiling():
        ours = not torch.compiler.is_exporting()  # An exported graph must run without normops.
    else:
        # A checkpoint runs the layer twice, perhaps only once under this mode. Both runs must
        # save the same tensors.
        ours = (
            modes.hooks_saved_tensors()
            and not modes.recording()
            and _have_plain_types(x, weight, bias)
            and not any(map(FRAMEWORK.is_opaque, (x, weight, bias)))
        )
    if ours and _have_plain_types(x, weight, bias):
        x, weight, bias = _autocast(op, x, weight, bias)
        if _fits(op, x, shape, weight, bias, eps):
            number, ndims = _number(eps, x), len(shape)
            y = dispatch.through_torch(op, x, None, weight, bias, number, ndims, None, None)
            return y.contiguous(memory_format=_memory_format(op, x))
    return _torchs(op, x, shape, weight, bias, eps)


def _nested(op: Op, x: Array, shape: Sequence[int], *others: Any) -> Any:
    """torch takes few strided nested tensors, and has no gradient for jagged ones with gaps."""
    if x.layout == torch.strided:
        if parts := [normalise(op, part, shape, *others) for part in x.unbind()]:
            return torch.nested.as_nested_tensor(parts)
    elif op.centred and x.lengths() is not None and x._ragged_idx == 1 and len(shape) < x.ndim - 1:
        values = normalise(op, x.values(), shape, *others)
        return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths())
    return _torchs(op, x, shape, *others)


def _have_plain_types(x: Any, weight: Any, bias: Any) -> bool:
    return (
        type(x) in _PLAIN_TYPES
        and (weight is None or type(weight) in _PLAIN_TYPES)
        and (bias is None or type(bias) in _PLAIN_TYPES)
    )


def _fits(op: Op, x: Array, shape: Any, weight: Array, bias: Array, eps: Any) -> bool:
    """Whether our kernels take the call, and torch's would too. Errors are left to torch."""
    if not _have_plain_types(x, weight, bias) or not isinstance(shape, (tuple, list)):
        return False
    parameters = [p for p in (weight, bias) if p is not None]
    for tensor in (x, *parameters):
        if tensor.is_nested or tensor.layout != torch.strided or tensor.dtype not in _DTYPES:
            return False
    mixed = op.centred and any(p.dtype != x.dtype for p in parameters)
    widened = x.is_cpu and x.dtype in _16_BITS and all(p.dtype == torch.float32 for p in parameters)
    return (
        (widened or not mixed)
        and (_is_usable(eps) or (eps is None and not op.centred))
        and 0 < len(shape) <= x.ndim
        and tuple(x.shape[-len(shape) :]) == tuple(shape)
        and all(tuple(p.shape) == tuple(shape) and p.device == x.device for p in parameters)
        and x.numel() > 0
        and _has_kernels(x.device.type)
    )


def _is_usable(eps: Any) -> bool:
    return (type(eps) is float or isinstance(eps, numbers.Real)) and 0 <= float(eps) < inf


def _number(eps: Any, x: Tensor) -> float:
    if eps is None:
        return _EPS64 if x.dtype is torch.float64 else _EPS32
    return float(eps)


_devices: dict[str, bool] = {}


@modes.constant_when_compiled
def _has_kernels(device: str) -> bool:
    if device not in _devices:
        name = registry.DEFAULTS.get(device)
        _devices[device] = name is not None and not registry.get(name).unavailable(device)
    return _devices[device]


def _autocast(op: Op, x: Array, weight: Array, bias: Array) -> list[Array]:
    """The operands as autocast would hand them to torch's kernel."""
    device, operands = x.device.type, [x, weight, bias]
    if not (_AUTOCAST.get((op.name, device)) and torch.is_autocast_enabled(device)):
        return operands
    return [a.float() if a is not None and a.dtype in _16_BITS else a for a in operands]


def _memory_format(op: Op, x: Tensor) -> torch.memory_format:
    """torch's RMSNorm keeps a channels-last order. Its LayerNorm does not."""
    return torch.contiguous_format if op.centred else suggest_memory_format(x)


def _rearranging(kernel: Kernel, memory_format: torch.memory_format) -> Kernel:
    return lambda *call: kernel(*call).contiguous(memory_format=memory_format)
