"""The named, seeded cases that `check` runs, grouped by the kind of fault they expose."""

from __future__ import annotations

from collections.abc import Iterator

from normbench.corpus import behaviour, combinations, numbers, shapes
from normbench.corpus.kinds import Case, Kind, Maker
from normbench.errors import UsageError
from normops.ops import Op

__all__ = ["KINDS", "Case", "Kind", "cases", "select"]

_ALL = [*numbers.KINDS, *shapes.KINDS, *combinations.KINDS, *behaviour.KINDS]
KINDS: dict[str, Kind] = {kind.name: kind for kind in sorted(_ALL, key=lambda kind: not kind.core)}


def select(names: tuple[str, ...]) -> list[Kind]:
    """The kinds with these names, which may include "core" and "extreme". None means all."""
    for name in names:
        if name not in (*KINDS, "core", "extreme"):
            raise UsageError(
                f"kind must be core, extreme or one of {', '.join(KINDS)}; got {name!r}"
            )
    return [
        kind
        for kind in KINDS.values()
        if kind.name in names or (not kind.opt_in and (not names or kind.tier in names))
    ]


def cases(kind: Kind, op: Op, dtype: str, eps: float, seed: int, device: str) -> Iterator[Case]:
    """The cases of one kind, made one at a time. There are none where it does not apply."""
    return kind.make(Maker(kind.name, op, dtype, eps, seed, device))
