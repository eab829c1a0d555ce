"""The name of a backend with values for its parameters, such as "mine.py:norm[block=32]"."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping

_VALUES = re.compile(r"\[(\w+=[^\[\]]*)\]$")


def tuned(name: str, values: Mapping[str, str]) -> str:
    return f"{name}[{','.join(map('='.join, values.items()))}]" if values else name


def untuned(name: str) -> str:
    return _VALUES.sub("", name)


def values_text(name: str) -> str:
    """What stands between the brackets."""
    return name[len(untuned(name)) + 1 : -1]


def parameters_of(name: str) -> dict[str, object]:
    pairs = (pair.partition("=") for pair in values_text(name).split(",") if pair)
    return {key.strip(): _value(text.strip()) for key, _, text in pairs}


def _value(text: str) -> object:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    words = {"True": True, "true": True, "False": False, "false": False, "None": None}
    return words.get(text, text)
