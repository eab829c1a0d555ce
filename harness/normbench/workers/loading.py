"""Finds a backend by name or in a file, and describes it."""

from __future__ import annotations

import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import normops
from normbench.workers import backend_file
from normbench.workers.copy_limit import COPY, CopyLimit
from normbench.workers.messages import Description
from normbench.workers.objects import Pickled
from normops import Backend, UnknownBackendError, Wrapper, registry
from normops.registry import Source
from normops.runtime.disk_cache import source_hash


def load(source: Source | Pickled) -> tuple[Backend, Description]:
    before, files, pickled = set(sys.modules), {}, b""
    if source == COPY:
        backend: Backend = CopyLimit()
    elif isinstance(source, Pickled):
        backend, pickled = registry.as_backend(source.load()), source.content
    elif not isinstance(source, str):
        backend = registry.as_backend(source)
    elif place := backend_file.split(source):
        module, files = backend_file.run(place[0]), backend_file.sources(place[0])
        if not hasattr(module, place[1]):
            raise UnknownBackendError(f"{place[0].name} defines nothing named {place[1]!r}")
        backend = registry.as_backend(getattr(module, place[1]))
    else:
        backend = registry.get(source)
    imported = (
        {name: sys.modules[name] for name in set(sys.modules) - before} if files or pickled else {}
    )
    libraries = [name for name, m in imported.items() if "." not in name and _version_of(m)]
    return backend, Description(
        tuple(backend.ops),
        tuple(backend.options),
        tuple(backend.directions),
        tuple(backend.dtypes),
        {device: backend.unavailable(device) or "" for device in backend.devices},
        backend.backward_by_autograd,
        backend.tight,
        backend.by_default,
        backend.writes_out,
        backend.compile_seconds,
        _digest(backend, files.values(), pickled),
        _versions(sorted({"numpy", *backend.requires, *libraries} - sys.stdlib_module_names)),
    )


def _digest(backend: Backend, sources: Iterable[bytes], pickled: bytes) -> str:
    parts, module = list(sources), inspect.getmodule(backend.source)
    if not parts and module and (file := getattr(module, "__file__", None)):
        path = Path(file).parent if Path(file).stem == "__init__" else Path(file)
        parts.append(source_hash(path).encode())
    if not isinstance(backend, Wrapper):  # It is timed through the library's functions.
        parts.append(source_hash(Path(normops.__file__).parent).encode())
    return hashlib.sha256(b"\0".join(parts) + pickled).hexdigest()[:16]


def _version_of(module: ModuleType) -> str:
    return str(getattr(module, "__dict__", {}).get("__version__", ""))


def _versions(modules: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in modules:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:  # CuPy's distribution has another name.
            if name in sys.modules:
                found[name] = _version_of(sys.modules[name])
    return found
