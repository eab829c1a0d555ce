"""Writes the C function around a user's statement.

It takes one tuple: None, an array with the sizes and eps, and then the arrays. For CUDA, one
array with their addresses and the stream follows in their place.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from normops.arrays import accumulator
from normops.operations import Dtype, Op, Shape
from normops.runtime.c_layout import MACROS

STATISTICS = "mean", "rstd"
_TYPES = {"float64": "double", "float32": "float", "float16": "_Float16", "bfloat16": "uint16_t"}
_TYPES |= {"float8_e4m3fn": "uint8_t", "int8": "int8_t"}
_CUDA_TYPES = _TYPES | {"float16": "__half", "bfloat16": "__nv_bfloat16"}
_SUMMED = {Shape.PER_COLUMN: "1", Shape.PER_BATCH: "NORMOPS_NUMBER(0) / NORMOPS_NUMBER(4)"}
"""The rows of each kind of result that is a sum, and so starts at zero."""

_START = """
#include <stdint.h>
#include <string.h>
#ifdef __cplusplus
#define NORMOPS_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define NORMOPS_EXPORT __attribute__((visibility("default")))
#endif
#define NORMOPS_NUMBER(i) (((double *)NORMOPS_DATA(NORMOPS_ITEM(normops_call, 1)))[i])
#define NORMOPS_BYTES(array, rows) ((size_t)(NORMOPS_NUMBER(1) * (rows)) * sizeof(*array))
"""
_ON_THE_CPU = """
#define NORMOPS_POINTER(i) (NORMOPS_ITEM(normops_call, i + 2) == NORMOPS_ITEM(normops_call, 0) \\
    ? NULL : NORMOPS_DATA(NORMOPS_ITEM(normops_call, i + 2)))
#define NORMOPS_ZERO(array, rows) memset(array, 0, NORMOPS_BYTES(array, rows))
#define NORMOPS_ERROR NULL
"""
_ON_A_GPU = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define NORMOPS_POINTER(i) (((void **)NORMOPS_DATA(NORMOPS_ITEM(normops_call, 2)))[i])
#define NORMOPS_ZERO(array, rows) cudaMemsetAsync(array, 0, NORMOPS_BYTES(array, rows), stream)
#define NORMOPS_ERROR (cudaPeekAtLastError() ? cudaGetErrorString(cudaGetLastError()) : NULL)
"""


@dataclass(frozen=True)
class Variant:
    """One function of the library."""

    op: Op
    dtype: str
    parameter_dtype: str

    @property
    def symbol(self) -> str:
        return f"normops_{self.op.direction}_{self.dtype}_{self.parameter_dtype}"

    @property
    def arrays(self) -> dict[str, str]:
        """The dtype of each array, in the order in which they are passed."""
        op = self.op

        def dtype(name: str) -> str:
            is_parameter = op.operand(name).dtype is Dtype.PARAMETER
            return self.parameter_dtype if is_parameter else op.dtype_of(name, self.dtype)

        statistics = dict.fromkeys(STATISTICS, accumulator(self.dtype))
        return {n: dtype(n) for n in op.inputs} | statistics | {n: dtype(n) for n in op.outputs}


def source(statements: Iterable[tuple[Variant, str]], cuda: bool) -> str:
    functions = (_function(variant, statement, cuda) for variant, statement in statements)
    return "\n".join([MACROS, _START, _ON_A_GPU if cuda else _ON_THE_CPU, *functions])


def _function(variant: Variant, statement: str, cuda: bool) -> str:
    types, arrays, op = _CUDA_TYPES if cuda else _TYPES, variant.arrays, variant.op
    variables = {
        name: (f"{types[dtype]} *", f"NORMOPS_POINTER({index})")
        for index, (name, dtype) in enumerate(arrays.items())
    }
    for index, name in enumerate(("rows", "width", "inner", "eps", *["tokens"] * op.modulated)):
        kind = types[accumulator(variant.dtype)] if name == "eps" else "int64_t"
        variables[name] = kind, f"NORMOPS_NUMBER({index})"
    if cuda:
        variables["stream"] = "cudaStream_t", f"NORMOPS_POINTER({len(arrays)})"
    lines = [
        f"NORMOPS_EXPORT const char *{variant.symbol}(void *normops_call) {{",
        *(  # The source may have a macro of that name, such as a fixed eps.
            f"#ifndef {name}\n{kind} {name} = ({kind}){value}; (void){name};\n#endif"
            for name, (kind, value) in variables.items()
        ),
        *(f"NORMOPS_ZERO({r.name}, {_SUMMED[r.shape]});" for r in op.results if r.shape in _SUMMED),
        f'#line 1 "the {op.direction} statement for {variant.dtype}"',
        f"{{ {statement}",
        "; } return NORMOPS_ERROR; }",
    ]
    return "\n".join(lines)
