"""Records to JSON and back. Their types are the format."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from normbench.errors import UsageError

Record = TypeVar("Record")
_adapter: Callable[[type], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def dumps(record: Any) -> bytes:
    """One line. An infinite error is written as Python's and JavaScript's `Infinity`."""
    return json.dumps(dataclasses.asdict(record), separators=(",", ":")).encode() + b"\n"


def loads(kind: type[Record], content: bytes, place: object) -> Record:
    try:
        return validated(kind, json.loads(content), place)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{place} is damaged: {error}") from None


def read(kind: type[Record], path: Path) -> Record:
    return loads(kind, content(path), path)


def content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def validated(kind: type[Record], data: object, place: object) -> Record:
    try:
        return _adapter(kind).validate_python(data)  # type: ignore[no-any-return]
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise UsageError(f"{place} is damaged: {field}: {problem['msg']}") from None
