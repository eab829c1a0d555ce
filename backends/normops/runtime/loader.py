"""Loads compiled units into the process. Numba is imported only for a unit not yet cached."""

from __future__ import annotations

import functools
import importlib.util
import sys
import sysconfig
from pathlib import Path

import llvmlite
import numpy as np
from llvmlite import binding

from normops.errors import UnavailableError
from normops.runtime import disk_cache, import_module, postpone_signals, target, threads
from normops.runtime.records import Test


def _numba_version() -> str:
    """A digest of the file that holds it. Importing Numba takes longer than a whole warm start."""
    spec = importlib.util.find_spec("numba")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'numba'", name="numba")
    return disk_cache.source_hash(Path(spec.origin).with_name("_version.py"))


_KEY = (
    # The whole package, since kernels take constants from outside their own folder.
    disk_cache.source_hash(Path(__file__).parents[1]),
    threads.MAX_THREADS,  # As imported, which was earlier. It sizes an array on the stack.
    # Compiled code reads Python's and NumPy's objects at fixed offsets.
    (sysconfig.get_config_var("SOABI"), getattr(sys, "abiflags", ""), object.__basicsize__),
    (sys.implementation.cache_tag, np.__version__, _numba_version(), llvmlite.__version__),
    (binding.get_process_triple(), target.cpu()),
)
"""Everything but the module and the variant that the machine code depends on."""


def _compile(module: str, variant: object) -> bytes:
    import_module("numba")
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.registry import cpu_target

    # Numba makes this under a lock that it takes before the compiler lock. Keep to that order.
    _ = cpu_target.target_context
    with global_compiler_lock:  # A fork waits for this lock, and so for the imports too.
        from normops.runtime.compiled.compiler import compile_unit

        return compile_unit(module, variant)


@functools.cache
@postpone_signals()
def load(module: str, variant: object, works: Test) -> dict[str, int]:
    """Load what `exports(variant)` of a module lists. Gives addresses by name.

    Freshly compiled code is used and cached only if it `works`. Threads that ask at once may
    each load a copy. Every copy stays valid for good.
    """
    link = functools.cache(_link)

    def build() -> bytes:
        code = _compile(module, variant)
        if not works(variant, link(code)):
            raise UnavailableError(
                f"a kernel that was compiled for {target.cpu()[0]} gives a wrong result on a known "
                f"row, and is not used: {module}, {variant}. Install the release of Numba that "
                "normbench asks for, or pass backend='numpy'"
            )
        return code

    return link(disk_cache.cached((module, variant, _KEY), build))


def _link(unit: bytes) -> dict[str, int]:
    names, _, code = unit.partition(b"\n")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target.machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    found = {
        name: engine.get_function_address(f"normops_{name}") for name in names.decode().split()
    }
    engine.detach()  # Never freed: threads may be running its code while Python exits.
    return found
