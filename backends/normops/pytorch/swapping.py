"""The class that a hand-written norm gets from `patch`.

Each new kind of call is recognised afresh: its layout, the attributes that the forward reads, and
autocast. Whatever is not shown to be a norm goes to the layer's own forward.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normops import dispatch
from normops.arrays import keys
from normops.arrays.torch_arrays import FRAMEWORK
from normops.interface import Kernel, Operands
from normops.pytorch import layers, modes
from normops.pytorch.hand_written import recogniser_for
from normops.pytorch.watching import NotSwappableError

ORIGINAL = "_normops_original"
"""The attribute in which a class that `patch` has made keeps the one that it replaces."""


@functools.cache
def swapped_class(original: type, names: tuple[str, ...]) -> type:
    """`names` are those of the layer's gamma and beta."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, names), self.__getstate__()

    members = {"forward": _forward(original, names), "__reduce_ex__": reduce, ORIGINAL: original}
    members |= {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original)(original.__name__, (original,), members)


def _blank(original: type, names: tuple[str, ...]) -> Any:
    """For pickle, which cannot find a class that was made at run time by its name."""
    return object.__new__(swapped_class(original, names))


def _forward(original: Any, names: tuple[str, ...]) -> Callable[..., Any]:
    own, recogniser, (gamma, beta) = (
        original.forward,
        recogniser_for(original),
        (*names, "", "")[:2],
    )
    taken, inputs = (
        list(inspect.signature(own).parameters.values())[1:],
        ("x", "gamma", "beta", "gate"),
    )
    most = 1 + recogniser.takes_more
    plans: dict[Hashable, tuple[Kernel | None, float]] = {}
    keys.signatures.update(FRAMEWORK.signatures)
    # `forward` below gets other globals, so it reaches all that it needs through these.
    compiling, any_active, any_autocast = is_dynamo_compiling, modes.any_active, modes.any_autocast
    with_gradients, quick_keys, no_key = is_grad_enabled, keys, (*keys.NO_KEY, AttributeError)

    def planned(layer: Any, operands: Operands) -> tuple[Kernel | None, float]:
        x = operands["x"]
        try:
            if not (layers.takes(operands) and x.ndim and x.numel()):
                return None, 0.0
            if operands["gate"] is not None and is_grad_enabled():
                return None, 0.0  # Our backward for a gate is slower than autograd's.
            norm = recogniser.of_call(layer, x, operands["gate"])
        except NotSwappableError:
            return None, 0.0
        return (norm.kernel(operands), norm.eps) if norm.names == names else (None, 0.0)

    def unusual(layer: Any, args: Any, kwargs: Any) -> Any:
        """Tracers, transforms and modes get the layer's own code. A compiler fuses that itself."""
        following = [p.name for p in taken[len(args) : most] if p.kind is p.POSITIONAL_OR_KEYWORD]
        if kwargs and list(kwargs) == following[:1]:
            return forward(layer, *args, *kwargs.values())
        usual = 0 < len(args) <= most and not kwargs
        if not usual or compiling() or modes.intercepted(*args, *layer.parameters()):
            return own(layer, *args, **kwargs)
        return forward(layer, *args, _plain=True)  # It is only a default device.

    def first_call(layer: Any, operands: Operands, key: tuple[Any, ...]) -> Any:
        plan = planned(layer, operands)
        if len(plans) >= dispatch.MAX_PLANS:
            plans.clear()
        plans[recogniser.settings(layer), *key[1:]] = plan  # It may have read more attributes.
        return plan

    def forward(self: Any, *args: Any, _plain: bool = False, **kwargs: Any) -> Any:
        if kwargs or not 0 < len(args) <= most or compiling() or (any_active() and not _plain):
            return unusual(self, args, kwargs)
        held = self._parameters
        operands = {"x": args[0], "gamma": held.get(gamma), "beta": held.get(beta), "gate": None}
        if len(args) > 1:
            operands["gate"] = args[1]
            if args[1] is None and taken[1].default is not None:
                return own(self, *args)
        try:
            layouts = quick_keys.fingerprint(inputs, operands, None, ()) or quick_keys.signature(
                inputs, operands, None, ()
            )
            key = recogniser.settings(self), layouts, len(held), any_autocast(), with_gradients()
            plan = plans.get(key)
        except no_key:
            return own(self, *args)
        kernel, eps = plan or first_call(self, operands, key)
        return own(self, *args) if kernel is None else kernel(operands, eps, None)

    # TorchScript compiles the wrapped function's source, and looks its names up in these globals.
    namespace = inspect.unwrap(own).__globals__
    twin = FunctionType(forward.__code__, namespace, closure=forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return functools.wraps(own)(twin)
