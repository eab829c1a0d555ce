"""The CPU quota that Linux's control groups give this process, as in `docker run --cpus`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> int | None:
    """The tightest quota of this process's group and its ancestors, rounded up to whole cores."""
    quotas: list[int] = []
    with suppress(OSError, ValueError):  # Not Linux, or a sandbox that hides the groups.
        for line in os.fsdecode(MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:  # Version 2.
                quotas += _quotas(MOUNT, group, "cpu.max")
            elif "cpu" in controllers.split(","):  # Version 1.
                for name in {"cpu", controllers}:
                    quotas += _quotas(MOUNT / name, group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min(quotas, default=None)


def _quotas(mount: Path, group: str, *files: str) -> Iterator[int]:
    """The quotas from `mount` down to `group`. The files hold a time and then its period."""
    names = Path(group).parts[1:]
    while names and not mount.joinpath(*names).is_dir():
        names = names[1:]  # A container sees only its own part of the tree.
    for depth in range(len(names) + 1):
        folder = mount.joinpath(*names[:depth])
        with suppress(OSError, ValueError):  # No limit is "max", or no file at all.
            words = [word for file in files for word in (folder / file).read_text().split()]
            time, period = map(int, words)
            if time > 0 and period > 0:  # In version 1, no limit is -1.
                yield math.ceil(time / period)
