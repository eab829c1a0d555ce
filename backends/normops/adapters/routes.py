"""The ways in for a user's kernel, and which adapter each takes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

from normops.adapters import interpreter, signatures
from normops.adapters.declaration import Declaration, Declared, Keywords
from normops.adapters.functions import FunctionBackend
from normops.interface import Backend
from normops.runtime import import_module

_KEYWORDS = "_normops_keywords"
"""The attribute in which a decorated class keeps its declaration."""


def backend(**keywords: Unpack[Keywords]) -> Callable[[Any], Any]:
    """Declare what a kernel takes: `@normops.backend(arrays="torch", dtypes="float32")`.

    It decorates a function, a `torch.nn.Module` class or a `torch.autograd.Function`. For a class,
    whatever is not declared is found by calling it.

    Args:
        arrays: "numpy" (the default), "torch", "cupy" or "jax".
        dtypes: The dtypes of x that it takes.
        devices: "cpu", "cuda" or both. By default "cuda" for CuPy and "cpu" otherwise.
        op: The operation, or one form of it such as "layer_norm:axis=1". The function takes
            its operands in order, then eps.
        direction: "forward" or "backward". A forward on torch or JAX arrays has a backward too.
        saves: True if the forward returns its results and then what it saved. The function that
            `@kernel.backward` decorates gets that after eps.
        offset: Its scale is `offset + gamma`.
        bias: False if it has no beta.
        residual: "float32" if it keeps the residual stream in that dtype.
        gate_first: True if it normalises `x * silu(gate)`.
        to: "int8" if it quantizes to that type.
        static: True if it is given its scale, after gamma, and returns none.
        eps: The one eps that it computes with.
        overwrites: The operands that it may write to, and may return.
        strided: False if every operand must be contiguous.
        mixed: False if gamma and beta must have x's dtype.
        optional: True to receive None for an absent gamma or beta, not ones or zeros.
        width_multiple: Every width that it takes is a multiple of this.
        max_width: The widest row that it takes.
        max_rows: The most rows that it takes.
    """
    given = {name: _repeatable(value) for name, value in keywords.items()}
    declared = Declaration.of(given)

    def decorate(kernel: Any) -> Any:
        if not _is_torch_class(kernel):
            if declared.arrays == "jax":
                return import_module("normops.adapters.jax_functions").JaxFunction(kernel, declared)
            return FunctionBackend(kernel, declared)
        module, name, metaclass = kernel.__module__, kernel.__name__, kernel.__class__
        if id(getattr(sys.modules.get(module), name, None)) == id(kernel):
            # The class is already in use under its name, and must stay as it is.
            kernel = metaclass(name, (kernel,), {"__module__": module})
        setattr(kernel, _KEYWORDS, given)
        return kernel

    return decorate


def _repeatable(value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else value


def native(
    source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    forward: str = "",
    backward: str = "",
    flags: str | Iterable[str] = (),
    **keywords: Unpack[Keywords],
) -> Backend:
    """A kernel in C, C++ or CUDA. It is compiled when it is first used.

    Args:
        source: One file or several, relative to the calling Python file.
        forward: A statement that calls the kernel. It sees pointers named as the operands and
            results, and `rows`, `width`, `eps`, `mean`, `rstd` and, for CUDA, `stream`.
        backward: Likewise. `mean` and `rstd` hold what the forward left in them.
        flags: For the compiler and the linker. They follow `-O2`.
        keywords: Those of `normops.backend`. By default it takes float32, without mixed dtypes.
    """
    caller = sys._getframe(1).f_globals.get("__file__")
    folder = Path(caller).resolve().parent if caller else Path.cwd()
    names = [source] if isinstance(source, str | os.PathLike) else list(source)
    statements = {"forward": forward, "backward": backward}
    made: Backend = import_module("normops.adapters.native_code.backend").declare(
        [folder / name for name in names], folder, statements, flags, keywords
    )
    return made


def adapt(kernel: Any, op: str, parameters: Mapping[str, Any]) -> Backend:
    """The backend for any of the things that `--backend` may name."""
    if isinstance(kernel, type) and issubclass(kernel, Backend):
        known = [each.name for each in signatures.named_parameters(kernel)]
        signatures.require_known(kernel.__name__, parameters, known)
        return kernel(**parameters)
    if _is_torch_class(kernel):
        classes = import_module("normops.adapters.classes")  # It imports torch.
        kernel = classes.recognised(kernel, getattr(kernel, _KEYWORDS, {}), op, parameters)
        return interpreter.if_needed(kernel)
    if not isinstance(kernel, Backend):
        if not callable(kernel):
            raise TypeError(f"a backend is a function or a Backend, got {type(kernel).__name__}")
        if _is_torch_class(type(kernel)):
            raise TypeError(f"give the class {type(kernel).__name__}, and not an instance of it")
        kernel = backend()(kernel)
    if not isinstance(kernel, Declared):
        signatures.require_known(kernel.name or type(kernel).__name__, parameters, ())
        return kernel  # type: ignore[no-any-return]
    return interpreter.if_needed(kernel.prepared(parameters))


def _is_torch_class(kernel: Any) -> bool:
    torch = sys.modules.get("torch")
    bases = (torch.nn.Module, torch.autograd.Function) if hasattr(torch, "nn") and torch else ()
    return isinstance(kernel, type) and issubclass(kernel, bases)
