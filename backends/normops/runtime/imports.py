"""Imports that always finish. A package that was left half imported may never import again."""

import functools
import importlib
from types import ModuleType

from normops.runtime.forks import postpone_forks
from normops.runtime.signals import postpone_signals


@functools.cache
def import_module(name: str) -> ModuleType:
    with postpone_signals(), postpone_forks():
        return importlib.import_module(name)
