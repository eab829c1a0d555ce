"""One call of a module in `normops.nn`: our kernels on plain dense tensors, else torch's layer."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._prims_common import suggest_memory_format
from torch.compiler import is_dynamo_compiling

from normops import dispatch, registry
from normops.arrays import keys
from normops.arrays.torch_arrays import FRAMEWORK, TORCH_DTYPES
from normops.interface import Kernel, Operands
from normops.operations import Op, find
from normops.peers import torch_layers
from normops.pytorch import calls, modes
from normops.pytorch.modes import any_active, any_autocast
from normops.pytorch.norms import Norm

Form = tuple[float, int | None]
"""A layer's offset and axis."""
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


def forward(op: Op, layer: Any, x: Any, plain_class: type) -> Any:
    """What `torch.nn.functional` returns for a layer's input, in shape, dtype and strides.

    Between a model's matrix products all of this has left the cache, and each look-up costs about
    a microsecond. So the usual call takes one frame, and skips `getattr` for the parameters.
    """
    state = layer.__dict__
    held, usual = state["_parameters"], type(layer) is plain_class
    gamma = held["weight"] if usual and "weight" in held and "weight" not in state else layer.weight
    operands = {"x": x, "gamma": gamma}
    if op.centred:
        own = usual and "bias" in held and "bias" not in state
        operands["beta"] = held["bias"] if own else layer.bias
    shape, eps, form = layer.normalized_shape, layer.eps, layer._form
    if is_dynamo_compiling() or any_active() or any_autocast():
        return normalise(op, operands, shape, eps, form)
    try:
        layouts = keys.fingerprint(op.inputs, operands, None, ())
        kernel, number = _plans[op, shape, eps, form, layouts, is_grad_enabled()]
    except keys.NO_KEY:
        return normalise(op, operands, shape, eps, form)
    return kernel(operands, number, None)


def normalise(op: Op, operands: Operands, shape: Sequence[int], eps: Any, form: Form) -> Any:
    """`forward` in any mode, and for a call that has no plan yet."""
    if is_dynamo_compiling() or any_active():
        if is_dynamo_compiling() or modes.intercepted(*operands.values()):
            return _intercepted(op, operands, shape, eps, form)
        if modes.has_function_mode() and _have_plain_types(operands):
            with modes.without_default_device():
                return normalise(op, operands, shape, eps, form)
    if any_autocast() and _have_plain_types(operands):
        operands = _autocast(op, operands)
    key: Hashable
    try:
        layouts = keys.fingerprint(op.inputs, operands, None, ()) or keys.signature(
            op.inputs, operands, None, ()
        )
        key = op, tuple(shape), eps, form, layouts, is_grad_enabled()
        plan = _plans.get(key)
    except keys.NO_KEY:
        key = plan = None
    if plan is None:
        return _first_call(op, operands, shape, eps, form, key)
    kernel, eps = plan
    return kernel(operands, eps, None)


def add_and_normalise(
    op: Op, operands: Operands, shape: Sequence[int], eps: Any, form: Form
) -> Any:
    """torch has no such layer, so this is the function, with ordinary tensors for results."""
    x, (offset, axis) = operands["x"], form
    if not _has_shape(x, shape, axis):
        raise ValueError(f"x of shape {tuple(x.shape)} does not have {tuple(shape)} to normalise")
    return calls.run_ordinary(op, operands, _number(eps, x), (len(shape), axis, offset), None)


def _first_call(
    op: Op, operands: Operands, shape: Sequence[int], eps: Any, form: Form, key: Hashable
) -> Any:
    x, (offset, axis) = operands["x"], form
    if isinstance(x, Tensor) and x.is_nested:
        return _nested(op, operands, shape, eps, form)
    if not (_are_plain(operands) and _fits(op, operands, shape, eps, axis)):
        return _torchs(op, operands, shape, eps, form)
    operands = {name: a if a is None else FRAMEWORK.accept(name, a) for name, a in operands.items()}
    op = op.given(ndims=len(shape), axis=axis, offset=offset)
    kernel = dispatch.plan(op, operands, None, None, calls.for_a_layer())
    if axis is None and (memory_format := _memory_format(op, x)) != torch.contiguous_format:
        kernel = _rearranging(kernel, memory_format)
    eps = _number(eps, x)
    if key is not None:
        if len(_plans) >= dispatch.MAX_PLANS:
            _plans.clear()
        _plans[key] = kernel, eps
    return kernel(operands, eps, None)


def _torchs(op: Op, operands: Operands, shape: Any, eps: Any, form: Form) -> Tensor:
    x, weight, bias, (offset, axis) = operands["x"], operands["gamma"], operands.get("beta"), form
    if axis is not None or offset:
        y = torch_layers.normalise(x, shape, weight, bias, eps, op.centred, offset, axis)
        return y.contiguous() if axis is not None and _is_contiguous(x) else y
    if op.centred:
        return torch.nn.functional.layer_norm(x, shape, weight, bias, eps)
    return torch.nn.functional.rms_norm(x, shape, weight, eps)


def _is_contiguous(x: Any) -> bool:
    """A tracer's proxy cannot tell."""
    return isinstance(x, Tensor) and x.is_contiguous()


