"""Drop-in replacements for PyTorch's LayerNorm and RMSNorm."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from normops.dispatch import run
from normops.ops import OPS, Op

__all__ = ["LayerNorm", "RMSNorm", "patch"]

_LAYER_NORM, _RMS_NORM = OPS["layer_norm", "forward"], OPS["rms_norm", "forward"]
_EPS32, _EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on normops' kernels."""

    def forward(self, input: Tensor) -> Tensor:
        try:  # A module's parameters are otherwise found only after a slow, failed look-up.
            weight, bias = self.__getattr__("weight"), self.__getattr__("bias")
        except AttributeError:  # They are pruned or parametrized.
            weight, bias = self.weight, self.bias
        return _normalise(_LAYER_NORM, input, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on normops' kernels."""

    def forward(self, x: Tensor) -> Tensor:
        eps = self.eps
        if eps is None:
            eps = _EPS64 if x.dtype is torch.float64 else _EPS32
        return _normalise(_RMS_NORM, x, self.normalized_shape, self.weight, None, eps)


def _normalise(
    op: Op, x: Tensor, shape: tuple[int, ...], weight: Any, bias: Any, eps: float
) -> Tensor:
    if x.is_nested:
        return _each_sequence(op, x, shape, weight, bias, eps)
    if weight is None and x.shape[-len(shape) :] != tuple(shape):  # A weight is checked anyway.
        raise ValueError(f"x must end in normalized_shape, {tuple(shape)}; got {tuple(x.shape)}")
    if x.is_cuda and x.dtype is not torch.float64 and torch.is_autocast_enabled("cuda"):
        x = x.float()  # As torch does. On the CPU, autocast leaves these layers alone.
    y: Tensor = run(op, x, None, weight, bias, eps, len(shape), None, None)
    return y


def _each_sequence(op: Op, x: Any, *arguments: Any) -> Tensor:
    """TransformerEncoder packs a padded batch into a nested tensor."""
    if x.layout == torch.jagged:
        values = _normalise(op, x.values(), *arguments)
        return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths())
    return torch.nested.as_nested_tensor([_normalise(op, part, *arguments) for part in x.unbind()])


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
    forward = getattr(module.forward, "__func__", None)
    originals = torch.nn.LayerNorm.forward, torch.nn.RMSNorm.forward
    return forward in originals and "forward" not in vars(module)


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

    return type(original.__name__, (original, ours), {"__reduce_ex__": reduce})


def _blank(original: type) -> Any:
    """For pickle, which cannot find a class that was made at run time by its name."""
    return object.__new__(_replacement(original))


def _leave_fused_path(layer: torch.nn.TransformerEncoderLayer) -> None:
    """In inference this layer would hand its norms' weights to one kernel of torch's own."""
    if any(isinstance(norm, LayerNorm | RMSNorm) for norm in (layer.norm1, layer.norm2)):
        layer.activation_relu_or_gelu = 0  # Read only to choose that path.
