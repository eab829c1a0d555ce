"""A pass says that everything asked for was checked."""

import itertools
import math

import numpy as np
import pytest

import normops
from check_support import findings_of, invoke
from cli_support import SUPPORT
from faulty_memory import grid_limit, last_block_of_rows_dropped, strides_of_x_ignored
from honest_kernels import textbook_backward, two_pass
from normbench.cases import corpus
from normbench.cases.corpus import combinations, variants
from normbench.testing import assert_correct
from normops.operations import OPS

TWO_PASS = f"--backend={SUPPORT / 'honest_kernels.py'}:two_pass"
PICKY = {
    "even": (lambda width: width % 2 == 0, {}),
    "multiples of 256": (lambda width: width % 256 == 0, {}),
    "powers of two": (lambda width: width >= 32 and width.bit_count() == 1, {}),
    "narrow": (lambda width: width % 8 == 0, {"max_width": 64}),
}


def refusing(kernel, takes, **declared):
    def picky(*operands):
        if not takes(operands[0]):
            raise normops.UnsupportedError("not this one")
        return kernel(*operands)

    return normops.backend(dtypes="float32", **declared)(picky)


@pytest.mark.parametrize("widths", PICKY)
def test_a_right_kernel_that_refuses_odd_widths_meets_every_kind(widths):
    takes, declared = PICKY[widths]
    found = findings_of(refusing(two_pass, lambda x: takes(x.shape[-1]), **declared), kinds="core")
    assert [kind for (_, kind), f in found.items() if not f.cases] == ["wide"] * bool(declared)


def test_a_backward_that_refuses_odd_widths_meets_every_kind():
    backend = refusing(textbook_backward, lambda dy: dy.shape[-1] % 32 == 0, direction="backward")
    assert all(finding.cases for finding in assert_correct(backend, kinds="core").findings)


@pytest.mark.parametrize(
    ("faulty", "kind"),
    [
        (grid_limit, "many-rows"),
        (last_block_of_rows_dropped, "row-counts"),
        (strides_of_x_ignored, "layouts"),
    ],
)
def test_refusing_odd_widths_hides_no_fault(faulty, kind):
    with pytest.raises(AssertionError, match=f"FAILS on {kind}"):
        assert_correct(refusing(faulty, lambda x: x.shape[-1] % 256 == 0), kinds=kind)


