"""The terms in which an operation is declared."""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from normops.operations.options import TO, Option


class Shape(enum.Enum):
    LIKE_X = enum.auto()
    PER_COLUMN = enum.auto()
    """One value for each place along the normalised axis."""
    PER_BATCH = enum.auto()
    """Like x, but any axis before the last may have size 1, as in (batch, 1, width)."""
    PER_ROW = enum.auto()
    """Like x, with a last axis of size 1. As an operand, it may be broadcast to that."""


class Dtype(enum.Enum):
    DATA = enum.auto()
    """The dtype that a call is said to be in."""
    STREAM = enum.auto()
    """That of the residual stream: the data's, or float32 beside 16-bit data."""
    PARAMETER = enum.auto()
    """For an operand, any. A gradient has its operand's, or else gamma's, or else x's."""
    CODE = enum.auto()
    """The type that the option `to` names."""
    FLOAT32 = enum.auto()


@dataclass(frozen=True)
class Operand:
    """An array that an operation takes or returns."""

    name: str
    shape: Shape = Shape.LIKE_X
    dtype: Dtype = Dtype.DATA
    neutral: float | None = None
    """The value that is the same as leaving it out. An operand without one is required."""
    needs: tuple[str, ...] = ()
    """The options that must be on for the operation to have it."""
    unless: tuple[str, ...] = ()
    """Those that must be off."""
    follows: str = ""
    """For a parameter's gradient: the operand whose shape and dtype it has."""

    @property
    def per_column(self) -> bool:
        return self.shape is Shape.PER_COLUMN

    @property
    def like_x(self) -> bool:
        return self.shape is Shape.LIKE_X


@dataclass(eq=False)
class Op:
    """One operation in one direction, in one form."""

    name: str
    direction: str
    function: str
    """The name of its public function."""
    operands: tuple[Operand, ...]
    """In the order in which a user's kernel takes them."""
    results: tuple[Operand, ...]
    options: tuple[Option, ...]
    centred: bool
    """Whether the row's mean is subtracted."""
    differentiable: bool = True
    """Whether it has a backward."""
    form: Mapping[str, Any] = field(default_factory=dict)
    """The options that are not at their defaults."""
    plain: Op | None = None
    """The operation as it was declared, if this is another form of it."""

    def __post_init__(self) -> None:
        self.declared = self.operands, self.results
        """Its operands and results in any form."""
        on = {o.name for o in self.options if self.form.get(o.name, o.default) is True}
        self.operands, self.results = (
            tuple(each for each in own if on >= {*each.needs} and on.isdisjoint(each.unless))
            for own in self.declared
        )
        self.inputs = tuple(operand.name for operand in self.operands)
        self.outputs = tuple(result.name for result in self.results)
        self.keywords = tuple(option for option in self.options if option.torch_type)
        """The options that the public function takes."""
        self.values = tuple(self.form.get(o.name, o.default) for o in self.keywords)
        """Theirs, in the same order."""
        self.fused = "residual" in self.inputs or "dresidual" in self.inputs
        """Whether a residual is added."""
        self.gated, self.gate_first = "gate" in self.inputs, "gate_first" in self.form
        self.modulated = any(each.shape is Shape.PER_BATCH for each in self.operands)
        self.quantized = self.results[0].dtype is Dtype.CODE
        step = "gate_first" if self.gate_first else "gate" * self.gated
        self.step = (
            self.dtype_of("q", "") if self.quantized else step or "modulation" * self.modulated
        )
        """What it does besides adding a residual and normalising. A type means to quantize."""
        self.has_step = bool(self.step)
        self.parameters = tuple(o.name for o in self.operands if o.dtype is Dtype.PARAMETER)
        """The operands that may have another dtype than the data."""

    @property
    def directions(self) -> tuple[str, ...]:
        return ("forward", "backward")[: 1 + self.differentiable]

    def has_options(self, names: Collection[str]) -> bool:
        return {*names} <= {option.name for option in self.options}

    @property
    def label(self) -> str:
        """The name with its form, as in "rms_norm:offset=1". Results are stored under it."""
        form = ",".join(f"{name}={value}".removesuffix(".0") for name, value in self.form.items())
        return f"{self.name}:{form}" if form else self.name

    @property
    def ndims(self) -> int:
        return int(self.form.get("ndims", 1))

    @property
    def axis(self) -> int | None:
        return self.form.get("axis")

    @property
    def offset(self) -> float:
        return float(self.form.get("offset", 0.0))

    def given(self, **values: Any) -> Op:
        """The same operation, with these options changed."""
        merged = {**self.form, **values}
        checked = [(o, o.check(merged[o.name])) for o in self.options if o.name in merged]
        form = tuple((o.name, value) for o, value in checked if value != o.default)
        return _in_form(self.plain or self, form)

    @property
    def whole(self) -> Op:
        """The same form, with the parameters that this one leaves out."""
        off = [name for name, value in self.form.items() if value is False]
        return self.given(**dict.fromkeys(off, True)) if off else self

    def operand(self, name: str) -> Operand:
        """The operand or result of that name."""
        return next(each for each in (*self.operands, *self.results) if each.name == name)

    def dtype_of(self, name: str, data: str) -> str:
        """The usual dtype of an operand or result, in a call whose data has the dtype `data`."""
        rule = self.operand(name).dtype
        if rule is Dtype.STREAM and data.endswith("16"):
            return str(self.form.get("residual", data))
        fixed = {Dtype.CODE: self.form.get("to", TO.default), Dtype.FLOAT32: "float32"}
        return str(fixed.get(rule, data))

    def shape_of(self, name: str, x: tuple[int, ...]) -> tuple[int, ...]:
        """The usual shape of an operand or result, beside an x whose rows are on its last axis."""
        rule = self.operand(name).shape
        if rule is Shape.PER_BATCH and len(x) > 2:
            return x[0], *[1] * (len(x) - 2), x[-1]
        if rule is Shape.PER_ROW:
            return (1,) * len(x) if name in self.inputs else (*x[:-1], 1)
        return x[-1:] if rule is Shape.PER_COLUMN else x

    def result_like(
        self, name: str, operands: Mapping[str, tuple[Any, str]], normalised: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], str]:
        """A result's shape and dtype, from those of the operands that are present."""
        result, (shape, dtype) = self.operand(name), operands["x"]
        if result.dtype is Dtype.PARAMETER:
            models = (operands[each] for each in (result.follows, "gamma") if each in operands)
            shape, dtype = next(models, (normalised, dtype))
        elif result.dtype in (Dtype.CODE, Dtype.FLOAT32):
            dtype = self.dtype_of(name, dtype)
        else:
            alike = (operands[each.name][1] for each in self.operands if each.dtype is result.dtype)
            dtype = next(alike, dtype)
        return (*shape[:-1], 1) if result.shape is Shape.PER_ROW else tuple(shape), dtype

    def neutral(self, name: str) -> float | None:
        """The value of an operand that has the same effect as leaving it out."""
        value = self.operand(name).neutral
        return 1.0 - self.offset if name == "gamma" else value


@functools.lru_cache(maxsize=1024)
def _in_form(op: Op, form: tuple[tuple[str, Any], ...]) -> Op:
    operands, results = op.declared
    return (
        replace(op, operands=operands, results=results, form=dict(form), plain=op) if form else op
    )


def unpack(results: Any) -> tuple[Any, ...]:
    """A call's results as a tuple."""
    return results if isinstance(results, tuple) else (results,)


def pack(results: Sequence[Any]) -> Any:
    """Results as a call returns them: one by itself, and several as a tuple."""
    return results[0] if len(results) == 1 else tuple(results)
