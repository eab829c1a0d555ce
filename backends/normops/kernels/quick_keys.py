"""Gives the dispatcher its compiled ways to find a call's plan."""

import functools
import sys

from normops.arrays import keys
from normops.runtime import import_module


def install() -> None:
    builtins = import_module("normops.runtime.builtins")  # It imports llvmlite.
    with_torch = hasattr(sys.modules.get("torch"), "nn")
    keys.fingerprint = builtins.fingerprinter(with_torch)
    keys.shortcut = functools.partial(builtins.shortcut, with_torch)
