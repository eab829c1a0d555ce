"""Accurate, fast normalization kernels behind one interface."""

from typing import TYPE_CHECKING, Any

from normops import pool, registry
from normops.adapters import backend, native
from normops.errors import UnavailableError, UnknownBackendError, UnsupportedError
from normops.functional import (
    add_layer_norm,
    add_rms_norm,
    gated_rms_norm,
    gated_rms_norm_backward,
    layer_norm,
    layer_norm_backward,
    modulated_layer_norm,
    modulated_layer_norm_backward,
    quantized_rms_norm,
    rms_norm,
    rms_norm_backward,
)
from normops.interface import Backend, Limits, Wrapper
from normops.registry import register
from normops.runtime import import_module as _import_module
from normops.runtime.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from normops import nn as nn

__all__ = [
    "Backend",
    "Limits",
    "UnavailableError",
    "UnknownBackendError",
    "UnsupportedError",
    "Wrapper",
    "add_layer_norm",
    "add_rms_norm",
    "backend",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "get_num_threads",
    "layer_norm",
    "layer_norm_backward",
    "modulated_layer_norm",
    "modulated_layer_norm_backward",
    "native",
    "pool",
    "quantized_rms_norm",
    "register",
    "registry",
    "rms_norm",
    "rms_norm_backward",
    "set_num_threads",
]


def __getattr__(name: str) -> Any:
    if name == "nn":  # It imports torch.
        return _import_module("normops.nn")
    raise AttributeError(f"module 'normops' has no attribute {name!r}")
