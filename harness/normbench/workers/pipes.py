"""Pickles over a pipe. Large arrays go around the pickle, straight into NumPy's own memory."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

from normops.arrays import Array

_LARGE = 1 << 16


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def send(message: object, pipe: Any) -> None:
    arrays: list[Array] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if type(part) is not np.ndarray or part.nbytes < _LARGE or part.dtype.hasobject:
                return None
            arrays.append(part)
            return part.shape, part.dtype

    head = io.BytesIO()
    Pickler(head).dump(message)
    pickle.dump(head.getvalue(), pipe)
    while arrays:  # The class keeps the list alive until the next collection.
        pipe.write(_bytes_of(np.ascontiguousarray(arrays.pop(0))))
    pipe.flush()


def receive(pipe: Any) -> Any:
    """Raises EOFError or pickle.UnpicklingError if the other end has gone."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, form: Any) -> Array:
            array = np.empty(*form)
            if pipe.readinto(_bytes_of(array)) != array.nbytes:
                raise EOFError
            return array

    return Unpickler(io.BytesIO(pickle.load(pipe))).load()
