"""Calls a `torch.nn.Module` class or a `torch.autograd.Function` by the names of its arguments."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from normops.adapters import signatures
from normops.adapters.signatures import is_name_for, named_parameters
from normops.errors import BuildError
from normops.interface import Operands
from normops.operations import Op

PROBE_WIDTH = 128
FURTHER = "residual", "gate", "scale", "shift"
"""The operands beside x that change from call to call."""


class Callee(ABC):
    """A class, and what its arguments' names say that it takes."""

    roles: set[str]
    """Those of "gamma", "beta", "eps" and `FURTHER` that it can be given."""
    required: set[str]
    """Those of `FURTHER` that it must be given."""

    def __init__(self, cls: Any, parameters: Mapping[str, Any], wanted: Op | None) -> None:
        self.cls, self.parameters = cls, parameters

    @abstractmethod
    def bind(self, operands: Operands, eps: float, width: int) -> Callable[[], Any]:
        """The call on these tensors. Autograd records it only if one of them requires that."""

    @abstractmethod
    def adapter(self) -> str:
        """The few lines that make a backend of the class by hand."""

    def reusing(self) -> Callee:
        """The same, for operands of one layout, where only the latest bound call need work."""
        return self

    def refusal(self, cause: str) -> BuildError:
        return BuildError(
            f"{self.cls.__name__} {cause}.\nName this in its place, with the call put right:\n\n"
            + self.adapter()
        )

    def _matched(self, arguments: Iterable[Parameter], roles: Iterable[str]) -> dict[str, str]:
        """The argument for each role that has one. Every other must have a value already."""
        found: dict[str, str] = {}
        for argument in (each for each in arguments if each.name not in self.parameters):
            # A switch such as `bias=True` is no operand, and `dim=-1` is no width.
            default = argument.default
            free = () if type(default) is bool or (type(default) is int and default < 0) else roles
            fitting = (r for r in free if r not in found and is_name_for(r, argument.name))
            if role := next(fitting, "config" * (argument.name in ("config", "cfg"))):
                found[role] = argument.name
            elif argument.default is Parameter.empty:
                raise self.refusal(f"needs the argument {argument.name}, whose meaning is unknown")
        return found


class FunctionCallee(Callee):
    def __init__(self, cls: Any, parameters: Mapping[str, Any], wanted: Op | None) -> None:
        super().__init__(cls, parameters, wanted)
        self._takes_context = cls.setup_context is torch.autograd.Function.setup_context
        self._arguments = named_parameters(cls.forward)[self._takes_context :]
        if not self._arguments:
            raise self.refusal("does not name the arguments of its forward")
        signatures.require_known(cls.__name__, parameters, [a.name for a in self._arguments])
        # "g", "scale" and "shift" are also names for gamma and beta, unless those have others.
        named = {each.name.lower() for each in self._arguments}
        has_gamma = bool(named & {"gamma", "weight", "w"})
        early = ["gate"] * has_gamma + ["scale", "shift"] * (has_gamma and "scale" in named)
        early = (
            [name for name in FURTHER if name in wanted.inputs]
            if wanted and wanted.has_step
            else early
        )
        roles = "x", "residual", *early, "gamma", "beta", "gate", "eps", "shape", "width"
        self._names = self._matched(self._arguments, roles)
        if "x" not in self._names or "config" in self._names:
            raise self.refusal("has arguments whose meaning is unknown")
        self.roles = set(self._names)
        self.required = _required(self._arguments, self._names)

    def bind(self, operands: Operands, eps: float, width: int) -> Callable[[], Any]:
        known = {**operands, "eps": eps, "shape": (width,), "width": width}
        if "beta" in self._names and known.get("beta") is None:  # An RMSNorm with a bias.
            known["beta"] = operands["gamma" if "gamma" in operands else "x"].new_zeros(width)
        values = {name: known[role] for role, name in self._names.items() if role in known}
        values |= self.parameters
        # Its backward may have no gradient for the defaults that follow, so they are left out.
        last = max(i for i, each in enumerate(self._arguments) if each.name in values)
        given = [values.get(each.name, each.default) for each in self._arguments[: last + 1]]
        if any(isinstance(value, Tensor) and value.requires_grad for value in given):
            return partial(self.cls.apply, *given)
        if not self._takes_context:
            return partial(self.cls.forward, *given)
        # `apply` takes microseconds, which torch's own kernel does not pay. The forward is told
        # that gradients are needed, so that it saves what it would in training, as torch's does.
        context: Any = torch.autograd.function.FunctionCtx()
        context.needs_input_grad = tuple(isinstance(value, Tensor) for value in given)
        return partial(self.cls.forward, context, *given)

    def adapter(self) -> str:
        return (
            '    @normops.backend(arrays="torch", op="layer_norm")\n'
            "    def kernel(x, gamma, beta, eps):\n"
            f"        return {self.cls.__name__}.apply(x, gamma, beta, eps)"
        )


