"""Turns Numba functions into an object file that needs neither Numba nor its runtime."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable

from llvmlite import binding
from numba.core import types

from normops.errors import UnavailableError
from normops.runtime import target
from normops.runtime.compiled.primitives import inline

_WRAPPER = """
declare i32 @"{compiled}"(ptr, ptr, {words})
define i64 @normops_{name}({words}) #0 {{
  %result = alloca i64
  %exception = alloca ptr
  store i64 0, ptr %result
  call i32 @"{compiled}"(ptr %result, ptr %exception, {words})
  %value = load i64, ptr %result
  ret i64 %value
}}
attributes #0 = {{ nounwind }}
"""


@functools.cache  # Threads that waited their turn for the same unit do not compile it again.
def compile_unit(module: str, variant: object) -> bytes:
    """The functions that a module exports for `variant`, as C functions of int64 words.

    Their names come first, on a line of their own.
    """
    exports = importlib.import_module(module).exports(variant)
    unit, *others = (_with_c_wrapper(function) for function in exports)
    for other in others:
        unit.link_in(other)
    for symbol in (*unit.functions, *unit.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith("normops_"):
            symbol.linkage = "internal"
    machine = target.machine()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(unit, builder)
    # LLVM would load a call of a missing helper as a call of address zero.
    if missing := [f.name for f in unit.functions if f.is_declaration and f.name.startswith("_ZN")]:
        raise UnavailableError(f"this release of Numba leaves {missing[0][:80]} unlinked")
    names = " ".join(function.__name__ for function in exports)
    return f"{names}\n".encode() + bytes(machine.emit_object(unit))


def _with_c_wrapper(function: Callable[..., object]) -> binding.ModuleRef:
    count = len(inspect.signature(function).parameters)
    dispatcher = inline(function)
    dispatcher.compile((types.int64,) * count)  # type: ignore[attr-defined]
    (compiled,) = dispatcher.overloads.values()  # type: ignore[attr-defined]
    body = binding.parse_assembly(compiled.library.linked_ir())
    wrapper = binding.parse_assembly(
        _WRAPPER.format(
            name=function.__name__,
            compiled=compiled.fndesc.mangled_name,
            words=", ".join(f"i64 %word{i}" for i in range(count)),
        )
    )
    wrapper.triple, wrapper.data_layout = body.triple, body.data_layout
    wrapper.link_in(body)
    return wrapper
