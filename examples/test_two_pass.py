"""The check as part of a test suite: `pytest examples`."""

from two_pass import layer_norm

from normbench.testing import assert_correct


def test_layer_norm():
    assert_correct(layer_norm, dtypes=["float32", "bfloat16"], kinds="core")
