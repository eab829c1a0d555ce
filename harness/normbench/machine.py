"""Facts about the machine that this process runs on."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
import subprocess
from pathlib import Path

import psutil
from pydantic import BaseModel

from normops.runtime import disk_cache
from normops.runtime.threads import usable_cores


class Gpu(BaseModel):
    name: str = ""
    memory_bytes: int = 0
    cache_bytes: int = 0
    cuda: str | None = None
    driver: str = ""


class Machine(BaseModel):
    cpu: str = ""
    vectors: str = ""
    cores: int = 0
    cache_bytes: int = 0
    memory_gb: int = 0
    system: str = ""
    libc: str = ""
    huge_pages: str = ""
    python: str = ""
    gpu: Gpu = Gpu()


def host_name() -> str:
    return os.environ.get("NORMBENCH_HOST") or platform.node()


def free_bytes() -> int:
    """The memory that can be taken without swapping, within a container's limit too."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):
        group = Path("/sys/fs/cgroup")
        used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free


@functools.cache
def record() -> Machine:
    import cpuinfo

    # Asking takes over a second, and the answer holds until the next boot.
    key = "cpuinfo", platform.node(), round(psutil.boot_time())
    cpu = json.loads(disk_cache.cached(key, lambda: cpuinfo.get_cpu_info_json().encode()))
    caches = [cpu.get(f"l{level}_cache_size") for level in (2, 3)]
    return Machine(
        cpu=cpu.get("brand_raw") or platform.machine(),
        vectors=next((f for f in ("avx512f", "avx2", "asimd") if f in cpu.get("flags", ())), ""),
        cores=usable_cores(),
        cache_bytes=max([32 << 20, *(size for size in caches if isinstance(size, int))]),
        memory_gb=round(psutil.virtual_memory().total / 1e9),
        system=f"{platform.system()} {platform.machine()}",
        libc=" ".join(platform.libc_ver()).strip() or "not glibc",
        huge_pages=_huge_pages(),
        python=platform.python_version(),
    )


def _huge_pages() -> str:
    """Linux's setting for transparent huge pages: always, madvise or never."""
    with contextlib.suppress(OSError):
        choices = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        return choices.partition("[")[2].partition("]")[0]
    return "unknown"


def gpu_driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(query, text=True, timeout=30).partition("\n")[0]
    return "unknown"
