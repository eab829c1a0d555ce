"""Drop-in replacements for PyTorch's LayerNorm and RMSNorm."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional
from torch.nn.utils import parametrize

from normops import lookups
from normops.layers import normalise
from normops.ops import OPS

__all__ = ["LayerNorm", "RMSNorm", "patch"]

_LAYER_NORM, _RMS_NORM = OPS["layer_norm", "forward"], OPS["rms_norm", "forward"]


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, on normops' kernels for plain dense tensors."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return functional.layer_norm(
                input, self.normalized_shape, self.weight, self.bias, self.eps
            )
        weight, bias = _parameter(self, "weight"), _parameter(self, "bias")
        y: Tensor = normalise(_LAYER_NORM, input, self.normalized_shape, weight, bias, self.eps)
        return y


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, on normops' kernels for plain dense tensors."""

    def forward(self, x: Tensor) -> Tensor:
        if is_scripting():
            return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)
        weight = _parameter(self, "weight")
        y: Tensor = normalise(_RMS_NORM, x, self.normalized_shape, weight, None, self.eps)
        return y


_LAYERS = LayerNorm, RMSNorm
lookups.treat_as_their_bases(_LAYERS)


def _parameter(layer: torch.nn.Module, name: str) -> Any:
    """`getattr`, which finds a module's parameter only after a slow, failed look-up."""
    if type(layer) in _LAYERS and name not in layer.__dict__ and name in layer._parameters:
        return layer._parameters[name]
    return getattr(layer, name)


def patch(model: torch.nn.Module) -> int:
    """Swap each LayerNorm and RMSNorm in `model` for normops', and return how many there were.

    Only the class of a layer changes, so its parameters, hooks and every reference to it
    stay. A layer with a `forward` of its own is left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = [module for module in model.modules() if _runs_torchs_forward(module)]
    for layer in layers:
        layer.__class__ = _class_for(layer)
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            _leave_fused_path(module)
    return len(layers)


def _runs_torchs_forward(module: torch.nn.Module) -> bool:
    forward = inspect.getattr_static(module, "forward")  # A scripted part may have none to get.
    originals = torch.nn.LayerNorm.forward, torch.nn.RMSNorm.forward
    return forward in originals


def _class_for(layer: torch.nn.Module) -> Any:
    current: type = type(layer)
    if not parametrize.is_parametrized(layer):
        return _replacement(current)
    # torch made this class for the one layer, and returns to its first base afterwards.
    base = _replacement(parametrize.type_before_parametrizations(layer))
    return type(current.__name__, (base,), dict(vars(current)))


@functools.cache
def _replacement(original: type) -> Any:
    ours = LayerNorm if issubclass(original, torch.nn.LayerNorm) else RMSNorm
    if original is ours.__base__:
        return ours

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    members = {"forward": ours.forward, "__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (original, ours), members)


def _blank(original: type) -> Any:
    """For pickle, which cannot find a class that was made at run time by its name."""
    return object.__new__(_replacement(original))


def _leave_fused_path(layer: torch.nn.TransformerEncoderLayer) -> None:
    """In inference this layer would hand its norms' weights to one kernel of torch's own.

    It does not if any of its modules has a hook. `out_proj` is never called, so one there is free.
    """
    norms = getattr(layer, "norm1", None), getattr(layer, "norm2", None)
    unused = getattr(getattr(layer, "self_attn", None), "out_proj", None)
    if unused is None or not any(isinstance(norm, _LAYERS) for norm in norms):
        return
    if _do_nothing not in unused._forward_pre_hooks.values():
        unused.register_forward_pre_hook(_do_nothing)


def _do_nothing(module: Any, inputs: tuple[Tensor]) -> None:
    return None
