"""A user's backend file: how it is named, imported, and which other files belong to it."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import sys
import zlib
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType


def split(spec: str) -> tuple[Path, str] | None:
    """The file and the name in "path.py:name". None for a registered name."""
    path, _, name = spec.rpartition(":")
    return (Path(path), name) if path.endswith(".py") else None


def _root(path: Path) -> Path:
    """The folder that its imports start from: its own, or that of the package it is in."""
    return next(folder for folder in path.parents if not (folder / "__init__.py").is_file())


def run(path: Path) -> ModuleType:
    """Import the file so that it finds its neighbours, but hides no library."""
    path = path.resolve()
    sys.path += dict.fromkeys(map(str, (_root(path), path.parent)))
    name = ".".join(path.relative_to(_root(path)).with_suffix("").parts)
    found = importlib.util.find_spec(name) if "." not in path.stem else None
    if found is None or found.origin != str(path):
        name = f"normbench_backend_{zlib.crc32(bytes(path))}"  # Numba's cache stores the name.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module


def sources(path: Path) -> dict[str, bytes]:
    """The file first, then each module or package beside it that an import statement names."""
    path = path.resolve()
    root = _root(path)
    files = [
        path,
        *(_files_of(root, path.relative_to(root).parts[0]) if root != path.parent else ()),
    ]
    own = root, path.parent, Path.cwd()  # `python -m` puts the current folder on the path.
    libraries = [entry for entry in sys.path if Path(entry).resolve() not in own]
    found: dict[str, bytes] = {}
    for file in files:  # The list grows.
        if (key := file.relative_to(root).as_posix()) not in found:
            found[key] = file.read_bytes()
            for name in _imported(found[key]):
                if not PathFinder.find_spec(name, libraries):
                    files += [*_files_of(root, name), *_files_of(path.parent, name)]
    return found


def _files_of(folder: Path, name: str) -> list[Path]:
    module = folder / f"{name}.py"
    return [module] if module.is_file() else sorted((folder / name).rglob("*.py"))


def _imported(source: bytes) -> list[str]:
    names = []
    with contextlib.suppress(SyntaxError, ValueError):  # Importing it will tell.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return [name.partition(".")[0] for name in names]
