"""Runs a layer's forward on a stand-in, and records everything that its result can depend on.

Results alone cannot show that a layer is a norm: a clamp may not bite, and a flag may be off. So
the run is stopped at the first step, attribute or global that a plain norm would have no use for.
"""

from __future__ import annotations

import dis
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = _names(
    "add radd iadd sub rsub isub mul rmul imul div rdiv idiv truediv rtruediv itruediv neg pow "
    "square sqrt rsqrt reciprocal addcmul mean sum var std var_mean std_mean norm "
    "linalg_vector_norm layer_norm rms_norm permute transpose movedim unsqueeze squeeze"
)
_OF_A_GATE = _names("silu sigmoid")
_RESHAPES = _names("view reshape view_as reshape_as expand expand_as flatten unflatten getitem")
"""Their arguments may change with the shape of x."""
_COPIES = _names("to type type_as float double half bfloat16 contiguous clone")
_QUESTIONS = _names(
    "shape size dim ndim numel len stride is_contiguous dtype is_floating_point device is_cuda "
    "is_cpu layout is_nested promote_types"
)
_TRUSTED = _names("torch normops math typing warnings")
_IMPURE_BUILTINS = _names("print open input exec eval globals __import__")


class NotSwappableError(Exception):
    """Says why a layer is not known to be a norm in a form that normops has."""


@dataclass
class Watch:
    """What one run showed."""

    steps: list[tuple[Any, ...]] = field(default_factory=list)
    """The arithmetic, without its casts. A tensor is named by the step that made it."""
    numbers: set[float] = field(default_factory=set)
    """Those that the steps were given."""
    attributes: set[str] = field(default_factory=set)
    """The layer's, that were read. A parameter is not among them."""
    absent: bool = False
    """Whether one of those is not there."""


def run(
    layer: Any,
    cls: type,
    given: Mapping[str, Tensor],
    parameters: Mapping[str, Any],
    watch: Watch,
    training: bool | None = None,
) -> Tensor:
    """The forward of `cls` on x and perhaps a gate, with these parameters and the layer's state."""
    stand_in: Any = object.__new__(_watched_class(cls))
    state = object.__getattribute__(stand_in, "__dict__")
    state.update(vars(layer), _parameters=dict(parameters), _normops_watch=watch)
    state.pop("forward", None)
    state["training"] = layer.training if training is None else training
    inputs = {**given} | {f"self.{name}": p for name, p in parameters.items() if p is not None}
    words = [value for value in vars(layer).values() if isinstance(value, str)]
    try:
        for base in (base for base in cls.__mro__ if "forward" in vars(base)):
            _require_pure(vars(base)["forward"], cls, words=words)
        with _Recorder(watch, inputs) as recorder:
            y = cls.forward(stand_in, *given.values())  # type: ignore[attr-defined]
    except NotSwappableError:
        raise
    except Exception as error:
        raise NotSwappableError(
            f"it raises {type(error).__name__} on {' and '.join(given)} alone"
        ) from None
    if not isinstance(y, Tensor):
        raise NotSwappableError("it does not return one tensor")
    watch.steps.append(("return", recorder.described(y)))
    return y


def is_constant(value: Any) -> bool:
    """Whether it cannot change while it stays the same object."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, int | float | str | torch.dtype | torch.device)


@functools.cache
def _watched_class(cls: type) -> type:
    def read(self: Any, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name == "__class__":
            return type(self)
        if name in state["_parameters"]:
            return state["_parameters"][name]
        if name in state["_modules"] or name in state["_buffers"]:
            raise NotSwappableError(f"it depends on its {name}")
        static = inspect.getattr_static(cls, name, None)
        if name not in state and isinstance(static, FunctionType | property | staticmethod):
            _require_pure(getattr(static, "fget", None) or getattr(static, "__func__", static), cls)
            return object.__getattribute__(self, name)
        state["_normops_watch"].attributes.add(name)
        if not is_constant(value := object.__getattribute__(self, name)):
            raise NotSwappableError(f"it depends on its {name}")
        return value

    def missing(self: Any, name: str) -> Any:
        object.__getattribute__(self, "__dict__")["_normops_watch"].absent = True
        raise AttributeError(name)

    def write(self: Any, name: str, value: Any) -> None:
        raise NotSwappableError(f"it changes its {name}")

    members = {"__getattribute__": read, "__getattr__": missing, "__setattr__": write}
    return type(cls)(cls.__name__, (cls,), members)


def _is_trusted(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    is_code = callable(value) or isinstance(value, ModuleType)
    plain = is_code and not isinstance(value, torch.nn.Module)
    return plain and str(module).partition(".")[0] in _TRUSTED and not hasattr(value, "__wrapped__")


def _require_pure(
    function: Any, cls: type, seen: frozenset[Any] = frozenset(), words: Sequence[str] = ()
) -> None:
    """Raise if the function, or one that it names, can reach state outside the layer.

    A table of activations is no such state, if those that the layer's `words` choose are pure.
    """
    if _is_trusted(function) or function in seen:
        return
    if not isinstance(function, FunctionType):
        raise NotSwappableError(
            f"it calls {getattr(function, '__name__', 'code')}, which is opaque"
        )
    for name, value in _outside_names(function):
        if isinstance(value, FunctionType):
            _require_pure(value, cls, seen | {function})
        elif chosen := _activations(value, words):
            for activation in chosen:
                _require_pure(activation.forward, activation, seen | {function})
        elif not (
            _is_trusted(value)
            or isinstance(value, logging.Logger)
            or any(value is base for base in cls.__mro__)
            or (name.isupper() and isinstance(value, float))
        ):
            raise NotSwappableError(f"it depends on {name}, which is outside the layer")


def _activations(table: Any, words: Sequence[str]) -> list[Any]:
    """The classes that a table such as transformers' ACT2FN has under these names."""
    if not isinstance(table, dict):
        return []
    found = [dict.get(table, word) for word in words if word in table]
    are_layers = all(isinstance(each, type) and issubclass(each, torch.nn.Module) for each in found)
    return found if are_layers else []


