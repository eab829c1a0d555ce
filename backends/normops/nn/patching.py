"""Swaps a model's norms for normops', and back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from normops.nn.modules import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm
from normops.pytorch import layers
from normops.pytorch.hand_written import Recogniser, parameter_names, recogniser_for
from normops.pytorch.norms import Norm
from normops.pytorch.swapping import ORIGINAL, swapped_class
from normops.pytorch.watching import NotSwappableError

_LAYERS = LayerNorm, RMSNorm
_TORCHS = torch.nn.LayerNorm.forward, torch.nn.RMSNorm.forward


def patch(model: torch.nn.Module) -> int:
    """Swap each LayerNorm and RMSNorm in `model` for normops', and return how many there were.

    That includes any layer whose own code is shown to compute one, whatever its class is called.
    Only the class of a layer changes, so its parameters, hooks and every reference to it stay.
    """
    swaps = {}
    for layer in _modules(model):
        with contextlib.suppress(NotSwappableError):
            if not _is_ours(layer):
                swaps[layer] = _class_for(layer)
    for layer, cls in swaps.items():
        _change_class(layer, cls)
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            _leave_fused_path(module)
    return len(swaps)


def unpatch(model: torch.nn.Module) -> int:
    """Undo `patch`, and return how many layers got their own class back."""
    # A layer that was built as one of ours has set its form.
    patched = [each for each in _modules(model) if _is_ours(each) and "_form" not in vars(each)]
    for layer in patched:
        current = parametrize.type_before_parametrizations(layer)
        _change_class(layer, _keeping_parametrizations(layer, _original(current)))
    for hooks in (module._forward_pre_hooks for module in model.modules()):
        for key in [key for key, hook in hooks.items() if hook is _do_nothing]:
            del hooks[key]
    return len(patched)


def recognise(layer: torch.nn.Module, x: Tensor, gate: Tensor | None = None) -> Norm:
    """What a layer computes on x. Raises `NotSwappableError` with the reason, if `patch` would not
    run a kernel of ours for this call."""
    cls = _original(type(layer))
    _require_class_forward(layer)
    if not layers.takes({"x": x, "gate": gate}) or not x.numel():
        raise NotSwappableError("normops has no kernel for such a tensor")
    if inspect.getattr_static(cls, "forward") in (*_TORCHS, *(each.forward for each in _LAYERS)):
        form = getattr(layer, "_form", (0.0, None))
        return layers.torchs_norm(layer, x, isinstance(layer, torch.nn.LayerNorm), form)
    recogniser = _recogniser(layer, cls)
    recogniser.of_any_input(layer)
    return recogniser.of_call(layer, x, gate)


def _modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.modules())


def _is_ours(layer: torch.nn.Module) -> bool:
    forward = inspect.getattr_static(type(layer), "forward", None)
    ours = LayerNorm, RMSNorm, AddLayerNorm, AddRMSNorm
    return hasattr(type(layer), ORIGINAL) or any(forward is each.forward for each in ours)


def _original(cls: type) -> type:
    return cls.__bases__[-1] if cls in _LAYERS else vars(cls).get(ORIGINAL, cls)


def _bound_forwards(layer: torch.nn.Module) -> list[str]:
    """The attributes in which a wrapper, such as accelerate's hook, keeps the layer's forward."""
    forward = inspect.getattr_static(type(layer), "forward", None)
    return [
        name
        for name, value in vars(layer).items()
        if inspect.ismethod(value)
        if value.__self__ is layer and value.__func__ is forward
    ]


def _require_class_forward(layer: torch.nn.Module) -> None:
    if "forward" in vars(layer) and not _bound_forwards(layer):
        raise NotSwappableError("the instance has a forward of its own")


def _change_class(layer: torch.nn.Module, cls: Any) -> None:
    names = _bound_forwards(layer)
    layer.__class__ = cls
    vars(layer).update(dict.fromkeys(names, types.MethodType(cls.forward, layer)))


def _recogniser(layer: torch.nn.Module, cls: type) -> Recogniser:
    forward = inspect.getattr_static(cls, "forward", None)  # A scripted part may have none to get.
    if not inspect.isfunction(forward) or forward.__module__.startswith("torch."):
        raise NotSwappableError("it is not a LayerNorm or an RMSNorm")
    if layer._modules:
        raise NotSwappableError("it holds other layers")
    return recogniser_for(cls)


def _class_for(layer: torch.nn.Module) -> Any:
    _require_class_forward(layer)
    if inspect.getattr_static(cls := type(layer), "forward", None) in _TORCHS:
        original = parametrize.type_before_parametrizations(layer)
        return _keeping_parametrizations(layer, _replacement(original))
    _recogniser(layer, cls).of_any_input(layer)
    return swapped_class(cls, parameter_names(layer))  # type: ignore[arg-type]


def _keeping_parametrizations(layer: torch.nn.Module, base: type) -> type:
    if not parametrize.is_parametrized(layer):
        return base
    # torch made this class for the one layer, and returns to its first base afterwards.
    return type(type(layer).__name__, (base,), dict(vars(type(layer))))


@functools.cache
def _replacement(original: type) -> Any:
    ours = LayerNorm if issubclass(original, torch.nn.LayerNorm) else RMSNorm
    if original in ours.__bases__:
        return ours

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    members: dict[str, Any] = {
        "forward": ours.forward,
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        ORIGINAL: original,
    }
    members["__constants__"] = [*getattr(original, "__constants__", ()), "_offset", "_axis"]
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
