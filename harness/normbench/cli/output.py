"""Keeps a command going when its output has nowhere to go, so that it still stores its results."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Guarded:
    """A text stream that discards everything from its first error on."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, content: str) -> int:
        with self._discarding():
            self.stream.write(content)
        return len(content)

    def flush(self) -> None:
        with self._discarding():
            self.stream.flush()

    @contextlib.contextmanager
    def _discarding(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    before = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (stream and _Guarded(stream) for stream in before)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before


def loss() -> str:
    """Why output was lost, or nothing. The reader of a closed pipe has had what it wanted."""
    if not isinstance(sys.stdout, _Guarded):
        return ""
    sys.stdout.flush()
    if (error := sys.stdout.error) is None or isinstance(error, BrokenPipeError):
        return ""
    return f"cannot write to standard output: {error.strerror}"
