"""Backends by name. Each is imported on first use, so a broken one affects no other."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from normops.adapters import adapt
from normops.errors import UnavailableError, UnknownBackendError
from normops.interface import Backend
from normops.runtime import postpone_forks

Source: TypeAlias = Backend | type[Backend] | Callable[..., Any] | str

ENTRY_POINT_GROUP = "normbench.backends"
DEFAULTS = {"cpu": "numba", "cuda": "cupy"}
"""The backend that `backend=None` means on each device."""

_sources: dict[str, Source] = {}
_loaded: dict[str, Backend] = {}


def register(name: str, source: Source) -> None:
    """Add a backend: an instance, a class, a function, or "module:name" of one."""
    if name in _sources:
        raise ValueError(f"a backend named {name!r} is already registered")
    _sources[name] = source


def names() -> list[str]:
    """The names of all backends, whether or not they can run here."""
    _discover()
    return list(_sources)


def registered(name: str) -> Source | None:
    """What `register` was given for `name` in this process, without loading it."""
    return _sources.get(name)


def source(name: str) -> Source:
    """What was registered as `name`, by a program or by a package, without loading it."""
    if name not in _sources and name not in names():
        raise UnknownBackendError(f"backend must be one of {', '.join(names())}; got {name!r}")
    return _sources[name]


def get(name: str) -> Backend:
    """The backend registered as `name`."""
    if name not in _loaded:
        found = source(name)
        try:
            loaded = as_backend(found)
        except Exception as error:
            raise UnavailableError(
                f"backend {name!r} failed to load: {type(error).__name__}: {error}"
            ) from error
        loaded.name = name
        _loaded.setdefault(name, loaded)  # Threads that raced here all get the same one.
    return _loaded[name]


def as_backend(
    source: Source, op: str = "", parameters: Mapping[str, Any] | None = None
) -> Backend:
    """The backend that `source` stands for.

    Args:
        op: The operation of a torch class, in place of the one that it is recognised as.
        parameters: Values for its tuning parameters: keywords, or macros for native code.
    """
    with postpone_forks():  # Not signals too: someone else's import may never end.
        found = pkgutil.resolve_name(source) if isinstance(source, str) else source
    return adapt(found, op, parameters or {})


@functools.cache
@postpone_forks()
def _discover() -> None:
    from importlib.metadata import entry_points  # Slow, and most programs never need it.

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        _sources.setdefault(entry.name, entry.value)


register("numpy", "normops.kernels.numpy.backend:NumpyBackend")
register("numba", "normops.kernels.numba.backend:NumbaBackend")
register("torch", "normops.peers.torch_eager:TorchBackend")
register("cupy", "normops.kernels.cuda.backend:CupyBackend")
register("torch-compile", "normops.peers.torch_compile:TorchCompileBackend")
register("onnxruntime", "normops.peers.onnx_runtime:OnnxRuntimeBackend")
register("jax", "normops.peers.jax_xla:JaxBackend")
register("openvino", "normops.peers.open_vino:OpenVinoBackend")
