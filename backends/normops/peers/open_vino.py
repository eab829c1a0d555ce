"""OpenVINO on the CPU, given the graphs that its compiler turns into MVN and RMS kernels."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from normops.arrays import DTYPES, Array
from normops.peers.graphs import Graph, GraphBackend

# Importing openvino sends a usage event. Old releases ignore the variable, but all of them
# use a stub when their telemetry package cannot be imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class OpenVinoBackend(GraphBackend):
    dtypes = tuple(_TYPES)  # It accepts float64, but computes that in float32.
    requires: Mapping[str, str] = {"openvino": "pip install 'normbench[peers]'"}

    def compile(self, graph: Graph) -> Any:
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": graph.threads,
            "ENABLE_HYPER_THREADING": True,  # Or it would use fewer threads than asked.
            "INFERENCE_PRECISION_HINT": _TYPES[graph.dtype],  # The default may be bfloat16.
        }
        return _core().compile_model(_model(graph), "CPU", options)

    def call(self, compiled: Any, graph: Graph, inputs: list[Array]) -> Callable[[], Any]:
        from openvino import Shape, Tensor

        request, element = compiled.create_infer_request(), compiled.input(0).element_type
        shape, dtype, fused = Shape(graph.shape), DTYPES[graph.dtype], graph.op.fused

        def tensor(array: Array) -> Any:
            bits = array.view(np.uint16) if graph.dtype == "bfloat16" else array
            return Tensor(bits, shape, element)  # It shares the array's memory.

        copied = [index for index, array in enumerate(inputs) if not array.flags.carray]
        for index, array in enumerate(inputs):
            if index not in copied:
                request.set_input_tensor(index, tensor(array))

        def output(index: int) -> Array:
            result = np.empty(graph.shape, dtype)
            request.set_output_tensor(index, tensor(result))
            return result

        def infer() -> Any:
            dense = {index: inputs[index].copy() for index in copied}
            for index, array in dense.items():
                request.set_input_tensor(index, tensor(array))
            results = (output(0), output(1)) if fused else output(0)
            request.infer(share_outputs=True, decode_strings=False)
            return results

        return infer


@functools.cache
def _core() -> Any:
    import openvino

    return openvino.Core()


def _model(graph: Graph) -> Any:
    from openvino import Model, Type
    from openvino import opset13 as ops

    element = getattr(Type, _TYPES[graph.dtype])
    inputs = [ops.parameter(graph.shape, element) for _ in graph.inputs]
    x = ops.add(*inputs) if graph.op.fused else inputs[0]
    last, leading = np.array([-1]), (1,) * (len(graph.shape) - 1)
    if graph.op.centred:
        y = ops.mvn(x, last, True, graph.eps, "inside_sqrt")
    else:
        wide = ops.convert(x, Type.f32)
        mean_square = ops.reduce_mean(ops.power(wide, np.float32(2)), last, True)
        root = ops.sqrt(ops.add(mean_square, np.float32(graph.eps)))
        y = ops.multiply(wide, ops.divide(np.float32(1), root))
    for name, values in graph.constants.items():
        row = ops.constant(values.astype(np.float32).reshape(*leading, -1), y.get_element_type())
        y = (ops.multiply if name == "gamma" else ops.add)(y, row)
    return Model([ops.convert(y, element), *[x] * graph.op.fused], inputs)
