"""The process that kernels run in: threads, forks, signals, and compiled code.

All that relies on the insides of CPython, NumPy and Numba is in this folder.
"""

from normops.runtime.forks import postpone_forks
from normops.runtime.imports import import_module
from normops.runtime.signals import postpone_signals

__all__ = ["import_module", "postpone_forks", "postpone_signals"]
