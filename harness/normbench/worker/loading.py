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
from normbench.worker.copy_limit import COPY, CopyLimit
from normbench.worker.messages import Description
from normops import Backend, UnknownBackendError, Wrapper, registry
from normops.disk_cache import source_hash
from normops.registry import Source


def split(spec: str) -> tuple[Path, str] | None:
    """The file and the name in "path.py:name". None for a registered name."""
    path, _, name = spec.rpartition(":")
    return (Path(path), name) if path.endswith(".py") else None


def load(source: Source) -> tuple[Backend, Description]:
    before, folder = set(sys.modules), None
    if source == COPY:
        backend: Backend = CopyLimit()
    elif not isinstance(source, str):
        backend = registry.as_backend(source)
    elif place := split(source):
        folder = place[0].absolute().parent
        module = _import(folder / place[0].name)
        if not hasattr(module, place[1]):
            raise UnknownBackendError(f"{place[0]} defines nothing named {place[1]!r}")
        backend = registry.as_backend(getattr(module, place[1]))
    else:
        backend = registry.get(source)
    imported = {name: sys.modules[name] for name in set(sys.modules) - before} if folder else {}
    files = sorted(_beside(folder, imported)) if folder else []
    libraries = [name for name, m in imported.items() if "." not in name and _version_of(m)]
    return backend, Description(
        tuple(backend.ops),
        tuple(backend.directions),
        tuple(backend.dtypes),
        {device: backend.unavailable(device) or "" for device in backend.devices},
        backend.tight,
        backend.by_default,
        backend.writes_out,
        backend.compile_seconds,
        _digest(backend, files),
        _versions(sorted({"numpy", *backend.requires, *libraries} - sys.stdlib_module_names)),
        tuple(file.relative_to(folder).as_posix() for file in files) if folder else (),
    )


def _import(path: Path) -> ModuleType:
    """Run the file as a module that can import its neighbours, but hides no library."""
    sys.path.append(str(path.parent))
    name = path.stem
    found = importlib.util.find_spec(name) if name.isidentifier() else None
    if name in sys.modules or found is None or found.origin != str(path):
        name = f"normbench_backend_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module


def _beside(folder: Path, modules: dict[str, ModuleType]) -> set[Path]:
    """The files of the modules that were found through `folder`."""
    found = set()
    for name, module in modules.items():
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if file.is_file() and (
            file.parent == folder or folder / name.split(".")[0] in file.parents
        ):
            found.add(file)
    return found


def _digest(backend: Backend, files: list[Path]) -> str:
    paths = list(files)
    module = inspect.getmodule(backend.source)
    if not paths and module and (file := getattr(module, "__file__", None)):
        paths.append(Path(file).parent if Path(file).stem == "__init__" else Path(file))
    if not isinstance(backend, Wrapper):  # It is timed through the library's functions.
        paths.append(Path(normops.__file__).parent)
    return hashlib.sha256("".join(map(source_hash, paths)).encode()).hexdigest()[:16]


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
