"""How a kernel's author names its arguments, and in which order a function takes them."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

from normops.adapters.declaration import Declaration
from normops.arrays import Array
from normops.errors import UnknownParameterError
from normops.operations import Op

_USUAL_NAMES = {
    "x": "x input inputs inp hidden_states hidden_state hidden features",
    "residual": "residual r res skip",
    "gamma": "gamma weight weights w g scale",
    "beta": "beta bias b shift",
    "gate": "gate g z",
    "scale": "scale",
    "shift": "shift",
    "group": "group_size",
    "eps": "eps e epsilon variance_epsilon",
    "shape": "normalized_shape",
    "width": "width dim dims ndim d n d_model hidden_size hidden_dim embed_dim embedding_dim size "
    "features num_features n_features channels num_channels n_channels in_channels n_embd",
}
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD


def is_name_for(role: str, name: str) -> bool:
    """Whether authors call the argument `role` by this name."""
    name = name.lower().strip("_")
    endings = {"eps": ("_eps", "_epsilon")}.get(role, ())
    return name in _USUAL_NAMES[role].split() or name.endswith(endings)


def named_parameters(function: Callable[..., Any]) -> list[Parameter]:
    """All but `*args` and `**kwargs`."""
    every = inspect.signature(function).parameters.values()
    return [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def require_known(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, list(known), 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise UnknownParameterError(f"{owner} takes no parameter {name}{hint}")


class Signature:
    """Calls `function(x, gamma, beta, eps)`, or the like for another operation."""

    def __init__(self, name: str, function: Callable[..., Any], op: Op, declared: Declaration):
        self.name, self.function = name, function
        self.slots = [*op.inputs, "eps"]
        """What it gets by position, before anything that was saved."""
        try:
            self._parameters = {p.name: p for p in named_parameters(function)}
        except (TypeError, ValueError):  # A compiled function may not tell.
            self._parameters, self._open = {}, True
            return
        self._open = takes_any_keyword(function)
        names = [p.name for p in self._parameters.values() if p.kind in POSITIONAL]
        others = [name for name in names if name != "out"]
        # A kernel may keep a place for the beta that it ignores, and have none for a fixed eps.
        unused = "beta" in op.whole.inputs and "beta" not in op.inputs
        if unused and _is_at(others, len(op.inputs), "beta"):
            self.slots.insert(-1, "beta")
        fixed = declared.limits.eps is not None and len(others) >= len(op.inputs)
        if fixed and not _is_at(others, len(self.slots) - 1, "eps"):
            self.slots.pop()
        if "out" in names[: len(self.slots)]:
            self.slots.insert(names.index("out"), "out")
        self._require(True)

    @property
    def takes_out(self) -> bool:
        return "out" in self._parameters

    @property
    def needs_out(self) -> bool:
        return self.takes_out and self._parameters["out"].default is Parameter.empty

    def tunable(self, parameters: Mapping[str, Any]) -> list[str]:
        """The names that it takes beyond its operands. With `**kwargs`, those are any."""
        own = [name for name in list(self._parameters)[len(self.slots) :] if name != "out"]
        return own or [*parameters] * self._open

    def require_complete(self, parameters: Mapping[str, Any]) -> None:
        """Raise unless these keywords are all that it still needs."""
        if self._parameters:
            self._require(False, **self.keywords(parameters, None))

    def _require(self, partially: bool, /, **keywords: Any) -> None:
        signature = inspect.signature(self.function)
        try:
            (signature.bind_partial if partially else signature.bind)(*self.slots, **keywords)
        except TypeError:
            hint = "" if partially else ". Give the others a default, or a value with --param"
            raise TypeError(
                f"{self.name} must take ({', '.join(self.slots)}), but takes {signature}{hint}"
            ) from None

    def keywords(self, parameters: Mapping[str, Any], out: Array) -> dict[str, Any]:
        found = {name: parameters[name] for name in self.tunable(parameters) if name in parameters}
        by_keyword = "out" not in self.slots and (out is not None or self.needs_out)
        return found | {"out": out} if by_keyword else found

    def bind(
        self, values: Mapping[str, Any], saved: Sequence[Any], parameters: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """`values` has the operands, `eps` and `out`."""
        keywords = self.keywords(parameters, values.get("out"))
        return partial(self.function, *map(values.get, self.slots), *saved, **keywords)

    def bind_but_out(
        self, values: Mapping[str, Any], saved: Sequence[Any], parameters: Mapping[str, Any]
    ) -> Callable[[Array], Any]:
        """As `bind`, for a call that is given a new `out` each time."""
        function, keywords = self.function, self.keywords(parameters, None)
        arguments = [*map(values.get, self.slots), *saved]
        if "out" not in self.slots:
            del keywords["out"]
            return lambda out: function(*arguments, out=out, **keywords)
        before, after = (
            arguments[: self.slots.index("out")],
            arguments[self.slots.index("out") + 1 :],
        )
        return lambda out: function(*before, out, *after, **keywords)


def _is_at(names: Sequence[str], index: int, role: str) -> bool:
    return index < len(names) and is_name_for(role, names[index])
