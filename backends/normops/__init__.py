"""Accurate, fast normalization kernels behind one interface."""

from normops import pool, registry
from normops.errors import UnavailableError, UnknownBackendError, UnsupportedError
from normops.function_backend import backend
from normops.functional import layer_norm
from normops.interface import Backend
from normops.registry import register
from normops.threads import get_num_threads, set_num_threads

__all__ = [
    "Backend",
    "UnavailableError",
    "UnknownBackendError",
    "UnsupportedError",
    "backend",
    "get_num_threads",
    "layer_norm",
    "pool",
    "register",
    "registry",
    "set_num_threads",
]
