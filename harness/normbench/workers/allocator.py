"""The terms on which a timed process gets memory.

Left alone, glibc returns a large block to the system when it is freed, and the next call pays a
page fault for every page. Whether it does depends on the size, on earlier calls and on the
environment, and the faults can cost several times what a kernel does. A kernel with a pool of its
own escapes them. So each timed process is started with settings under which nobody pays.
"""

from __future__ import annotations

import platform
import re
from collections.abc import Mapping

from normbench.records.results import REUSING, SYSTEM

LARGE_BYTES = 256 << 10

_TUNABLES = {
    "mmap_max": 0,  # No block gets a mapping of its own, which `free` would remove.
    "trim_threshold": 1 << 60,  # The heap never shrinks.
    "arena_max": 1,  # Other threads' arenas follow neither rule.
    "hugetlb": 1,  # Huge pages for everyone. NumPy would ask for them, and torch would not.
}
# The small remnants of an aligned allocation wait in glibc's thread cache, and keep the freed block
# from fitting the next call. That call then takes a second block, which is not in the CPU's cache.
# The thread cache is worth 0.2 us to a call of torch, so small cases keep it.
_FOR_LARGE_RESULTS = {"tcache_count": 0}
_SETTINGS = re.compile(r"MALLOC_.*|PYTHONMALLOC|NORMOPS_POOL|THP_MEM_ALLOC_ENABLE")
_ALLOCATORS = re.compile(r"(je|tc|mi|tbb|sn|rp)malloc|hoard")


def terms(mode: str) -> str:
    """Those that a mode of timing gets on this machine."""
    return REUSING if mode != SYSTEM and platform.libc_ver()[0] == "glibc" else SYSTEM


def reusing(environment: Mapping[str, str], large: bool) -> dict[str, str]:
    """`environment`, with whatever it says about memory replaced by the terms above."""
    chosen = _TUNABLES | (_FOR_LARGE_RESULTS if large else {})
    others = [t for t in environment.get("GLIBC_TUNABLES", "").split(":") if ".malloc." not in t]
    tunables = [*filter(None, others), *(f"glibc.malloc.{k}={v}" for k, v in chosen.items())]
    preloads = re.split(r"[:\s]+", environment.get("LD_PRELOAD", ""))
    return {name: value for name, value in environment.items() if not _SETTINGS.fullmatch(name)} | {
        "GLIBC_TUNABLES": ":".join(tunables),
        "LD_PRELOAD": ":".join(path for path in preloads if not _ALLOCATORS.search(path)),
        "NUMPY_MADVISE_HUGEPAGE": "0",
    }