class ModuleCallee(Callee):
    def __init__(self, cls: Any, parameters: Mapping[str, Any], wanted: Op | None) -> None:
        super().__init__(cls, parameters, wanted)
        arguments = _constructor_arguments(cls)
        signatures.require_known(cls.__name__, parameters, [each.name for each in arguments])
        # The first argument is the width, unless its name says otherwise.
        first = [a for a in arguments[:1] if a.default is a.empty and a.name not in parameters]
        sized = [
            a for a in first if not is_name_for("eps", a.name) and a.name not in ("config", "cfg")
        ]
        roles = ("eps", "group") if sized else ("eps", "shape", "width")
        self._names = self._matched(arguments[len(sized) :], roles)
        self._names |= {"width": sized[0].name} if sized else {}

        inputs = named_parameters(cls.forward)[2:]
        self._inputs = self._matched(inputs, FURTHER)
        self.required = _required(inputs, self._inputs)
        module, config = self._first_built()
        self._places = self._found_parameters(module)
        self.roles = {*self._places, *self._inputs}
        self.roles |= {"eps"} if "eps" in self._names or config.gave_eps else set()

    def _first_built(self) -> tuple[torch.nn.Module, _Config]:
        """Finds out whether it takes its width as a number or as a shape."""
        config, errors = _Config(PROBE_WIDTH, 1e-5), []
        for self._takes_shape in (False, True):
            try:
                return self._built(config), config
            except Exception as error:
                errors.append(error)
        raise self.refusal(f"cannot be built: {type(errors[0]).__name__}: {errors[0]}")

    def _built(self, config: _Config) -> torch.nn.Module:
        size = (config.width,) if self._takes_shape else config.width
        known = {"width": size, "shape": size, "eps": config.value, "config": config}
        known["group"] = config.width  # A layer that normalises in groups gets a single one.
        given = {name: known[role] for role, name in self._names.items()}
        return self.cls(**given, **self.parameters).eval()  # type: ignore[no-any-return]

    def _found_parameters(self, module: torch.nn.Module) -> dict[str, str]:
        """The names of gamma and beta. Of two with unusual names, gamma comes first."""
        shapes = {name: each.shape for name, each in module.named_parameters()}
        for index, (name, shape) in enumerate(shapes.items()):
            if index > 1 or not shape.numel() == max(shape, default=1) == PROBE_WIDTH:
                raise self.refusal(f"has the parameter {name}, which is neither gamma nor beta")
        names = sorted(shapes, key=lambda name: is_name_for("beta", name.rpartition(".")[2]))
        return dict(zip(("gamma", "beta"), names, strict=False))

    def _ready(self, width: int, eps: float, device: Any, dtype: Any, thread: int) -> Any:
        return self._built(_Config(width, eps)).to(device, dtype).requires_grad_(False)

    def reusing(self) -> Callee:
        twin = copy.copy(self)
        vars(twin)["_ready"] = functools.lru_cache(maxsize=16)(self._ready)
        return twin

    def bind(self, operands: Operands, eps: float, width: int) -> Callable[[], Any]:
        x = operands["x"]
        module = self._ready(width, eps, x.device, x.dtype, threading.get_ident())
        for role, name in self._places.items():
            path, _, own = name.rpartition(".")
            owner: Any = module.get_submodule(path)
            built, given = owner._parameters[own], operands.get(role)
            given = torch.zeros_like(built) if given is None else given
            given = given if given.shape == built.shape else given.view(built.shape)
            # As a plain attribute too, since finding a parameter costs half a microsecond.
            owner._parameters[own] = vars(owner)[own] = given
        hooked = module._forward_hooks or module._forward_pre_hooks
        call = module if hooked or type(module).__call__ is not _CALL else module.forward
        return partial(
            call, x, **{n: operands[r] for r, n in self._inputs.items() if r in operands}
        )

    def adapter(self) -> str:
        return (
            '    @normops.backend(op="layer_norm")\n'
            f"    class Kernel({self.cls.__name__}):\n"
            "        def __init__(self, width, eps):\n"
            "            super().__init__(width, eps)\n\n"
            "        def forward(self, x):\n"
            "            return super().forward(x)"
        )


_CALL = torch.nn.Module.__call__


def _constructor_arguments(cls: type) -> list[Parameter]:
    """With those of its bases, if it hands *args or **kwargs on to them."""
    found: dict[str, Parameter] = {}
    handed_on = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}
    required_too = True
    for init in (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        own = named_parameters(init)[1:]
        found |= {
            each.name: each
            for each in own
            if each.name not in found and (required_too or each.default is not each.empty)
        }
        if not handed_on & {each.kind for each in inspect.signature(init).parameters.values()}:
            break
        # One that needs arguments of its own gives its base those that the base needs.
        required_too &= all(each.default is not each.empty for each in own)
    return sorted(found.values(), key=lambda each: each.default is not each.empty)


class _Config:
    """Stands in for a model's config, for a layer that reads its width and eps from one."""

    def __init__(self, width: int, eps: float) -> None:
        self.width, self.value, self.gave_eps = width, eps, False

    def __getattr__(self, name: str) -> Any:
        if is_name_for("eps", name):
            self.gave_eps = True
            return self.value
        if is_name_for("width", name):
            return self.width
        raise AttributeError(f"it reads config.{name}, whose meaning is unknown")


def _required(arguments: Iterable[Parameter], names: Mapping[str, str]) -> set[str]:
    without_default = {each.name for each in arguments if each.default is each.empty}
    return {role for role in FURTHER if names.get(role) in without_default}
