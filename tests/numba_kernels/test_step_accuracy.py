"""The gated, modulated and quantized kernels are tight, and a result may bypass the cache."""

import numpy as np
import pytest

import normops
from normbench.testing import assert_correct

NUMBERS = ["ordinary", "constant", "eps", "non-finite", "parameters", "width-one", "huge", "tiny"]
OWN = ["gates", "gate-first", "modulation", "codes", "int8-codes", "static-scale", "static-int8"]
KINDS = [*NUMBERS, *OWN, "extreme-steps", "layouts", "empty"]


OPS = ["gated_rms_norm", "modulated_layer_norm", "add_quantized_rms_norm"]


@pytest.mark.parametrize("op", OPS)
def test_the_whole_corpus(op):
    checks = assert_correct("numba", ops=op, directions="forward", dtypes="float16")
    assert {finding.grade for finding in checks.findings} == {"tight"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("op", OPS)
def test_the_hard_kinds(op, dtype):
    checks = assert_correct("numba", ops=op, directions="all", dtypes=dtype, kinds=KINDS)
    assert {finding.grade for finding in checks.findings} == {"tight"}


@pytest.mark.parametrize(
    "call", [normops.layer_norm, lambda *a, **k: normops.quantized_rms_norm(*a, **k)[0]]
)
def test_a_streamed_result_whose_vectors_are_shorter_than_a_cache_line(call):
    """Each row starts at another distance from a line. A few rows alone are not streamed."""
    x = np.random.default_rng(0).standard_normal((17_000, 1001), np.float32).astype(np.float16)
    gamma = np.ones(1001)
    assert call(x, gamma)[:64].tobytes() == call(x[:64], gamma).tobytes()
