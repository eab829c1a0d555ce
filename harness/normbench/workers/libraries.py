"""The code that a process has loaded, so that a later run can tell whether any of it changed."""

from __future__ import annotations

import functools
import sys
import sysconfig
import zlib
from pathlib import Path

import psutil

import normops
from normops.runtime.disk_cache import source_hash

_OURS = ("normbench", "normops")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def files() -> dict[str, Path]:
    """Every shared library, and every module that is not Python's own or ours, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] not in (*_OURS, "__main__"):
            path = Path(file)
            if path.is_absolute() and (
                _is_installed(path) or not path.is_relative_to(_STANDARD_LIBRARY)
            ):
                found[name] = path
    for region in getattr(psutil.Process(), "memory_maps", list)():  # macOS has none.
        path = Path(region.path)
        if {".so", ".dll"} & set(path.suffixes) and "lib-dynload" not in path.parts:
            found[_library_name(path, found)] = path
    return found


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _library_name(path: Path, taken: dict[str, Path]) -> str:
    name = f"{path.name.partition('.')[0]}.so"
    return name if name not in taken else f"{path.parent.name}/{name}"


def fingerprints(loaded: dict[str, Path]) -> dict[str, str]:
    """A checksum of each. An installed package's Python files count by its version."""
    found = {}
    for name, path in loaded.items():
        if name.endswith(".so") or not _is_installed(path):
            found[name] = _checksum(path)
        elif "." not in name:
            found[name] = (
                str(vars(sys.modules[name]).get("__version__", "")) + f"/{_checksum(path)}"
            )
    if "normops.kernels" in sys.modules:
        found["normops"] = source_hash(Path(normops.__file__).parent)
    return found


@functools.cache
def _checksum(path: Path) -> str:
    total = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                total = zlib.crc32(block, total)
    except OSError:  # It was built in a temporary folder, or lies in a zip file.
        return "unreadable"
    return f"{total:08x}"
