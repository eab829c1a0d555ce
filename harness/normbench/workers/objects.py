"""A backend that is a Python object, such as a function from a notebook, on its way to a worker."""

from __future__ import annotations

import pickle
import sys
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle

from normbench.errors import UsageError


@dataclass(frozen=True)
class Pickled:
    content: bytes
    import_path: tuple[str, ...]
    """The caller's. What can be imported is pickled by its name, and the rest with its code."""

    @classmethod
    def of(cls, label: str, backend: object) -> Self:
        try:
            return cls(cloudpickle.dumps(backend), tuple(sys.path))
        except Exception as error:
            raise UsageError(
                f"{label} cannot be sent to a worker process ({error}). Put it in a file and name "
                "it as 'path.py:name', or check it with in_process=True"
            ) from error

    def load(self) -> Any:
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        return pickle.loads(self.content)
