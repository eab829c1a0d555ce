"""Two decorators: for functions that Numba compiles, and for ones that emit LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from normops.runtime.compiled.pipeline import Helper

__all__ = ["types"]  # Besides what is defined here. No code outside the runtime imports Numba.

Function = TypeVar("Function", bound=Callable[..., Any])

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
POINTER = I8.as_pointer()
OPTIONS = {"error_model": "numpy", "_nrt": False, "fastmath": False, "boundscheck": False}


def inline(function: Function) -> Function:
    """Compile `function` into each of its callers."""
    return cast(Function, Helper(function, forceinline=True, **OPTIONS))


def routine(function: Function) -> Function:
    """Compile `function` once for each set of argument types."""
    return cast(Function, Helper(function, **OPTIONS))


def represent(kind: type, as_llvm: Callable[[Any], Any]) -> None:
    """Values of the Numba types of this class are LLVM values of the type `as_llvm(type)`."""
    register_model(kind)(lambda manager, own: models.PrimitiveModel(manager, own, as_llvm(own)))


def on_stack(builder: Any, kind: Any, alignment: int) -> Any:
    """Unfilled room for one value in the function's frame."""
    with builder.goto_entry_block():
        room = builder.alloca(kind)
    room.align = alignment
    return room


class Value(NamedTuple):
    """An argument of a primitive: its LLVM value and its Numba type."""

    ir: Any
    type: Any


def primitive(
    result: Any, implements: Any = None, on: Sequence[tuple[Any, ...]] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *values)` a function that compiled code calls without the builder.

    Args:
        result: The result's Numba type, or a function from the arguments' types to it.
        implements: The operator that this is, for the classes of argument type in `on`.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generic(template: object, arguments: tuple[Any, ...], keywords: object) -> Any:
            if on and not any(all(map(isinstance, arguments, classes)) for classes in on):
                return None
            found = result if isinstance(result, types.Type) else result(*arguments)
            return signature(found, *arguments)

        def lower(context: Any, builder: Any, called: Any, arguments: Sequence[Any]) -> Any:
            value = emit(builder, *map(Value, arguments, called.args))
            return context.get_dummy_value() if called.return_type == types.none else value

        key = implements or emit
        template = type(
            emit.__name__, (AbstractTemplate,), {"generic": generic, "key": staticmethod(key)}
        )
        infer_global(key, types.Function(template))
        for classes in on or [(types.VarArg(types.Any),)]:
            lower_builtin(key, *classes)(lower)
        return emit

    return decorate


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def fetch(builder: Any, pointer: Any) -> None:
    """Ask for a cache line. Any address will do."""
    line = builder.bitcast(pointer, POINTER)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


def suffix(vector: Any) -> str:
    """How the name of an LLVM intrinsic spells a vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def constant(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [value] * vector.count)


def shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """The given lanes of `a` followed by `b`."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def broadcast(builder: Any, scalar: Any, count: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return shuffle(builder, first, first, [0] * count)
