"""Compiled kernels on disk, keyed on everything that went into them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from normops.runtime.forks import postpone_forks


@postpone_forks()  # Finding the home folder can import a module.
def directory() -> Path:
    if chosen := os.environ.get("NORMOPS_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "normops"


@functools.cache
def source_hash(path: Path) -> str:
    """A digest of a source file, or of all source files in and under a folder."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    sources = [file.read_bytes() for file in files if file.suffix in (".py", ".cu", ".cuh")]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:16]


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk if it was built before under the same `repr(key)`.

    A damaged entry fails zlib's checksum and is rebuilt. A cache that cannot be written
    only costs time.
    """
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, RuntimeError, zlib.error):
        return zlib.decompress((directory() / name).read_bytes())
    data = build()
    with contextlib.suppress(OSError, RuntimeError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = directory() / f"{name}.{os.urandom(8).hex()}"
        draft.write_bytes(zlib.compress(data))
        draft.replace(directory() / name)
    return data
