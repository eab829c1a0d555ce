"""Finds a backend by name or in a file, and describes it."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import operator
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import normops
from normbench.records.tuned_names import parameters_of, untuned
from normbench.workers import backend_file
from normbench.workers.copy_limit import COPY, CopyLimit
from normbench.workers.engine import ThroughEngine
from normbench.workers.messages import Description
from normbench.workers.objects import Pickled
from normbench.workers.spelling import is_built_in, nothing_named
from normops import Backend, UnknownBackendError, Wrapper, registry
from normops.runtime import triton_interpreter
from normops.runtime.disk_cache import source_hash


@dataclass(frozen=True)
class Choice:
    """A backend, and how the command asks for it."""

    source: Any
    op: str = ""
    """The operation of a class, in place of the one that it is recognised as."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    through_engine: bool = False


def load(choice: Choice) -> tuple[Backend, Description]:
    before, source, parameters = set(sys.modules), choice.source, choice.parameters
    files, pickled = {}, b""
    triton_interpreter.arrange()
    if isinstance(source, Pickled):
        source, pickled = source.load(), source.content
    elif source == COPY:
        source = CopyLimit()
    elif isinstance(source, str):
        source, parameters = untuned(source), parameters_of(source)
        if place := backend_file.split(source):
            module, files = backend_file.run(place[0]), backend_file.sources(place[0])
            source = _attribute(module, place[1], place[0].name)
        elif ":" in source:
            name, _, attribute = source.partition(":")
            source = _attribute(_imported(name), attribute, name)
        else:
            source = _registered(source, choice.op, parameters)
            parameters = {}
    backend = registry.as_backend(source, choice.op, parameters)
    if choice.through_engine:
        backend = ThroughEngine(backend)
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
        backend.limits,
        backend.interpreted,
        tuple(backend.notes),
        pays_engine=backend.backward_by_autograd and backend.frameworks == ("torch",),
        fits_engine=backend.differentiable or not isinstance(backend, Wrapper),
    )


def _registered(name: str, op: str, parameters: Mapping[str, Any]) -> Backend:
    """One that does not load is unavailable, not wrong: the user may not have asked for it."""
    if parameters or (op and not is_built_in(name)):
        with contextlib.suppress(ImportError):
            return registry.as_backend(registry.source(name), op, parameters)
    return registry.get(name)


def _imported(name: str) -> ModuleType:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # Last, so that it hides no library.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise UnknownBackendError(f"there is no module {error.name}") from None
        raise


def _attribute(module: ModuleType, name: str, where: str) -> Any:
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise UnknownBackendError(nothing_named(where, name, dir(module))) from None


def _digest(backend: Backend, sources: Iterable[bytes], pickled: bytes) -> str:
    parts, module = list(sources), inspect.getmodule(backend.source)
    parts += [backend.source] if isinstance(backend.source, bytes) else []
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