def test_a_core_kind_that_is_refused_but_not_declared_is_incomplete():
    dense_only = refusing(two_pass, lambda x: x.size // x.shape[-1] < 2000)
    with pytest.raises(AssertionError, match=r"incomplete.* of many-rows \(not this one\)"):
        assert_correct(dense_only, kinds=["ordinary", "many-rows"])
    assert findings_of(dense_only, kinds=["ordinary", "extreme"])["forward", "tall"].cases == 0
    with pytest.raises(AssertionError, match=r"incomplete.* of tall"):
        assert_correct(dense_only, kinds=["ordinary", "tall"])


def test_a_dtype_that_is_refused_but_not_declared_is_incomplete():
    def no_doubles(x, gamma, beta, eps):
        if x.dtype == np.float64:
            raise normops.UnsupportedError("no doubles")
        return two_pass(x, gamma, beta, eps)

    with pytest.raises(AssertionError, match=r"incomplete.* of float64 \(no doubles\)"):
        assert_correct(no_doubles, kinds="eps")


@pytest.mark.parametrize(
    ("asked", "missing"),
    [
        ({"directions": ["forward", "backward"]}, r"backward \(it takes forward only\)"),
        ({"directions": "both"}, "backward"),
        ({"ops": ["layer_norm", "rms_norm"]}, r"rms_norm \(it takes layer_norm only\)"),
    ],
)
def test_what_is_named_and_has_no_case_is_incomplete(asked, missing):
    with pytest.raises(AssertionError, match=f"incomplete: no case was checked of {missing}"):
        assert_correct(two_pass, kinds="eps", **asked)


def test_a_direction_that_no_chosen_kind_applies_to_is_incomplete():
    with pytest.raises(AssertionError, match=r"of forward \(none of the chosen kinds"):
        assert_correct("numpy", directions="both", kinds="gradient-sums", dtypes="float16")


@pytest.mark.parametrize(
    ("option", "status", "said"),
    [
        ("--direction=both", 2, "incomplete: no case was checked of backward"),
        ("--direction=all", 0, "Not checked: backward (not declared)"),
        ("--op=all", 0, "Not checked: rms_norm, add_layer_norm, add_rms_norm,"),
        ("--kind=residual", 0, "No case of residual applies"),
    ],
)
def test_the_command_names_what_it_left_out(tmp_path, option, status, said):
    done = invoke("check", TWO_PASS, "--kind=eps", option, "--in-process", "--out=o", cwd=tmp_path)
    assert done.returncode == status
    assert said in " ".join(done.stdout.split())
    assert invoke("report", "o", cwd=tmp_path).returncode == 0
    assert ("incomplete:" in (tmp_path / "o/report.html").read_text()) == bool(status)


def cases(kind, op="add_layer_norm", direction="forward", seed=0):
    return list(corpus.cases(corpus.KINDS[kind], OPS[op, direction], "float16", 1e-5, seed, "cuda"))


@pytest.mark.parametrize("kind", sorted(set(corpus.KINDS) - {"examples", "tall"}))
def test_each_kind_reaches_a_kernels_path_for_whole_vectors(kind):
    ops = "add_layer_norm", "gated_rms_norm", "modulated_layer_norm", "quantized_rms_norm"
    found = next(filter(None, (cases(kind, op) for op in ops)), None) or cases(
        kind, direction="backward"
    )
    assert any(case.shape[-1] % 64 == 0 for case in found)


@pytest.mark.parametrize("seed", [0, 1])
def test_every_pair_of_conditions_meets(seed):
    def conditions(case):
        operands = case.steps[0].operands
        x, gamma = operands["x"], operands.get("gamma")
        layout = next((part for part in case.name.split(", ") if part.endswith(" x")), "dense x")
        parameters = gamma and gamma.layout.dtype != x.layout.dtype, "beta" in operands
        return math.prod(case.shape[:-1]), case.shape[-1], layout, parameters

    drawn = [conditions(case) for case in cases("combinations", seed=seed)]
    levels = [set(column) for column in zip(*drawn, strict=True)]
    assert list(map(len, levels)) == [7, 8, 6, 6]
    for a, b in itertools.combinations(range(4), 2):
        missing = set(itertools.product(levels[a], levels[b])) - {(c[a], c[b]) for c in drawn}
        if (a, b) == (0, 1):
            missing = {(r, w) for r, w in missing if r * w <= combinations.MOST_ELEMENTS}
        assert missing == set()


def test_a_widened_case_keeps_its_values_and_the_form_of_its_layouts():
    for case in (case for case in cases("layouts") if case.shape[-1] == 10):
        (before,), (after,) = case.steps, variants.with_width(case, 32).steps
        for name, placed in before.operands.items():
            wider = after.operands[name]
            assert np.array_equal(wider.array[..., 20:30], placed.array)
            assert np.array_equal(np.sign(wider.steps), np.sign(placed.steps))
            assert np.array_equal(np.argsort(np.abs(wider.steps)), np.argsort(np.abs(placed.steps)))
            assert wider.layout.contiguous == placed.layout.contiguous


@pytest.mark.parametrize("error", [-1, 1, np.nan])
def test_one_wrong_element_among_repeated_rows_is_found(error):
    def blemished(x, gamma, beta, eps):
        y = two_pass(x, gamma, beta, eps)
        if x.shape == (65_537, 1, 128):
            y[40_000, 0, 77] += error
        return y

    with pytest.raises(AssertionError, match=r"y\[one of 1 to 65535, 0, 77\] is"):
        assert_correct(blemished, kinds="many-rows", dtypes="float32")
