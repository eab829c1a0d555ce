"""`normops::forward` and `normops::backward`, the two operators in graphs saved with 0.1.0."""

from __future__ import annotations

from functools import partial
from typing import Any

from normops.operations import OPS
from normops.pytorch import operators

_SCHEMA = (
    "(str name, Tensor x, Tensor? b, Tensor? c, Tensor? d, float eps, int ndims, str? backend)"
    " -> Tensor[]"
)
_OPERANDS = {
    "forward": ("x", "residual", "gamma", "beta"),
    "backward": ("x", "dy", "gamma", "dresidual"),
}


def _migrated(direction: str, name: str, *given: Any) -> Any:
    *tensors, eps, ndims, backend = given
    op = OPS[name, direction].given(ndims=ndims)
    operands = dict(zip(_OPERANDS[direction], tensors, strict=True))
    return operators.call(op, operands, eps, op.values, backend)


for _direction in _OPERANDS:
    operators.composite(_direction, _SCHEMA, partial(_migrated, _direction))
