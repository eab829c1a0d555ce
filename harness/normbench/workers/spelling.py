"""Refuses a mistyped backend at once, without importing anything of the user's."""

from __future__ import annotations

import ast
import difflib
import pkgutil
import re
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from normbench.errors import UsageError
from normbench.records.tuned_names import untuned
from normbench.workers.backend_file import split
from normops import UnknownBackendError, registry

_MAKES_NAMES = {"*", "__getattr__", "exec", "globals", "locals", "modules", "setattr", "vars"}
"""Code that has one of these words may define a name that it does not spell out."""


def is_built_in(name: str) -> bool:
    return str(registry.registered(name)).startswith("normops.")


def nothing_named(where: str, name: str, known: Iterable[str]) -> str:
    return f"{where} defines nothing named {name!r}{_suggestion(name, known)}"


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def require_known(spec: str, remote: bool) -> None:
    """What only an import can tell is left to the worker. `remote` machines have other packages."""
    spec = untuned(spec)
    if spec.endswith(".py"):
        raise UsageError(f"name the function too, as in {spec}:layer_norm")
    if re.search(r"\.(c|cc|cpp|cu)(:\w*)?$", spec):
        raise UsageError(f"{spec} needs a line of Python: name a normops.native(...) in a .py file")
    if place := split(spec):
        if not place[0].is_file():
            raise UsageError(f"backend {spec}: there is no file {place[0]}")
        _require_name(place[0], place[1], place[0].name)
    elif ":" in spec and not remote:
        module, _, name = spec.partition(":")
        if file := _file_of(module):
            _require_name(file, name, module)
    elif not remote:
        try:
            registry.source(spec)
        except UnknownBackendError as error:
            raise UsageError(f"{error}{_suggestion(spec, registry.names())}") from None


def _file_of(module: str) -> Path | None:
    """Its source, if that is where its name says."""
    top, *parts = module.split(".")
    if not all(part.isidentifier() for part in (top, *parts)):
        raise UsageError(f"{module!r} is neither a module nor a file that ends in .py")
    if top == "__main__":
        return None
    if not (found := find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])):
        raise UsageError(f"there is no module {top}")
    for part in parts:
        folders = list(found.submodule_search_locations or ())
        inner = next(filter(None, (_module_in(Path(folder), part) for folder in folders)), None)
        if inner is None:
            # A package may make a module up as it is imported, but hardly one with such a name.
            if hint := _suggestion(part, (each.name for each in pkgutil.iter_modules(folders))):
                raise UsageError(f"there is no module {module}{hint}")
            return None
        found = inner
    return Path(found.origin) if found.origin and found.origin.endswith(".py") else None


def _module_in(folder: Path, name: str) -> ModuleSpec | None:
    finder = pkgutil.get_importer(str(folder))
    return finder.find_spec(name) if finder else None


def _require_name(file: Path, name: str, where: str) -> None:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # Importing it will tell.
        return
    attributes = "id", "name", "asname", "attr"
    words = {
        word for node in nodes for a in attributes if isinstance(word := getattr(node, a, 0), str)
    }
    spelt = {part for word in words for part in word.split(".")}
    if name.partition(".")[0] not in spelt and not spelt & _MAKES_NAMES:
        raise UsageError(nothing_named(where, name, spelt))
