"""`normbench.testing.assert_correct`, and what a function may declare."""

import pytest

import faulty_formulas
import faulty_gradients
import normops
from honest_kernels import two_pass
from normbench.testing import assert_correct

pytestmark = pytest.mark.filterwarnings("error")


def test_a_failure_tells_the_case_the_element_and_the_cause():
    expected = r"(?s)FAILS on offset.*case: normal \+ 10.*found: y\[.*cause: Cancellation"
    with pytest.raises(AssertionError, match=expected):
        assert_correct(faulty_formulas.mean_of_squares, kinds=["ordinary", "offset"])


def test_what_the_function_declares_is_checked():
    with pytest.raises(AssertionError, match="add_rms_norm backward"):
        assert_correct(faulty_gradients.dresidual_dropped, kinds="ordinary")


def test_strict_and_tight_ask_for_more():
    checks = assert_correct(two_pass, kinds=["offset", "huge"], dtypes="float32")
    assert [finding.grade for finding in checks.findings] == ["stable", "wrong"]
    with pytest.raises(AssertionError, match="is wrong on huge"):
        assert_correct(two_pass, kinds="huge", strict=True)
    with pytest.raises(AssertionError, match="is not tight on offset"):
        assert_correct(two_pass, kinds="offset", tight=True)


@pytest.mark.parametrize("asked", [{"ops": "rms_norm"}, {"kinds": "stream"}, {"devices": "cuda"}])
def test_checking_nothing_fails(asked):
    with pytest.raises(AssertionError, match="no case was checked"):
        assert_correct(two_pass, **{"kinds": "eps"} | asked)


def test_a_backend_that_does_not_load_fails():
    with pytest.raises(AssertionError, match=r"does not load.*must take \(x, gamma, beta, eps\)"):
        assert_correct(lambda x: x)


def test_a_misspelt_option_is_named():
    with pytest.raises(ValueError, match="did you mean 'float32'"):
        assert_correct(two_pass, dtypes="flaot32")
    with pytest.raises(ValueError, match="arrays must be among"):
        normops.backend(arrays="jx")


@pytest.mark.parametrize(
    ("declared", "kind"),
    [
        ({"strided": False}, "layouts"),
        ({"mixed": False}, "mixed-dtypes"),
        ({"max_width": 4096}, "wide"),
        ({"dtypes": "float16"}, "offset"),
    ],
)
def test_what_is_declined_is_unsupported_not_wrong(declared, kind):
    backend = normops.backend(**declared)(two_pass)
    checks = assert_correct(backend, kinds=["ordinary", kind], dtypes=["float16", "float32"])
    assert [f.status for f in checks.findings if f.kind == kind][-1] == "unsupported"
