"""All the kinds, and their cases."""

from __future__ import annotations

from collections.abc import Iterator

from normbench.cases.corpus import behaviour, combinations, forms, numbers, shapes, steps
from normbench.cases.corpus.kinds import Case, CaseMaker, Kind
from normbench.cases.inputs import has_axis
from normbench.errors import UsageError
from normops.operations import Op

_ALL = [
    *numbers.KINDS,
    *shapes.KINDS,
    *combinations.KINDS,
    *behaviour.KINDS,
    *forms.KINDS,
    *steps.KINDS,
]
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
    if not op.has_options(kind.form):
        return
    op = kind.in_form(op)
    for case in kind.make(CaseMaker(kind.name, op, dtype, eps, seed, device)):
        rank = len(case.shape)
        # A large case is made by repeating along its first axis, which must then stay first.
        stays_first = case.repeats == 1 or op.axis not in (0, -rank)
        if kind.from_file or (has_axis(op, rank) and stays_first):
            yield case
