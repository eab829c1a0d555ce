"""ONNX Runtime's fused operators on the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from normops.dtypes import DTYPES
from normops.ops import Array, Problem
from normops.peers.graphs import Graph, GraphBackend

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read once, when the runtime is imported.

_OPERATORS = {
    "layer_norm": ("", "LayerNormalization"),
    "rms_norm": ("", "RMSNormalization"),
    "add_layer_norm": ("com.microsoft", "SkipLayerNormalization"),
    "add_rms_norm": ("com.microsoft", "SkipSimplifiedLayerNormalization"),
}
_OPSETS = {"": 23, "com.microsoft": 1}
_IR_VERSION = 11


class OnnxRuntimeBackend(GraphBackend):
    dtypes = ("float64", "float32", "float16")
    requires: Mapping[str, str] = dict.fromkeys(
        ("onnxruntime", "onnx"), "pip install 'normbench[peers]'"
    )

    def unsupported(self, problem: Problem) -> str | None:
        if problem.op.fused and len(problem.x.shape) not in (2, 3):
            return "adds a residual to x of two or three axes only"
        return super().unsupported(problem)

    def compile(self, graph: Graph) -> Any:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = graph.threads, 1
        return onnxruntime.InferenceSession(_model(graph), options, ["CPUExecutionProvider"])

    def call(self, compiled: Any, graph: Graph, inputs: list[Array]) -> Callable[[], Any]:
        run, outputs = compiled.run, list(graph.op.outputs)
        feed = dict(zip(graph.inputs, inputs, strict=True))
        if graph.op.fused:
            return lambda: tuple(run(outputs, feed))
        return lambda: run(outputs, feed)[0]


def _model(graph: Graph) -> bytes:
    from onnx import helper, numpy_helper

    def like_x(names: tuple[str, ...]) -> list[Any]:
        element = helper.np_dtype_to_tensor_dtype(DTYPES[graph.dtype])
        return [helper.make_tensor_value_info(name, element, graph.shape) for name in names]

    op, (domain, operator) = graph.op, _OPERATORS[graph.op.name]
    node = helper.make_node(
        operator,
        [*graph.inputs, *graph.constants],
        ["y", "", "", "sum"] if op.fused else ["y"],  # The statistics are not asked for.
        domain=domain,
        epsilon=graph.eps,
    )
    constants = [numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    model = helper.make_model(
        helper.make_graph([node], op.name, like_x(graph.inputs), like_x(op.outputs), constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
    )
    return bytes(model.SerializeToString())
