"""Drop-in replacements for PyTorch's LayerNorm and RMSNorm."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.utils import parametrize

from normops.operations import OPS
from normops.operations.options import AXIS, OFFSET
from normops.peers import torch_layers
from normops.pytorch import lookups
from normops.pytorch.layers import add_and_normalise, normalise

__all__ = ["AddLayerNorm", "AddRMSNorm", "LayerNorm", "RMSNorm", "patch"]

_LAYER_NORM, _RMS_NORM = OPS["layer_norm", "forward"], OPS["rms_norm", "forward"]
_ADD_LAYER_NORM, _ADD_RMS_NORM = OPS["add_layer_norm", "forward"], OPS["add_rms_norm", "forward"]


class _WithForm:
    """Adds an offset and an axis to one of PyTorch's layers.

    They are kept under private names, since a layer that is patched may use the plain ones.
    """

    _offset = 0.0
    _axis = None
    _form = _offset, _axis
    """The same again, which is quicker to pass. TorchScript reads the other two."""

    def _set_form(self: Any, offset: float, axis: int | None) -> None:
        self._offset, self._axis = self._form = OFFSET.check(offset), AXIS.check(axis)
        if axis is not None and len(shape := self.normalized_shape) != 1:
            raise ValueError(f"with an axis, normalized_shape must be one size; got {shape}")
        _start_at_scale_one(self)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        _start_at_scale_one(self)

    def extra_repr(self) -> str:
        text: str = super().extra_repr()  # type: ignore[misc]
        text += f", offset={self._offset}" * bool(self._offset)
        return text + f", axis={self._axis}" * (self._axis is not None)


def _start_at_scale_one(layer: Any) -> None:
    if layer._offset and layer.weight is not None:
        torch.nn.init.constant_(layer.weight, 1 - layer._offset)


class LayerNorm(_WithForm, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, on normops' kernels for plain dense tensors.

    Args:
        offset: The scale is `offset + weight`, and the weight starts at `1 - offset`.
        axis: The one axis to normalise, such as 1 for a channels-first layer.
    """

    __constants__ = [*torch.nn.LayerNorm.__constants__, "_offset", "_axis"]  # noqa: RUF012

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        offset: float = 0.0,
        axis: int | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self._set_form(offset, axis)

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return torch_layers.normalise(
                input,
                list(self.normalized_shape),
                self.weight,
                self.bias,
                self.eps,
                True,
                self._offset,
                self._axis,
            )
        weight, bias = _weight_and_bias(self)
        operands = {"x": input, "gamma": weight, "beta": bias}
        y: Tensor = normalise(_LAYER_NORM, operands, self.normalized_shape, self.eps, self._form)
        return y


class RMSNorm(_WithForm, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, on normops' kernels. It takes `offset` and `axis` as `LayerNorm` does."""

    __constants__ = [*torch.nn.RMSNorm.__constants__, "_offset", "_axis"]  # noqa: RUF012

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        offset: float = 0.0,
        axis: int | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self._set_form(offset, axis)

    def forward(self, x: Tensor) -> Tensor:
        if is_scripting():
            return torch_layers.normalise(
                x,
                list(self.normalized_shape),
                self.weight,
                None,
                self.eps,
                False,
                self._offset,
                self._axis,
            )
        operands = {"x": x, "gamma": _weight(self)}
        y: Tensor = normalise(_RMS_NORM, operands, self.normalized_shape, self.eps, self._form)
        return y


class AddLayerNorm(LayerNorm):
    """Returns `LayerNorm(x + residual)` and that sum. The residual may stay in float32."""

    def forward(self, x: Tensor, residual: Tensor) -> Any:  # type: ignore[override]
        operands = {"x": x, "residual": residual, "gamma": self.weight, "beta": self.bias}
        return add_and_normalise(
            _ADD_LAYER_NORM, operands, self.normalized_shape, self.eps, self._form
        )


class AddRMSNorm(RMSNorm):
    """Returns `RMSNorm(x + residual)` and that sum. The residual may stay in float32."""

    def forward(self, x: Tensor, residual: Tensor) -> Any:  # type: ignore[override]
        operands = {"x": x, "residual": residual, "gamma": self.weight}
        return add_and_normalise(
            _ADD_RMS_NORM, operands, self.normalized_shape, self.eps, self._form
        )


_LAYERS = LayerNorm, RMSNorm
lookups.treat_as_their_bases(_LAYERS)


def _weight(layer: torch.nn.Module) -> Any:
    """`getattr` finds a module's parameter only after a slow, failed look-up."""
    state = layer.__dict__
    if (
        type(layer) is RMSNorm
        and "weight" not in state
        and "weight" in (own := state["_parameters"])
    ):
        return own["weight"]
    return layer.weight


def _weight_and_bias(layer: torch.nn.Module) -> tuple[Any, Any]:
    """Likewise."""
    state = layer.__dict__
    if type(layer) is LayerNorm and "weight" not in state and "bias" not in state:
        own = state["_parameters"]
        if "weight" in own and "bias" in own:
            return own["weight"], own["bias"]
    return layer.weight, layer.bias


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
    if original in ours.__bases__:
        return ours

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    members: dict[str, Any] = {
        "forward": ours.forward,
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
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
