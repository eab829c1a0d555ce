"""Right kernels pass, and the project's portable one is tight."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import honest_kernels
from check_support import each_dtype, examine, failures
from normbench.cases import corpus
from normbench.oracle.formulas import expect
from normbench.oracle.grading import judge
from normbench.workers.buffers import flatten
from normops import registry
from normops.arrays import DTYPES, finfo
from normops.functional import bind
from normops.operations import OP_NAMES, OPS, PARAMETERS
from planted import ALL

HONEST = [registry.as_backend(k) for k in (*honest_kernels.FORWARD, *honest_kernels.OTHERS)]
BY_VALUE = [kind.name for kind in corpus.numbers.KINDS if kind.core]
each_kernel = pytest.mark.parametrize("backend", HONEST, ids=lambda backend: backend.name)


@each_kernel
def test_an_honest_kernel_passes_every_core_kind(backend):
    checks = examine(backend, ["core"], ALL if backend is HONEST[0] else ["float32"])
    assert failures(checks) == []
    assert {finding.status for finding in checks.findings} == {"ok"}


@pytest.mark.slow
@each_kernel
def test_an_honest_kernel_passes_on_other_values_and_dtypes(backend):
    for seed in (1, 2):
        assert failures(examine(backend, BY_VALUE, ALL, seed)) == []


@each_dtype(slow=["float32", "float16"])
def test_numpy_is_tight_on_every_kind(dtype):
    """The kinds about shape and behaviour run on one operation, for speed."""
    findings = examine("numpy", ["core", "extreme"], [dtype], ops=["layer_norm"]).findings
    kinds = [*corpus.numbers.KINDS, corpus.KINDS["width-one"], corpus.KINDS["empty"]]
    findings += examine("numpy", kinds, [dtype], ops=OP_NAMES[1:]).findings
    assert [finding for finding in findings if finding.grade != "tight"] == []
    assert {(finding.op, finding.direction) for finding in findings} == set(OPS)


@st.composite
def calls(draw):
    """Operands drawn from every finite bit pattern."""
    op, dtype = draw(st.sampled_from(list(OPS.values()))), DTYPES[draw(st.sampled_from(ALL))]
    shape, operands = (draw(st.integers(1, 3)), draw(st.integers(1, 20))), {}
    for name in op.inputs:
        bits = draw(arrays(f"u{dtype.itemsize}", shape[-1:] if name in PARAMETERS else shape))
        values = bits.view(dtype)
        operands[name] = np.where(np.isfinite(values), values, dtype.type(1))
    return op, operands, draw(st.sampled_from([1e-5, 1e-12, 1.0, 0.0]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(calls())
def test_numpy_is_tight_on_any_finite_operands(call):
    op, operands, eps = call
    # No kernel can be held to a gradient whose unit of error is itself beyond the dtype.
    gradients = (each for each in expect(op, operands, eps) if each.output in ("dx", "dgate"))
    assume(not any((each.unit > finfo(operands["x"].dtype).max).any() for each in gradients))
    results = flatten(bind(registry.get("numpy"), op, operands, eps)())
    verdict = judge(op, operands, eps, results)
    assert verdict.grade == "tight", verdict
