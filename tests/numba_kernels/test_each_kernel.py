"""Each kernel and each conversion once. It is short enough for an emulated CPU."""

import pytest

from normbench.testing import assert_correct

KINDS = ["ordinary", "offset", "constant", "non-finite", "row-counts", "tiny"]


@pytest.mark.parametrize(
    ("op", "direction", "dtype"),
    [
        ("add_layer_norm", "forward", "float16"),
        ("layer_norm", "backward", "float32"),
        ("add_rms_norm:axis=1,offset=1,residual=float32", "forward", "bfloat16"),
        ("layer_norm:axis=1", "backward", "float64"),
    ],
)
def test_it_is_tight(op, direction, dtype):
    checks = assert_correct("numba", ops=op, directions=direction, dtypes=dtype, kinds=KINDS)
    assert {finding.grade for finding in checks.findings} == {"tight"}
