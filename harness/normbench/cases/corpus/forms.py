"""Kinds for the options of an operation. They reach only the backends that take the option."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from normbench.cases.corpus.kinds import VECTOR_WIDTH, Case, CaseMaker, Kinds
from normbench.cases.values import laid_out

KINDS = Kinds()


@KINDS.in_form(offset=1.0)
def gamma_offset(make: CaseMaker) -> Iterator[Case]:
    """The offset is left out, is added where gamma is absent, or is applied to xhat apart."""
    for width in (5, VECTOR_WIDTH, 515):
        x = make.varied(9, width)
        yield make.of("gamma near zero", x, gamma=make.normal(width) / 8)
        yield make.of("a scale near zero", x, gamma=make.normal(width) / 64 - make.op.offset)
        yield make.of("no gamma", x, gamma=None)


@KINDS.in_form(axis=1)
def channels_first(make: CaseMaker) -> Iterator[Case]:
    """The wrong axis is normalised, or rows that lie side by side affect each other."""
    for shape in [(2, 7, 7, 96), (3, 1, 1, 40), (1, 2, 768), (2, 33, 3), (2, 300, VECTOR_WIDTH)]:
        yield make.sized("normal values", *shape)
    operands = make.ordinary(2, 20, VECTOR_WIDTH)
    yield make.case("channels last", make.call(operands, x=laid_out(operands["x"], "transposed")))
    x = make.normal(2, 37, VECTOR_WIDTH)
    x[:, 1::5], x[:, 2::5], x[:, 3::5] = 0, x[:, 2::5] + 30, x[:, 3::5] * 100
    yield make.of("rows of many sorts", x)
    x[0, 4, 7] = math.nan
    yield make.of("NaN in one row", x)


@KINDS.in_form(residual="float32")
def float32_residual(make: CaseMaker) -> Iterator[Case]:
    """The residual stream is read, added or saved in 16 bits."""
    stream = "x" if make.backward else "residual"
    for width in (24, VECTOR_WIDTH, 1031) if make.op.fused and make.half else ():
        operands, noise = make.ordinary(2, 9, width), make.varied(2, 9, width)
        yield make.case("normal values", make.call(operands))
        for name, values in [
            ("a stream near 20", noise + 20),
            ("a stream beyond 1e5", 1e5 * noise),
        ]:
            yield make.case(name, make.call(operands, None, **{stream: values}))
        stepped = laid_out(np.asarray(operands[stream]), "stepped")
        yield make.case("a stepped stream", make.call(operands, None, **{stream: stepped}))
