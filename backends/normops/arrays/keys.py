"""Quick keys for the layouts of a call's arrays, under which its plan is cached.

Only arrays whose memory holds their values have a key, so no other reaches a kernel unchecked.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from normops.arrays.layout import Array

NO_KEY = KeyError, RuntimeError, TypeError
signatures: dict[type, Callable[[Array], Hashable]] = {}
"""Those of each `Framework` that is in use."""


def signature(
    names: tuple[str, ...], operands: Mapping[str, Array], out: Array, options: tuple[Any, ...]
) -> Hashable:
    """Raises one of `NO_KEY` unless `out` and the named operands are plain arrays or None.

    The key holds the options' types too, since True and 1.0 are equal to 1 in a dictionary.
    """
    key = [out is None or signatures[type(out)](out), *map(type, options)]
    for name in names:
        array = operands.get(name)
        key.append(array is None or signatures[type(array)](array))
    return tuple(key)


fingerprint: Callable[..., Hashable] = signature
"""The Numba backend puts a compiled form here, which is empty for arrays it does not know."""
shortcut: Callable[..., Callable[..., Any]] | None = None
"""With it comes this, which makes a compiled form of `dispatch.run` from its cache and itself."""
