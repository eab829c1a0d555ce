"""Keeps the work that is left to a first call from being cut short by a fork or a signal."""

from normops.lazy.forks import postpone_forks
from normops.lazy.imports import import_module
from normops.lazy.signals import postpone_signals

__all__ = ["import_module", "postpone_forks", "postpone_signals"]
