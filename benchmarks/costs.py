"""Three costs apart from the peers: hard inputs, the NumPy backend, and starting up."""

import os
import subprocess
import sys
import tempfile
import timeit
from functools import partial

import numpy as np
from terms import reuse_freed_memory

import normops
from normbench.cases.values import INPUTS, cast
from normbench.report.document import Table, Text
from normbench.report.terminal import show

SHAPES = [(128, 768), (1024, 1000), (8192, 2048), (50_000, 48)]
START = """
import time
start = time.perf_counter()
import numpy, normops
x = numpy.ones((64, 768), "float32")
normops.{call}
print(time.perf_counter() - start)
"""


def least_seconds(calls):
    """Each call's best time over alternating rounds."""
    number = max(1, round(0.004 / min(timeit.repeat(calls[0], number=1, repeat=3))))
    rounds = [[timeit.timeit(call, number=number) for call in calls] for _ in range(25)]
    return np.min(rounds, axis=0)


def hard_inputs(rng):
    found = Table("", ["function", "dtype", "shape", *list(INPUTS)[1:]], [], range(3, 7))
    for name, function in [
        ("forward", normops.layer_norm),
        ("backward", normops.layer_norm_backward),
    ]:
        for dtype in ("float32", "bfloat16"):
            for shape in SHAPES:
                dy = [cast(rng.standard_normal(shape), dtype)] * (name == "backward")
                made = [
                    cast(make(rng.standard_normal(shape)), dtype).copy() for make in INPUTS.values()
                ]
                ordinary, *others = least_seconds(
                    [partial(function, *dy, x, eps=1e-5) for x in made]
                )
                found.rows.append(
                    [name, dtype, str(shape), *(f"{t / ordinary:.2f}x" for t in others)]
                )
    show([Text("LayerNorm's time over that on normal input", "strong"), found])


def textbook(x, gamma, beta):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gamma + beta


def numpy_backend(rng):
    dtypes = "float64", "float32", "float16"
    found, ours = (
        Table("", ["shape", *dtypes], [], range(1, 4)),
        partial(normops.layer_norm, backend="numpy"),
    )
    for shape in [(350, 768), *SHAPES[1:]]:
        gains = []
        for dtype in dtypes:
            operands = [cast(rng.standard_normal(s), dtype) for s in (shape, shape[-1], shape[-1])]
            theirs, own = least_seconds([partial(f, *operands) for f in (textbook, ours)])
            gains.append(f"{theirs / own:.2f}x")
        found.rows.append([str(shape), *gains])
    show([Text("The numpy backend's speed-up over the textbook expression", "strong"), found])


def start_up():
    found = Table("", ["import and first call", "empty cache", "later"], [], range(1, 3))
    for call in ("layer_norm(x)", "layer_norm_backward(x, x)"):
        with tempfile.TemporaryDirectory() as cache:
            command, variables = (
                [sys.executable, "-c", START.format(call=call)],
                {"NORMOPS_CACHE_DIR": cache},
            )
            seconds = [
                float(subprocess.check_output(command, env=os.environ | variables)) for _ in "12"
            ]
        found.rows.append([call, *(f"{s:.2f} s" for s in seconds)])
    show([found])


if __name__ == "__main__":
    reuse_freed_memory()
    hard_inputs(np.random.default_rng(0))
    numpy_backend(np.random.default_rng(0))
    start_up()
