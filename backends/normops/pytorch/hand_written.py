"""Recognises a layer that computes a norm with torch's operators, whatever its class is called."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normops.adapters import recogniser
from normops.adapters.signatures import is_name_for
from normops.operations import Op
from normops.pytorch import modes, watching
from normops.pytorch.norms import Norm
from normops.pytorch.watching import NotSwappableError, Watch

_EXACT = 1e-6
"""The most by which float32 arithmetic may miss the formula."""
_OTHER_SIZES = 3, 2, 5, 2, 1, 1, 1
_ANY_WIDTH = 32
_MOST_KEPT = 4096


@dataclass(frozen=True)
class Formula:
    """What a layer computes on inputs of one rank, and by which steps."""

    op: Op
    eps: float
    steps: list[tuple[Any, ...]]


class Recogniser:
    """For the layers of one class. Those with the same attributes are examined only once."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.takes_more = len(inspect.signature(cls.forward).parameters) > 2
        """Whether its forward takes more than x, which may be a gate."""
        self.settings: Callable[[Any], Hashable] = lambda layer: ()
        """Gives the values of all the attributes that the class's forward has been seen to read."""
        self._attributes: list[str] = []
        self._found: dict[Hashable, Formula | str] = {}

    def of_any_input(self, layer: Any) -> Formula:
        """For the first kind of input on which it is a norm, in training and out of it."""
        widths = [p.numel() for p in layer._parameters.values() if p is not None][:1]
        if not widths:  # Without parameters, it may still know its width.
            numbers = [v[-1] if isinstance(v, tuple) and v else v for v in vars(layer).values()]
            widths = [*{n for n in numbers if type(n) is int and 1 < n < 1 << 17}, _ANY_WIDTH]
        reasons = []
        ways = itertools.product((False, True)[: 1 + self.takes_more], widths, recogniser.SHAPES)
        for gated, width, (axis, others) in ways:
            try:
                return self._formula(layer, len(others) + 1, axis, width, gated)
            except NotSwappableError as error:
                reasons.append(error)
        raise _most_telling(reasons)

    def of_call(self, layer: Any, x: Tensor, gate: Tensor | None = None) -> Norm:
        """What the layer computes on this very x. Its own forward is run once, and watched."""
        reasons, given = [], {"x": x} if gate is None else {"x": x, "gate": gate}
        if gate is not None and (gate is x or gate.shape != x.shape):
            raise NotSwappableError("its second argument is no gate of x's shape")
        names = parameter_names(layer)
        for axis in (None, 1)[: min(2, x.ndim)]:
            width = x.shape[axis or -1]
            if all(layer._parameters[name].numel() == width for name in names):
                try:
                    formula = self._formula(layer, x.ndim, axis, width, gate is not None)
                    break
                except NotSwappableError as error:
                    reasons.append(error)
        else:
            raise _most_telling(reasons)
        with torch.no_grad(), self._watching() as watch:
            y = watching.run(layer, self.cls, given, layer._parameters, watch)
        if watch.steps != formula.steps or y.shape != x.shape:
            raise NotSwappableError("it takes other steps on this input")
        return Norm(formula.op, formula.eps, names, y.dtype, y.stride())

    def _formula(self, layer: Any, rank: int, axis: int | None, width: int, gated: bool) -> Formula:
        shapes = tuple((n, p if p is None else p.shape) for n, p in layer._parameters.items())
        others = *layer._modules, *layer._buffers, gated
        found: Formula | str | None = None
        with contextlib.suppress(TypeError, AttributeError):
            found = self._found.get((self.settings(layer), shapes, others, rank, axis, width))
        if found is None:
            try:
                found = self._examined(layer, rank, axis, width, gated)
            except NotSwappableError as error:
                found = str(error)
            if len(self._found) > _MOST_KEPT:
                self._found.clear()
            with contextlib.suppress(TypeError, AttributeError):
                self._found[self.settings(layer), shapes, others, rank, axis, width] = found
        if isinstance(found, str):
            raise NotSwappableError(found)
        return found

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Watch]:
        try:
            yield (watch := Watch())
        finally:
            if not watch.attributes <= {*self._attributes}:
                names = self._attributes = sorted({*self._attributes, *watch.attributes})
                quick = operator.attrgetter(*names)
                self.settings = quick if not watch.absent else functools.partial(_values, names)

    def _examined(
        self, layer: Any, rank: int, axis: int | None, width: int, gated: bool
    ) -> Formula:
        names, own = parameter_names(layer), layer._parameters
        if width < 2:
            raise NotSwappableError("a width of 1 shows nothing")
        if rank > len(_OTHER_SIZES):
            raise NotSwappableError(f"x has {rank} axes")
        runs: list[Watch] = []

        def call(operands: dict[str, Tensor], training: bool, recorded: bool) -> Tensor:
            given = {n: t.clone().requires_grad_(recorded) for n, t in operands.items()}
            pairs = zip(names, ("gamma", "beta"), strict=False)
            parameters = own | {name: given[role].view(own[name].shape) for name, role in pairs}
            with self._watching() as watch, torch.set_grad_enabled(recorded):
                runs.append(watch)
                inputs = {name: given[name] for name in given if name in ("x", "gate")}
                return watching.run(layer, self.cls, inputs, parameters, watch, training)

        # The caller's autocast, default device and hooks on saved tensors must not reach it.
        with _plain_eager_mode():
            roles = *("gamma", "beta")[: len(names)], *["gate"] * gated
            operands = recogniser.draw(roles, width, axis, _OTHER_SIZES[: rank - 1])
            y = call(operands, True, True)
            for training, recorded in [(True, False), (False, True), (False, False)]:
                call(operands, training, recorded)
                if runs[-1].steps != runs[0].steps:
                    raise NotSwappableError("it takes other steps in training")
            op, eps = _exact_form(lambda o: call(o, False, False), operands, y, axis, runs[0])
        return Formula(op, eps, runs[0].steps)


