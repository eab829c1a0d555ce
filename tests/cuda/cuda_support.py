"""Problems to plan, and calls to run and grade."""

import functools
import itertools

from normbench import grading
from normbench.corpus.kinds import Maker
from normbench.inputs import dense_steps
from normops import dispatch, frameworks
from normops.cupy_backend import planner
from normops.dtypes import DTYPES, accumulator
from normops.ops import OPS, PARAMETERS, Layout, Problem

H100 = planner.Limits(multiprocessors=132, shared_bytes=227 << 10)


def label(op):
    return f"{op.name}-{op.direction}"


def problem(op, shape, dtype, parameter_dtype=None):
    """A call on contiguous operands."""
    layouts = {}
    for name in op.inputs:
        own, kind = (shape[-1:], parameter_dtype or dtype) if name in PARAMETERS else (shape, dtype)
        strides = tuple(step * DTYPES[kind].itemsize for step in dense_steps(own))
        layouts[name] = Layout(own, strides, kind, "cuda:0")
    return Problem(op, frameworks.get("numpy"), layouts)


@functools.cache
def variants():
    """Every variant that the planner can choose, with the widest call found that uses it."""
    pairs = {(a, b if a == b else accumulator(a, b)) for a in DTYPES for b in DTYPES}
    widths = [7, *(size << power for power in range(2, 16) for size in (2, 3)), 70_001]
    found = {}
    for op, pair, width in itertools.product(OPS.values(), sorted(pairs), sorted(widths)):
        for launch in planner.schedule(problem(op, (1, width), *pair), H100, True).launches:
            found[launch.variant] = op, width
    return found


def maker(op, dtype, seed=0):
    return Maker("cuda", op, dtype, 1e-5, seed, "cpu")


def run(backend, inputs):
    arrays, op = inputs.arrays, inputs.op
    return dispatch.unpack(
        dispatch.run(op, *map(arrays.get, op.slots), inputs.eps, 1, None, backend)
    )


def verdict(backend, inputs):
    return grading.judge(inputs.op, inputs.arrays, inputs.eps, run(backend, inputs))


def assert_tight(backend, inputs, context=""):
    found = verdict(backend, inputs)
    assert found.grade == "tight", f"{context}: {found.units:.3g} units, {found.worst}"
