"""Kinds that turn on what a kernel does besides computing one result."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from normbench.cases.corpus.kinds import VECTOR_WIDTH, Case, CaseMaker, Kinds

KINDS = Kinds()
_SHAPES = [(2, 3, 48), (2, 4, VECTOR_WIDTH), (2, 40, 520)]


@KINDS.core
def inputs_intact(make: CaseMaker) -> Iterator[Case]:
    """The kernel works in place, or uses an operand as scratch."""
    for shape in _SHAPES:
        yield make.sized("one call", *shape)


@KINDS.core
def all_written(make: CaseMaker) -> Iterator[Case]:
    """Part of the result is never written, and holds whatever was in that memory."""
    for shape in [(1, 5, 37), (2, 6, VECTOR_WIDTH), (3, 11, 1031)]:
        first, x = make.ordinary(*shape), make.normal(*shape)
        x[:, 1::2] = 0
        yield make.case("then rows of zeros", make.call(first), make.step(x))


@KINDS.core
def earlier_results(make: CaseMaker) -> Iterator[Case]:
    """One output buffer is handed out again while the caller still holds it."""
    for shape in _SHAPES:
        yield make.case("six calls", *(make.call(make.ordinary(*shape)) for _ in range(6)))


@KINDS.core
def new_values(make: CaseMaker) -> Iterator[Case]:
    """Something is cached by the address, the shape or a sample of an operand."""
    shape = (2, 9, 2 * VECTOR_WIDTH)
    before, after = make.ordinary(*shape), make.ordinary(*shape)
    first = make.call(before)
    for name in before:
        yield make.case(f"a new {name}", first, make.call(before, **{name: after[name]}))
    yield make.case("a new eps", first, make.call(before, 0.5))
    poked = before["x"].copy()
    poked[1, 3, 77] = 20
    yield make.case("one new element", first, make.call(before, x=poked))
    yield make.case("after 40 equal calls", *[first] * 40, make.call(after))


@KINDS.core
def independent_rows(make: CaseMaker) -> Iterator[Case]:
    """Statistics are shared between rows, or carried over from the row before."""
    for width in (12, VECTOR_WIDTH, 300):
        sizes = 10.0 ** make.rng.permutation(np.linspace(-2, 3, 18))[:, None]
        x = sizes * (make.normal(18, width) + make.normal(18, 1))
        yield make.of("rows of many sizes", x.reshape(2, 9, width))


@KINDS.core
def stream(make: CaseMaker) -> Iterator[Case]:
    """The kernel is launched on another stream than the caller's, so a graph misses it."""
    if make.device == "cuda":
        steps = [make.call(make.ordinary(2, 40, 512)) for _ in range(2)]
        yield make.case("graph replay", *steps, graph=True)