def _exact_form(
    call: Callable[[dict[str, Tensor]], Tensor],
    operands: dict[str, Tensor],
    y: Tensor,
    axis: int | None,
    watch: Watch,
) -> tuple[Op, float]:
    """The operation and eps. Each number in them must be one that the layer itself used."""
    for eps in sorted(number for number in {*watch.numbers, 0.0} if 0 <= number < 1):
        match = recogniser.closest(operands, y, eps, axis)
        if not match or match.misfit > _EXACT or match.op.offset not in {0.0, *watch.numbers}:
            continue
        if "beta" in operands and not match.op.centred:
            raise NotSwappableError("it adds a bias to an RMSNorm")
        # Where the variance is near eps, its size and its place in the formula show.
        scaled = [operands | {"x": operands["x"] * size} for size in (eps**0.5 or 1e-15, 1e4)]
        if all(recogniser.misfit(match.op, each, call(each), eps) <= _EXACT for each in scaled):
            return match.op, eps
    raise NotSwappableError("its result is not that of a LayerNorm or an RMSNorm")


@contextlib.contextmanager
def _plain_eager_mode() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.device("cpu"))
        if modes.hooks_saved_tensors():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t))
        yield


def _values(names: list[str], layer: Any) -> Hashable:
    return tuple(getattr(layer, name, ...) for name in names)


def _most_telling(reasons: list[NotSwappableError]) -> NotSwappableError:
    """An input of the wrong shape only makes a layer raise."""
    telling = (reason for reason in reasons if not str(reason).startswith("it raises"))
    return next(telling, reasons[0] if reasons else NotSwappableError("x lacks its width"))


def parameter_names(layer: Any) -> tuple[str, ...]:
    """Those of gamma and beta, as far as it has them."""
    present = {name: p for name, p in layer._parameters.items() if p is not None}
    sizes = {size for p in present.values() for size in (p.numel(), max(p.shape, default=1))}
    if len(present) > 2 or len(sizes) > 1:
        raise NotSwappableError("its parameters are not one gamma and one beta for each column")
    return tuple(sorted(present, key=lambda name: is_name_for("beta", name)))


@functools.cache
def recogniser_for(cls: type) -> Recogniser:
    return Recogniser(cls)
