"""Whether torch is doing more with a call than running it.

A kernel writes to memory behind torch's back. Tracers, transforms and modes see only torch's
operators, so they would miss the call. torch has no public way to ask most of these questions.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C
any_autocast = _C._is_any_autocast_enabled
is_jit_tracing = _C._get_tracing_state  # Every module call asks this, so it is in the cache.
has_function_mode = _C._is_torch_function_mode_enabled
_dispatch_modes = _C._len_torch_dispatch_stack
_in_torch_func = _C._are_functorch_transforms_active

without_default_device = _C.DisableTorchFunction
"""A context for our own kernels. A default device costs microseconds in every tensor method."""


def any_active() -> bool:
    """False in plain eager mode. Otherwise `intercepted` tells whether a call is affected."""
    return bool(
        is_jit_tracing()
        or _dispatch_modes()
        or _in_torch_func()
        or has_function_mode()
        or forward_ad._current_level >= 0
    )


def intercepted(*operands: Any) -> bool:
    """Whether a tracer, a transform or a mode must see a call on these operands."""
    return bool(
        is_jit_tracing()
        or _dispatch_modes()
        or _in_torch_func()
        or (has_function_mode() and not _only_default_device())
        or (forward_ad._current_level >= 0 and transformed(*operands))
    )


def transformed(*operands: Any) -> bool:
    """Whether `torch.func` is at work, or forward-mode AD follows one of the operands."""
    if _in_torch_func():
        return True
    return forward_ad._current_level >= 0 and any(
        isinstance(operand, torch.Tensor) and forward_ad.unpack_dual(operand).tangent is not None
        for operand in operands
    )


def _only_default_device() -> bool:
    """`torch.set_default_device` is a function mode too, but it changes no normalization."""
    modes = torch.overrides._get_current_function_mode_stack()
    return all(type(mode) is DeviceContext for mode in modes)


def recording() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is building a graph."""
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")  # Slow to import.
    return bool(is_jit_tracing() or (tracer and tracer.get_proxy_mode() is not None))


def hooks_saved_tensors() -> bool:
    """Whether hooks take what autograd saves, as those of activation checkpointing do."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def autocasts_to_float32(operator: str, device: str) -> bool:
    """Whether autocast has a rule for a norm. It differs between devices and versions of torch."""
    key = f"Autocast{device.upper()}"
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key))


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its seconds to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
