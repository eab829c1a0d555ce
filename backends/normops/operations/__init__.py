"""What the operations are. Everything else reads these declarations."""

from normops.operations.declaration import Dtype, Op, Operand, Shape, pack, unpack
from normops.operations.norms import DIRECTIONS, OP_NAMES, OPERANDS, OPS, OPTIONS, PARAMETERS, find

__all__ = [
    "DIRECTIONS",
    "OPERANDS",
    "OPS",
    "OPTIONS",
    "OP_NAMES",
    "PARAMETERS",
    "Dtype",
    "Op",
    "Operand",
    "Shape",
    "find",
    "pack",
    "unpack",
]
