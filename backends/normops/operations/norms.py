"""The operations. Each is a choice of steps from one pipeline:

s    = x + residual                      if there is a residual
s    = x * silu(gate)                    if gated, with gate_first
xhat = (s - mean) * rstd                 mean = 0 for RMSNorm
y    = xhat * (offset + gamma) + beta
y    = y * (1 + scale) + shift           if modulated
y    = y * silu(gate)                    if gated, without gate_first
y is rounded to its dtype, or is quantized: q is the code nearest to y / scale
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from normops.operations.declaration import Dtype, Op, Operand, Shape
from normops.operations.options import (
    AFFINE,
    AXIS,
    BIAS,
    GATE_FIRST,
    NDIMS,
    OFFSET,
    RESIDUAL,
    STATIC,
    TO,
)

X, Y, DY = Operand("x"), Operand("y"), Operand("dy")
GAMMA = Operand("gamma", Shape.PER_COLUMN, Dtype.PARAMETER, neutral=1.0, needs=("affine",))
BETA = Operand("beta", Shape.PER_COLUMN, Dtype.PARAMETER, neutral=0.0, needs=("affine", "bias"))
DGAMMA, DBETA = (
    replace(each, name=f"d{each.name}", neutral=None, follows=each.name) for each in (GAMMA, BETA)
)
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


def _gated() -> Iterator[Op]:
    name, gate, options = "gated_rms_norm", Operand("gate"), (GATE_FIRST, OFFSET, AFFINE)
    yield Op(name, "forward", name, (X, gate, GAMMA), (Y,), options, centred=False)
    operands, results = (DY, X, gate, GAMMA), (Operand("dx"), Operand("dgate"), DGAMMA)
    yield Op(name, "backward", f"{name}_backward", operands, results, options, centred=False)


def _modulated() -> Iterator[Op]:
    name, options = "modulated_layer_norm", (OFFSET, BIAS, AFFINE)
    scale, shift = (Operand(each, Shape.PER_BATCH, Dtype.PARAMETER) for each in ("scale", "shift"))
    yield Op(name, "forward", name, (X, scale, shift, GAMMA, BETA), (Y,), options, centred=True)
    gradients = (replace(scale, name=each, follows="scale") for each in ("dscale", "dshift"))
    operands, results = (DY, X, scale, GAMMA, BETA), (Operand("dx"), *gradients, DGAMMA, DBETA)
    yield Op(name, "backward", f"{name}_backward", operands, results, options, centred=True)


def _quantized(fused: bool) -> Op:
    q, scale = Operand("q", dtype=Dtype.CODE), Operand("scale", Shape.PER_ROW, Dtype.FLOAT32)
    return Op(
        "add_" * fused + "quantized_rms_norm",
        "forward",
        function="quantized_rms_norm",
        operands=(X, *[ADDEND] * fused, GAMMA, replace(scale, needs=("static",))),
        results=(q, replace(scale, unless=("static",)), *[SUM] * fused),
        options=(TO, STATIC, OFFSET, *[RESIDUAL] * fused, AFFINE),
        centred=False,
        differentiable=False,
    )


OPS = {
    (op.name, op.direction): op
    for op in (
        *_norm("layer_norm", centred=True, fused=False),
        *_norm("rms_norm", centred=False, fused=False),
        *_norm("add_layer_norm", centred=True, fused=True),
        *_norm("add_rms_norm", centred=False, fused=True),
        *_gated(),
        *_modulated(),
        _quantized(fused=False),
        _quantized(fused=True),
    )
}
OP_NAMES = tuple(dict.fromkeys(name for name, _ in OPS))
DIRECTIONS = tuple(dict.fromkeys(direction for _, direction in OPS))
OPERANDS = {operand.name: operand for op in OPS.values() for operand in op.operands}
OPTIONS = ("axis", "offset", "residual", "gate_first", "to", "static")
"""Those that a backend takes only if it says so."""
PARAMETERS = tuple(name for name, operand in OPERANDS.items() if operand.per_column)


@functools.cache
def find(label: str, direction: str = "forward") -> Op:
    """The operation with a label such as "layer_norm" or "rms_norm:offset=1,axis=1"."""
    name, _, form = (part.strip() for part in label.partition(":"))
    if name in OP_NAMES and direction not in OPS[name, "forward"].directions:
        raise ValueError(f"{name} has no {direction}")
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