def _intercepted(op: Op, operands: Operands, shape: Sequence[int], eps: Any, form: Form) -> Any:
    """Tracers, transforms and modes get torch's layer, save in two cases that get our operator."""
    if modes.transformed(*operands.values()):
        ours = False
    elif is_dynamo_compiling():
        ours = not torch.compiler.is_exporting()  # An exported graph must run without normops.
    else:
        # A checkpoint runs the layer twice, perhaps only once under this mode. Both runs must
        # save the same tensors.
        ours = modes.hooks_saved_tensors() and not modes.recording() and _are_plain(operands)
    if ours and _have_plain_types(operands):
        operands, (offset, axis) = _autocast(op, operands), form
        if _fits(op, operands, shape, eps, axis):
            x = operands["x"]
            y = calls.traced(op, operands, _number(eps, x), (len(shape), axis, offset), None, None)
            return y.contiguous(memory_format=_memory_format(op, x)) if axis is None else y
    return _torchs(op, operands, shape, eps, form)


def _nested(op: Op, operands: Operands, shape: Sequence[int], eps: Any, form: Form) -> Any:
    """torch takes few strided nested tensors, and has no gradient for jagged ones with gaps."""
    x, (_, axis) = operands["x"], form

    def part(values: Tensor) -> Any:
        return normalise(op, operands | {"x": values}, shape, eps, form)

    if axis is not None:
        raise TypeError("a layer with an axis takes no nested tensor")
    if x.layout == torch.strided:
        if parts := list(map(part, x.unbind())):
            return torch.nested.as_nested_tensor(parts)
    elif op.centred and x.lengths() is not None and x._ragged_idx == 1 and len(shape) < x.ndim - 1:
        return torch.nested.nested_tensor_from_jagged(part(x.values()), x.offsets(), x.lengths())
    return _torchs(op, operands, shape, eps, form)


def takes(operands: Operands) -> bool:
    """Whether our kernels can be given these tensors as they are."""
    present = [a for a in operands.values() if a is not None]
    return (
        _are_plain(operands)
        and all(a.dtype in _DTYPES and a.device == operands["x"].device for a in present)
        and all(a.layout == torch.strided and not a.is_nested for a in present)
        and _has_kernels(operands["x"].device.type)
    )


def torchs_norm(layer: Any, x: Tensor, centred: bool, form: Form) -> Norm:
    """What one of torch's own layers, or of ours, computes on x."""
    shape, (offset, axis) = layer.normalized_shape, form
    names = tuple(name for name in ("weight", "bias") if getattr(layer, name, None) is not None)
    op = find("layer_norm" if centred else "rms_norm").given(ndims=len(shape), axis=axis)
    op = op.given(offset=offset, bias="bias" in names) if names else op.given(affine=False)
    operands = {"x": x, "gamma": layer.weight, "beta": getattr(layer, "bias", None)}
    with torch.no_grad():
        y = _torchs(op, operands, shape, layer.eps, form)
    return Norm(op, _number(layer.eps, x), names, y.dtype, y.stride())


def _have_plain_types(operands: Operands) -> bool:
    present = [a for name, a in operands.items() if a is not None or name == "x"]
    return all(type(a) in _PLAIN_TYPES for a in present)


def _are_plain(operands: Operands) -> bool:
    """Types come first: a subclass may refuse any question, as per-sample weights do."""
    return _have_plain_types(operands) and not any(map(FRAMEWORK.is_opaque, operands.values()))


def _has_shape(x: Tensor, shape: Sequence[int], axis: int | None) -> bool:
    if axis is not None:
        return -x.ndim <= axis < x.ndim and (x.shape[axis],) == tuple(shape)
    return 0 < len(shape) <= x.ndim and tuple(x.shape[-len(shape) :]) == tuple(shape)


def _fits(op: Op, operands: Operands, shape: Any, eps: Any, axis: int | None) -> bool:
    """Whether our kernels take the call, and torch's would too. Errors are left to torch."""
    if not isinstance(shape, (tuple, list)):
        return False
    x = operands["x"]
    parameters = [p for name, p in operands.items() if name != "x" and p is not None]
    for tensor in (x, *parameters):
        if tensor.is_nested or tensor.layout != torch.strided or tensor.dtype not in _DTYPES:
            return False
    mixed = op.centred and any(p.dtype != x.dtype for p in parameters)
    widened = x.is_cpu and x.dtype in _16_BITS and all(p.dtype == torch.float32 for p in parameters)
    return (
        (widened or not mixed)
        and (_is_usable(eps) or (eps is None and not op.centred))
        and _has_shape(x, shape, axis)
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


def _autocast(op: Op, operands: Operands) -> Operands:
    """The operands as autocast would hand them to torch's kernel."""
    device = operands["x"].device.type
    if not (_AUTOCAST.get((op.name, device)) and torch.is_autocast_enabled(device)):
        return operands
    narrow = [name for name, a in operands.items() if a is not None and a.dtype in _16_BITS]
    return operands | {name: operands[name].float() for name in narrow}


def _memory_format(op: Op, x: Tensor) -> torch.memory_format:
    """torch's RMSNorm keeps a channels-last order. Its LayerNorm does not."""
    return torch.contiguous_format if op.centred else suggest_memory_format(x)


def _rearranging(kernel: Kernel, memory_format: torch.memory_format) -> Kernel:
    return lambda *call: kernel(*call).contiguous(memory_format=memory_format)
