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
    input_name, inputs = list(inspect.signature(own).parameters)[1], ("x", "gamma", "beta")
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
            norm = recogniser.of_call(layer, x)
        except NotSwappableError:
            return None, 0.0
        return (norm.kernel(operands), norm.eps) if norm.names == names else (None, 0.0)

    def unusual(layer: Any, args: Any, kwargs: Any) -> Any:
        """Tracers, transforms and modes get the layer's own code. A compiler fuses that itself."""
        if not args and list(kwargs) == [input_name]:
            return forward(layer, kwargs[input_name])
        if len(args) != 1 or kwargs or compiling() or modes.intercepted(*args, *layer.parameters()):
            return own(layer, *args, **kwargs)
        return forward(layer, *args, _plain=True)  # It is only a default device.

    def first_call(layer: Any, operands: Operands, key: tuple[Any, ...]) -> Any:
        plan = planned(layer, operands)
        if len(plans) >= dispatch.MAX_PLANS:
            plans.clear()
        plans[recogniser.settings(layer), *key[1:]] = plan  # It may have read more attributes.
        return plan

    def forward(self: Any, *args: Any, _plain: bool = False, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or compiling() or (any_active() and not _plain):
            return unusual(self, args, kwargs)
        held = self._parameters
        operands = {"x": args[0], "gamma": held.get(gamma), "beta": held.get(beta)}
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
