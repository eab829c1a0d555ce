"""Puts a benchmark script on the memory terms of `normbench run`."""

import os
import sys

from normbench.workers import allocator


def reuse_freed_memory():
    """Starts the script again, since glibc reads its settings only when a process starts."""
    wanted = allocator.reusing(os.environ, large=False)
    if wanted != dict(os.environ):
        os.execve(sys.executable, sys.orig_argv, wanted)
