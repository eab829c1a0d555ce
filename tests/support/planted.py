"""The list of planted faults, which the `faulty_*` modules fill."""

from dataclasses import dataclass

import normops


@dataclass(frozen=True)
class Fault:
    backend: normops.Backend
    kind: str
    dtypes: tuple[str, ...]
    cause: str
    """Part of the cause that must be named. By default it is the kind's own."""
    subtle: bool
    """Whether it passes on ordinary input."""


FAULTS = []
ALL = ("float64", "float32", "float16", "bfloat16")
WIDE, HALF = ALL[:2], ALL[2:]


def caught_on(kind, dtypes=ALL, *, cause="", subtle=None, **declared):
    """Marks a kernel that `kind` must find wrong in each of `dtypes`."""

    def plant(function):
        backend = normops.backend(**declared)(function)
        hidden = kind != "ordinary" if subtle is None else subtle
        FAULTS.append(Fault(backend, kind, tuple(dtypes), cause, hidden))
        return backend

    return plant
