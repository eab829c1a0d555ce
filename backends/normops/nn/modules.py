"""Subclasses of PyTorch's LayerNorm and RMSNorm, on normops' kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]

from normops.operations import OPS
from normops.operations.options import AXIS, OFFSET
from normops.peers import torch_layers
from normops.pytorch import lookups
from normops.pytorch.layers import add_and_normalise, forward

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
        y: Tensor = forward(_LAYER_NORM, self, input, LayerNorm)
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
        y: Tensor = forward(_RMS_NORM, self, x, RMSNorm)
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


lookups.treat_as_their_bases((LayerNorm, RMSNorm))
