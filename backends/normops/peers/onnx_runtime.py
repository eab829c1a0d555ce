"""ONNX Runtime's fused operators on the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from normops.arrays import DTYPES, Array
from normops.interface import Problem
from normops.peers.graphs import Graph, GraphBackend

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read once, when the runtime is imported.

_OPSET, _IR_VERSION = 21, 10
_BFLOAT16 = 16  # Its number in ONNX.


class OnnxRuntimeBackend(GraphBackend):
    dtypes = ("float32", "float16", "bfloat16")  # In float64 it would round eps to float32.
    requires: Mapping[str, str] = dict.fromkeys(
        ("onnxruntime", "onnx"), "pip install 'normbench[peers]'"
    )

    def unsupported(self, problem: Problem) -> str | None:
        if problem.op.fused and problem.x.dtype == "bfloat16":
            return "has no addition in bfloat16"
        return super().unsupported(problem)

    def compile(self, graph: Graph) -> Any:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = graph.threads, 1
        # On the CPU, SkipLayerNormalization is several times slower than the two nodes it fuses.
        slower = ["SkipLayerNormFusion"]
        return onnxruntime.InferenceSession(
            _model(graph), options, ["CPUExecutionProvider"], disabled_optimizers=slower
        )

    def call(self, compiled: Any, graph: Graph, inputs: list[Array]) -> Callable[[], Any]:
        if graph.dtype == "bfloat16":
            return partial(_run_bfloat16, compiled, inputs[0].view(np.uint16))
        run, outputs = compiled.run, list(graph.op.outputs)
        feed = dict(zip(graph.inputs, inputs, strict=True))
        if graph.op.fused:
            return lambda: tuple(run(outputs, feed))
        return lambda: run(outputs, feed)[0]


def _run_bfloat16(session: Any, bits: Array) -> Array:
    """`run` converts no bfloat16 in either direction, so the memory is shared by hand."""
    from onnxruntime import OrtValue

    x = OrtValue.ortvalue_from_numpy_with_onnx_type(np.ascontiguousarray(bits), _BFLOAT16)
    (y,) = session.run_with_ort_values(["y"], {"x": x})
    interface = {"data": (y.data_ptr(), False), "shape": bits.shape, "typestr": bits.dtype.str}
    owner = SimpleNamespace(value=y, __array_interface__={**interface, "version": 3})
    return np.asarray(owner).view(DTYPES["bfloat16"])


def _model(graph: Graph) -> bytes:
    from onnx import helper, numpy_helper

    def like_x(names: tuple[str, ...]) -> list[Any]:
        element = helper.np_dtype_to_tensor_dtype(DTYPES[graph.dtype])
        return [helper.make_tensor_value_info(name, element, graph.shape) for name in names]

    op = graph.op
    operator = "LayerNormalization" if op.centred else "SimplifiedLayerNormalization"
    source = "sum" if op.fused else "x"
    nodes = [helper.make_node("Add", graph.inputs, ["sum"])] if op.fused else []
    nodes.append(helper.make_node(operator, [source, *graph.constants], ["y"], epsilon=graph.eps))
    constants = [numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    model = helper.make_model(
        helper.make_graph(nodes, op.name, like_x(graph.inputs), like_x(op.outputs), constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return bytes(model.SerializeToString())
