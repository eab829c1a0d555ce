"""A user's backend file: how it is named, imported, and which other files belong to it."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import re
import sys
import zlib
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from normbench.records.tuned_names import untuned

_NATIVE = (".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hh", ".hpp", ".cuh")


def split(spec: str) -> tuple[Path, str] | None:
    """The file, and the name with any parameters, in "path.py:name". None for other backends."""
    path = untuned(spec).rpartition(":")[0]
    return (Path(path), spec[len(path) + 1 :]) if path.endswith(".py") else None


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
    """The file first, then each module or package beside it that an import statement names.

    Native sources that these name come too, with the headers beside them that they include.
    """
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
            files += _native_files(file, found[key], root, found)
            for name in _imported(found[key]):
                if not PathFinder.find_spec(name, libraries):
                    files += [*_files_of(root, name), *_files_of(path.parent, name)]
    return found


def _native_files(file: Path, text: bytes, root: Path, known: Mapping[str, bytes]) -> list[Path]:
    """Those under `root` that `file` names in quotes or brackets: beside it, or after an -I."""
    names = re.findall(rb"[\"'<]([^\"'<>\n\0]{1,200}\.\w{1,3})(?=[\"'>])", text)
    folders = [file.parent] + [
        (root / key).parent / os.fsdecode(folder)
        for key, content in known.items()
        for folder in re.findall(rb"[\"' ]-I[\"', ]*([\w./-]{1,200})", content)
    ]
    paths = [
        Path(os.path.normpath(folder / name))
        for name in map(os.fsdecode, names)
        for folder in folders * name.endswith(_NATIVE)
    ]
    return [path for path in paths if path.is_relative_to(root) and path.is_file()]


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
