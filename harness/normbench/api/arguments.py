"""Turns the arguments of `check` and `run`, as Python code gives them, into a config's keys."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from normops import Backend, registry


def as_options(backends: Any, settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that were given; and by name, the backends that only this process has."""
    given = {"backends": _listed(backends) or None, **settings}
    options = {key: value for key, value in given.items() if value is not None}
    objects: dict[str, Any] = {}
    for key, convert in [
        ("backends", lambda backend: _name(backend, objects)),
        ("baseline", lambda backend: _name(backend, objects)),
        ("dtypes", _dtype_name),
        ("input", lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path),
        *((key, lambda name: name) for key in ("ops", "directions", "devices", "kinds")),
    ]:
        if key in options:
            options[key] = [convert(value) for value in _listed(options[key])]  # type: ignore[no-untyped-call]
    if isinstance(shape := options.get("shapes"), tuple) and all(type(n) is int for n in shape):
        options["shapes"] = [tuple(shape)]
    return options, objects


def _listed(value: Any) -> list[Any]:
    one = isinstance(value, str) or callable(value) or not isinstance(value, Iterable)
    return [] if value is None else [value] if one else list(value)


def _dtype_name(dtype: Any) -> str:
    """Of a name, or of a dtype of NumPy or torch."""
    return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def _name(backend: Any, objects: dict[str, Any]) -> str:
    """A backend's name in results. One that a worker could not find by it is added to `objects`."""
    if isinstance(backend, str):
        source = registry.registered(backend)
        if source is not None and not str(source).startswith("normops."):
            objects[backend] = source
        return backend
    if not (callable(backend) or isinstance(backend, Backend)):
        return backend  # type: ignore[no-any-return] # The settings' own check refuses it.
    own = own_name(backend)
    names = itertools.chain([own], (f"{own}-{number}" for number in itertools.count(2)))
    name = next(
        n for n in names if objects.get(n, backend) is backend and not _is_taken(n, backend)
    )
    objects[name] = backend
    return name


def own_name(backend: Any) -> str:
    name = getattr(backend, "name", "")  # An autograd.Function has a method of that name.
    usual = getattr(backend, "__name__", type(backend).__name__)
    return name if name and isinstance(name, str) else str(usual)


def _is_taken(name: str, backend: Any) -> bool:
    return name in registry.names() and registry.registered(name) is not backend
