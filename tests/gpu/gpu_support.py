"""What the tests that need a GPU share."""

import pytest

import normops
from normbench.cases.corpus.kinds import CaseMaker
from normbench.oracle import grading
from normops.arrays import frameworks
from normops.operations import unpack

_REASON = normops.registry.get("cupy").unavailable("cuda")
needs_gpu = pytest.mark.skipif(_REASON is not None, reason=str(_REASON))
cupy = None if _REASON else __import__("cupy")


def operands(op, shape, dtype, seed=0):
    return CaseMaker("gpu", op, dtype, 1e-5, seed, "cuda").ordinary(*shape)


def to_gpu(arrays, device="cuda", framework="cupy"):
    return {name: frameworks.get(framework).from_numpy(a, device) for name, a in arrays.items()}


def to_host(array):
    return frameworks.of(array).to_numpy(array)


def call(op, arrays, eps=1e-5, **options):
    """For rows along the last axis."""
    keywords = {option.name: value for option, value in zip(op.keywords, op.values, strict=True)}
    results = unpack(getattr(normops, op.function)(**arrays, eps=eps, **keywords | options))
    return results[::2] if "static" in op.form else results


def assert_tight(op, host, results, eps=1e-5, context=""):
    found = grading.judge(op, host, eps, [to_host(result) for result in results])
    assert found.grade == "tight", f"{context}: {found.units:.3g} units, {found.worst}"
