"""Loads compiled units into the process. Numba is imported only for a unit not yet cached."""

from __future__ import annotations

import functools
import sys
from pathlib import Path

import llvmlite
from llvmlite import binding

from normops import disk_cache
from normops.numba_backend import target

_EXPORTS = (
    *("work", "work_strips", "finish", "gather"),
    *("entry", "serve", "member", "fingerprint", "new_tensor"),
)


@functools.cache
def load(module: str, variant: object = None) -> dict[str, int]:
    """Load what `exports(variant)` of a kernel module lists. Gives addresses by name."""
    sources = disk_cache.source_hash(Path(__file__).parent)
    platform = binding.get_process_triple(), target.cpu(), sys.implementation.cache_tag

    def build() -> bytes:
        from normops.numba_backend.kernels.compiler import compile_unit

        return compile_unit(module, variant)

    code = disk_cache.cached((module, variant, sources, platform, llvmlite.__version__), build)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target.machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = {name: engine.get_function_address(f"normops_{name}") for name in _EXPORTS}
    engine.detach()  # Never freed: threads may be running its code while Python exits.
    return addresses
