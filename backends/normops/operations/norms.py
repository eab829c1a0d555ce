"""The operations. Each is a choice of steps from one pipeline:

s    = x + residual                      if there is a residual
xhat = (s - mean) * rstd                 mean = 0 for RMSNorm
y    = xhat * (offset + gamma) + beta
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from normops.operations.declaration import Dtype, Op, Operand, Shape
from normops.operations.options import AFFINE, AXIS, BIAS, NDIMS, OFFSET, RESIDUAL

X, Y, DY = Operand("x"), Operand("y"), Operand("dy")
GAMMA = Operand("gamma", Shape.PER_COLUMN, Dtype.PARAMETER, neutral=1.0, needs=("affine",))
BETA = Operand("beta", Shape.PER_COLUMN, Dtype.PARAMETER, neutral=0.0, needs=("affine", "bias"))
DGAMMA, DBETA = (replace(each, name=f"d{each.name}", neutral=None) for each in (GAMMA, BETA))
ADDEND, SUM = Operand("residual", dtype=Dtype.STREAM), Operand("sum", dtype=Dtype.STREAM)
# A backward's x is what the forward normalised, so after a residual it is the sum.
SAVED_X, DRESIDUAL, DX = (Operand(name, dtype=Dtype.STREAM) for name in ("x", "dresidual", "dx"))


def _norm(name: str, centred: bool, fused: bool) -> Iterator[Op]:
    """An operation's two directions."""
    yield Op(
        name,
        "forward",
        function=name,
        operands=(X, *[ADDEND] * fused, GAMMA, *[BETA] * centred),
        results=(Y, *[SUM] * fused),
        options=(NDIMS, AXIS, OFFSET, *[RESIDUAL] * fused, *[BIAS] * centred, AFFINE),
        centred=centred,
    )
    yield Op(
        name,
        "backward",
        function=f"{name.removeprefix('add_')}_backward",
        operands=(DY, SAVED_X, GAMMA, *[DRESIDUAL] * fused),
        results=(DX, DGAMMA, *[DBETA] * centred),
        options=(NDIMS, AXIS, OFFSET, RESIDUAL, *[BIAS] * centred, AFFINE),
        centred=centred,
    )


OPS = {
    (op.name, op.direction): op
    for op in (
        *_norm("layer_norm", centred=True, fused=False),
        *_norm("rms_norm", centred=False, fused=False),
        *_norm("add_layer_norm", centred=True, fused=True),
        *_norm("add_rms_norm", centred=False, fused=True),
    )
}
OP_NAMES = tuple(dict.fromkeys(name for name, _ in OPS))
DIRECTIONS = tuple(dict.fromkeys(direction for _, direction in OPS))
OPERANDS = {operand.name: operand for op in OPS.values() for operand in op.operands}
PARAMETERS = tuple(name for name, operand in OPERANDS.items() if operand.per_column)


@functools.cache
def find(label: str, direction: str = "forward") -> Op:
    """The operation with a label such as "layer_norm" or "rms_norm:offset=1,axis=1"."""
    name, _, form = (part.strip() for part in label.partition(":"))
    if (name, direction) not in OPS:
        raise ValueError(f"op must be among {', '.join(map(repr, OP_NAMES))}, got {label!r}")
    # Backends never see ndims, so no label has it.
    known = {option.name: option for option in OPS[name, "forward"].options if option is not NDIMS}
    values = {}
    for setting in form.split(",") if form else ():
        key, _, text = (part.strip() for part in setting.partition("="))
        if key not in known or key in values:
            raise ValueError(f"{name} takes each of {', '.join(known)} once; got {label!r}")
        try:
            values[key] = known[key].parse(text)
        except ValueError:
            raise ValueError(f"{text!r} is no value for {key}, in {label!r}") from None
    return OPS[name, direction].given(**values)
