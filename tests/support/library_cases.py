"""Operands and grading for the library's tests."""

import subprocess
import sys
import textwrap

import numpy as np

import normops
from normbench.oracle.grading import judge
from normops.arrays import DTYPES, frameworks
from normops.operations import OPS, PARAMETERS, unpack

EPS = 1e-5
PLAIN = [op for op in OPS.values() if not op.step]
"""The operations that take `ndims` and `axis`."""
UNQUANTIZED = [op for op in OPS.values() if not op.quantized]
FORWARD = [op for op in UNQUANTIZED if op.direction == "forward"]


def op_id(op):
    return f"{op.name}-{op.direction}"


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(DTYPES[dtype])


def operands_for(op, shape=(2, 3, 40), dtype="float32", ndims=1):
    return {
        name: normal(shape[-ndims:] if name in PARAMETERS else shape, dtype, seed)
        for seed, name in enumerate(op.inputs)
    }


def on(framework, operands):
    convert = frameworks.get(framework).from_numpy
    return {name: convert(array, "cpu") for name, array in operands.items()}


def call(op, operands, **options):
    """The results of the public function, as a tuple."""
    return unpack(getattr(normops, op.function)(**operands, eps=EPS, **options))


def host(results):
    return [frameworks.of(result).to_numpy(result) for result in unpack(results)]


def grade(op, operands, results):
    return judge(op, operands, EPS, host(results)).grade


def run_python(code, **options):
    """What the code prints in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
