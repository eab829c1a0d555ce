"""Accurate, fast normalization kernels behind one interface."""

from normops import pool, registry
from normops.errors import UnavailableError, UnknownBackendError, UnsupportedError
from normops.function_backend import backend
from normops.functional import add_layer_norm, add_rms_norm, layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from normops.interface import Backend, Wrapper
from normops.registry import register
from normops.threads import get_num_threads, set_num_threads

__all__ = [
    "Backend",
    "UnavailableError",
    "UnknownBackendError",
    "UnsupportedError",
    "Wrapper",
    "backend",
    "get_num_threads",
    "add_layer_norm",
    "add_rms_norm",
    "layer_norm",
    "layer_norm_backward",
    "rms_norm",
    "rms_norm_backward",
    "pool",
    "register",
    "registry",
    "set_num_threads",
]
