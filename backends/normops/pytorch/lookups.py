"""Tells the parts of torch that look a layer up by its exact class about our subclasses."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch


def treat_as_their_bases(layers: tuple[type[torch.nn.Module], ...]) -> None:
    """Each of `layers` is quantized, and is a leaf for `torch.fx`, as torch's own class is."""
    _quantize_alike(layers)
    _keep_as_leaves(layers)


def _quantize_alike(layers: tuple[type[torch.nn.Module], ...]) -> None:
    """A layer that is not in this table stays in floating point, and is fed quantized tensors."""
    tables = sys.modules.get("torch.ao.quantization.quantization_mappings")  # torch imports it.
    quantized = getattr(tables, "DEFAULT_STATIC_QUANT_MODULE_MAPPINGS", {})
    for layer in layers:
        if (base := layer.__bases__[-1]) in quantized:
            quantized[layer] = _unless_in_a_form(quantized[base])


def _unless_in_a_form(counterpart: Any) -> Any:
    """torch's quantized layer knows no offset and no axis, and would drop them without a word."""

    class Guarded:
        @staticmethod
        def from_float(layer: Any, *arguments: Any, **keywords: Any) -> Any:
            if layer._offset or layer._axis is not None:
                raise TypeError(f"torch cannot quantize {layer}; set its qconfig to None")
            return counterpart.from_float(layer, *arguments, **keywords)

    return Guarded


def _keep_as_leaves(layers: tuple[type[torch.nn.Module], ...]) -> None:
    """fx has no table of leaves: it traces into every class from outside `torch.nn`.

    The tracer of FX quantization has its own rule. It finds torch's function inside our layers,
    and quantizes that.
    """
    original = torch.fx.Tracer.is_leaf_module

    @functools.wraps(original)
    def is_leaf_module(self: Any, m: torch.nn.Module, module_qualified_name: str) -> bool:
        return type(m) in layers or original(self, m, module_qualified_name)

    torch.fx.Tracer.is_leaf_module = is_leaf_module  # type: ignore[method-assign]