def _outside_names(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals and enclosing variables that it uses."""
    codes = [function.__code__]
    for code in codes:  # The list grows.
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for step in dis.get_instructions(code):
            name = str(step.argval)
            if step.opname in ("IMPORT_NAME", "STORE_GLOBAL"):
                yield name, None
            elif step.opname == "LOAD_GLOBAL" and name in function.__globals__:
                yield name, function.__globals__[name]
            elif step.opname == "LOAD_GLOBAL" and name in _IMPURE_BUILTINS:
                yield name, None
    yield from inspect.getclosurevars(function).nonlocals.items()


class _Recorder(TorchFunctionMode):
    def __init__(self, watch: Watch, inputs: Mapping[str, Tensor]) -> None:
        self._watch, self._kept = watch, list(inputs.values())  # Kept, so that no id is reused.
        self._origins: dict[int, object] = {id(tensor): name for name, tensor in inputs.items()}
        self._storages = {tensor.untyped_storage().data_ptr() for tensor in inputs.values()}
        self._dtypes = {torch.float32, torch.float64, *(t.dtype for t in inputs.values())}
        self._allowed = (
            _ARITHMETIC | _RESHAPES | _COPIES | (_OF_A_GATE if "gate" in inputs else set())
        )
        self._records_gradients = torch.is_grad_enabled()
        self._devices = {tensor.device for tensor in inputs.values()}

    def described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._origins:
                raise NotSwappableError("it uses a tensor that is not its input or a parameter")
            return self._origins[id(value)]
        if isinstance(value, tuple | list):
            return tuple(map(self.described, value))
        if isinstance(value, float | int):
            self._watch.numbers.add(float(value))
        return None if isinstance(value, torch.dtype) else value

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, full = kwargs or {}, getattr(func, "__name__", "an operator")
        full = func.__self__.__name__ if full == "__get__" else full  # type: ignore[attr-defined]
        if (name := full.strip("_")) in _QUESTIONS:
            return func(*args, **kwargs)
        if name not in self._allowed or "out" in kwargs:
            raise NotSwappableError(f"it calls {name}")
        in_place = full.startswith("__i") or (full.endswith("_") and not full.endswith("__"))
        if (in_place or kwargs.get("inplace")) and args[
            0
        ].untyped_storage().data_ptr() in self._storages:
            raise NotSwappableError("it works in place")
        step: Any = name, self.described(args), self.described(sorted(kwargs.items()))
        results = func(*args, **kwargs)
        tracked = any(isinstance(a, Tensor) and a.requires_grad for a in args[:1])
        if name not in _COPIES:
            sized = name in _RESHAPES and name != "getitem"
            self._watch.steps.append((name, step[1][0]) if sized else step)
        for index, result in enumerate(results if isinstance(results, tuple) else [results]):
            if result.dtype not in self._dtypes or result.device not in self._devices:
                raise NotSwappableError(f"it converts to {result.dtype} on {result.device}")
            if tracked and self._records_gradients and not result.requires_grad:
                raise NotSwappableError("it stops the gradient")
            origin = step[1][0] if name in _COPIES else (len(self._watch.steps), index)
            self._origins[id(result)] = origin
            self._kept.append(result)
        return results
