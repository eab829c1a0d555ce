"""Kinds that turn on the shape of the operands, and on where they lie in memory."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from normbench.cases.corpus.kinds import VECTOR_WIDTH, Case, CaseMaker, Kinds
from normbench.cases.inputs import Placed, dense_steps
from normbench.cases.values import LAYOUTS, laid_out
from normops.operations import PARAMETERS

KINDS = Kinds()
_ROWS = 509
"""Of a repeated entry. It is prime, so an index that wraps at a power of two finds another row."""


@KINDS.core
def width_one(make: CaseMaker) -> Iterator[Case]:
    """A lone value is its own mean, so xhat is exactly zero. x * rstd - mean * rstd is not."""
    if make.backward and make.op.centred:
        for width in (1, VECTOR_WIDTH):
            yield make.of("zeros", np.zeros((2, 3, width)))
    else:
        yield from _lone_values(make)


@KINDS.extreme
def lone_gradient(make: CaseMaker) -> Iterator[Case]:
    """At width 1 dgamma is exactly zero. Summing dy * (x * rstd - mean * rstd) does not give it."""
    if make.backward and make.op.centred:
        yield from _lone_values(make)


def _lone_values(make: CaseMaker) -> Iterator[Case]:
    yield make.sized("width 1", 2, 3, 1)
    yield make.of("a large value", 1e3 if make.half else 1e6, beta=[3])
    yield make.of("large values", make.rng.uniform(1e2, 1e3, (9, 1)))
    # The nearest that a kernel for whole vectors comes to a lone value. These sums are exact.
    repeated = make.rng.integers(-60, 60, (9, 1)) * np.ones(VECTOR_WIDTH)
    yield make.of("one value in each row", repeated)


@KINDS.core
def widths(make: CaseMaker) -> Iterator[Case]:
    """The tail of a row is mishandled: padding enters the sums, or a store runs over."""
    yield make.of("11, 12, 13", [11, 12, 13])
    boundaries = [2**power + step for power in range(5, 14) for step in (-1, 0, 1)]
    for width in sorted(
        [*range(2, 21), 24, 48, 96, 100, 384, 768, 769, 1000, 1536, 5120, *boundaries]
    ):
        yield make.of(f"width {width}", make.varied(7 if width < 1000 else 3, width) + 2)


@KINDS.core
def wide(make: CaseMaker) -> Iterator[Case]:
    """The row does not fit the kernel's block or buffer, or a long sum drifts."""
    for width in (12_288, 16_383, 16_384):
        yield make.of(f"width {width}", make.normal(3, width) + 1)


@KINDS.core
def row_counts(make: CaseMaker) -> Iterator[Case]:
    """The last block of rows is dropped, or the split among threads leaves a gap."""
    for rows in (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 65, 127, 129, 255, 257, 1023, 1025):
        yield make.sized(f"{rows} rows", 1, rows, 40)
    for rows in (1, 3, 8, 17, 65, 257, 1025):
        yield make.sized(f"{rows} rows", 1, rows, VECTOR_WIDTH)
    yield make.sized("enough for several threads", 3, 67, 520)


@KINDS.core
def many_rows(make: CaseMaker) -> Iterator[Case]:
    """A grid dimension or a 16-bit row index stops at 65,535."""
    for name, shape in [("65,537 rows", (1, 65_537, 4)), ("a batch of 66,000", (66_000, 1, 3))]:
        operands = make.ordinary(*shape)
        if make.backward:  # The rows past the limit then stand out in dgamma and dbeta.
            operands["dy"].reshape(-1, shape[-1])[:65_535] /= 1024
        yield make.case(name, make.call(operands))
    yield make.stacked("a batch of 65,537", 65_537, 1, VECTOR_WIDTH)


@KINDS.core
def ranks(make: CaseMaker) -> Iterator[Case]:
    """Three axes are assumed, or the wrong one is normalised."""
    for width in (40, VECTOR_WIDTH):
        for leading in [(), (6,), (2, 3, 4)]:
            yield make.sized(f"rank {len(leading) + 1}", *leading, width)
    yield make.sized("rank 3", 6, 6, 6)


@KINDS.core
def empty(make: CaseMaker) -> Iterator[Case]:
    """An empty batch launches no blocks, or divides by its row count."""
    for shape in [(3, 0, 2520), (0, 4, 8), (0, 4, VECTOR_WIDTH)]:
        yield make.sized("no rows", *shape)


@KINDS.core
def layouts(make: CaseMaker) -> Iterator[Case]:
    """Strides or a view's offset are ignored. Follow them, or declare `strided=False`."""
    for shape in [(2, 3, 10), (2, 4, VECTOR_WIDTH), (3, 19, 136)]:
        operands = make.ordinary(*shape)
        batch, row, _ = dense_steps(shape)
        for name, values in operands.items():
            if name in PARAMETERS:
                views = {
                    "stepped": laid_out(values, "stepped"),
                    "broadcast": Placed.of(values, (0,)),
                }
            else:
                views = {key: laid_out(values, key) for key in LAYOUTS if key != "contiguous"}
                views["column-major"] = Placed.of(values, dense_steps(shape[::-1])[::-1])
                views["batch-sliced"] = Placed.of(values, (batch + 2 * row, row, 1), skew=row)
                views["broadcast"] = Placed.of(values, (0, row, 1))
                views["reversed"] = Placed.of(values, (batch, -row, -1))
                if name != "x":  # As the gradient of y.sum() is.
                    views["scalar"] = Placed.of(np.ones_like(values), (0, 0, 0))
            for key, view in views.items():
                yield make.case(f"{key} {name}", make.call(operands, None, **{name: view}))


@KINDS.core
def alignment(make: CaseMaker) -> Iterator[Case]:
    """Vector loads assume that a pointer is aligned."""
    for width in (64, 1024):
        operands = make.ordinary(1, 5, width)
        for name, values in operands.items():
            for skew in (1, 2):
                step = make.call(operands, None, **{name: Placed.of(values, skew=skew)})
                yield make.case(f"{name} starts at element {skew} of its buffer", step)


@KINDS.extreme
def very_wide(make: CaseMaker) -> Iterator[Case]:
    """A long plain sum drifts, or the row exceeds a fixed limit."""
    for width in (32_768, 65_537, 1_000_003 if make.dtype == "float32" else 150_001):
        yield make.of(f"width {width}", make.normal(2 if width < 1e5 else 1, width) + 3)
    if make.dtype == "float32" and not make.backward and not make.op.fused:
        yield make.of("width 1e7", make.normal(10**7) + 3, gamma=None, beta=None)


@KINDS.extreme
def tall(make: CaseMaker) -> Iterator[Case]:
    """A row index or a launch grid overflows in the path for rows that fill no whole vector."""
    yield make.stacked("more than 2^23 rows", 2**23 // _ROWS + 2, _ROWS, 3)


@KINDS.opt_in
def large(make: CaseMaker) -> Iterator[Case]:
    """An offset is computed in 32 bits, and wraps."""
    yield make.stacked("more than 2^32 elements", 2**32 // (_ROWS * 1024) + 2, _ROWS, 1024)
