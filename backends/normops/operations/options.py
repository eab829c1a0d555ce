"""The options of an operation: arguments that are not arrays, and that choose its form."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

LARGEST_OFFSET = 1e18
"""Up to this, offset + gamma cannot overflow."""
LARGEST_CODES = {"float8_e4m3fn": 448.0, "int8": 127.0}
"""The types that a result can be quantized to, each with its largest number."""


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    check: Callable[[Any], Any]
    """Returns a value in its plain Python type, or raises an error that names the option."""
    parse: Callable[[str], Any]
    """Reads a value as it is written in a label, such as the 1 in "rms_norm:offset=1"."""
    torch_type: str = ""
    """Its type in a torch operator's schema. An option without one is no keyword of the function:
    it follows from the operands."""


def real_number(name: str, value: Any) -> float:
    """`value` may also be a NumPy scalar, or a tensor with no axes."""
    if type(value) is float:
        return value
    imaginary = isinstance(value, complex) or "complex" in str(getattr(value, "dtype", ""))
    if imaginary or isinstance(value, (bool, str, bytes)) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if getattr(value, "ndim", 0):
        raise ValueError(f"{name} must be one finite number, got {value!r}")
    return float(value)


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def _ndims(value: Any) -> int:
    return _integer("ndims", value)


def _axis(value: Any) -> int | None:
    return None if value is None else _integer("axis", value)


def _offset(value: Any) -> float:
    if type(value) is not float and getattr(value, "requires_grad", False):
        raise ValueError("offset must not require a gradient")
    if not abs(number := real_number("offset", value)) <= LARGEST_OFFSET:
        raise ValueError(f"offset must be finite, and at most {LARGEST_OFFSET:g}; got {value!r}")
    return number


def _residual(value: Any) -> str | None:
    if value not in (None, "float32"):
        raise ValueError(f"residual can only be float32, got {value!r}")
    return value  # type: ignore[no-any-return]


def _to(value: Any) -> str:
    if not isinstance(value, str) or value not in LARGEST_CODES:
        raise ValueError(f"to must be {' or '.join(map(repr, LARGEST_CODES))}, got {value!r}")
    return value


def _switch(name: str, default: bool, torch_type: str = "") -> Option:
    return Option(name, default, functools.partial(_boolean, name), _parse_switch, torch_type)


def _boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def _parse_switch(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


NDIMS = Option("ndims", 1, _ndims, int, "int")
"""How many trailing axes are normalised together. They are merged before a backend sees them."""
AXIS = Option("axis", None, _axis, int, "int?")
"""The one axis that is normalised, as in a channels-first layer."""
OFFSET = Option("offset", 0.0, _offset, float, "float")
"""The scale is offset + gamma."""
RESIDUAL = Option("residual", None, _residual, str)
"""The dtype of the residual stream, where it is wider than that of the data."""
BIAS = _switch("bias", True)
"""Without it, the operation has no beta and no dbeta."""
AFFINE = _switch("affine", True)
"""Without it, the operation has neither gamma nor beta, nor their gradients."""
GATE_FIRST = _switch("gate_first", False, "bool")
"""With it, x * silu(gate) is normalised. Without it, the result is multiplied by silu(gate)."""
TO = Option("to", "float8_e4m3fn", _to, str, "str")
"""The type of a quantized result."""
STATIC = _switch("static", False)
"""With it, a quantized result's scale is an operand. Without it, each row's is a result."""
