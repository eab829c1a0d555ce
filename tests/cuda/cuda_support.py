"""Problems to plan, and calls to run and grade."""

import functools
import itertools

from normbench.cases.corpus.kinds import CaseMaker
from normbench.cases.inputs import dense_steps, for_kernel
from normbench.oracle import grading
from normops import dispatch
from normops.arrays import DTYPES, Layout, accumulator, frameworks
from normops.interface import Problem
from normops.kernels.cuda import planner
from normops.operations import DIRECTIONS, OPS, find, unpack

H100 = planner.Limits(multiprocessors=132, shared_bytes=227 << 10)
FORMS = [
    ("layer_norm:offset=1", "float32"),
    ("rms_norm:offset=1", "bfloat16"),
    ("add_layer_norm:residual=float32", "float16"),
    ("add_rms_norm:offset=1,residual=float32", "bfloat16"),
    ("layer_norm:axis=1", "float64"),
    ("add_layer_norm:axis=1,offset=1,residual=float32", "bfloat16"),
]
STEPS = [
    ("gated_rms_norm", "float32"),
    ("gated_rms_norm:offset=1", "bfloat16"),
    ("gated_rms_norm:gate_first=True", "float16"),
    ("gated_rms_norm:gate_first=True", "float64"),
    ("modulated_layer_norm", "bfloat16"),
    ("modulated_layer_norm", "float32"),
    ("quantized_rms_norm", "bfloat16"),
    ("quantized_rms_norm:static=True", "float64"),
    ("add_quantized_rms_norm:to=int8", "float32"),
    ("add_quantized_rms_norm:to=int8,static=True,residual=float32", "float16"),
]
PLAIN = [op for op in OPS.values() if not op.has_step]


def label(op):
    return f"{op.label}-{op.direction}"


def problem(op, shape, dtype, parameter_dtype=None):
    """A call on contiguous operands."""
    layouts = {}
    for name in op.inputs:
        own, kind = for_kernel(op, shape), op.dtype_of(name, dtype)
        if not op.operand(name).like_x:
            own = op.shape_of(name, shape)
        if name in op.parameters:
            kind = parameter_dtype or dtype
        strides = tuple(step * DTYPES[kind].itemsize for step in dense_steps(own))
        layouts[name] = Layout(own, strides, kind, "cuda:0")
    return Problem(op, frameworks.get("numpy"), layouts)


@functools.cache
def variants():
    """The plain variants and those of `FORMS` and `STEPS`, each with its widest call found."""
    pairs = {(a, b if a == b else accumulator(a, b)) for a in DTYPES for b in DTYPES}
    widths = [7, *(size << power for power in range(2, 16) for size in (2, 3)), 70_001]
    found = {}
    calls = [*itertools.product(PLAIN, sorted(pairs))]
    calls += [(find(op, way), (dtype, dtype)) for op, dtype in FORMS for way in DIRECTIONS]
    calls += [(find(op), (dtype, dtype)) for op, dtype in STEPS]
    calls += [(find("rms_norm:offset=1", "backward"), ("bfloat16", "float32"))]
    for (op, pair), width in itertools.product(calls, sorted(widths)):
        for launch in planner.schedule(problem(op, (1, 4, width), *pair), H100, True).launches:
            found[launch.variant] = op, width
    return found


def maker(op, dtype, seed=0):
    return CaseMaker("cuda", op, dtype, 1e-5, seed, "cpu")


def run(backend, inputs):
    op = inputs.op
    return unpack(dispatch.run(op, inputs.for_kernel.arrays, inputs.eps, op.values, None, backend))


def verdict(backend, inputs):
    return grading.judge(inputs.op, inputs.for_kernel.arrays, inputs.eps, run(backend, inputs))


def assert_tight(backend, inputs, context=""):
    found = verdict(backend, inputs)
    assert found.grade == "tight", f"{context}: {found.units:.3g} units, {found.worst}"
