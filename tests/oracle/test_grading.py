"""The edges of the grades."""

import math

import ml_dtypes
import numpy as np
import pytest

from honest_kernels import gradients
from normbench.cases.values import cast, companions
from normbench.oracle.grading import judge, judge_all
from normops.operations import OPS
from planted import ALL, HALF

FORWARD, BACKWARD = OPS["layer_norm", "forward"], OPS["layer_norm", "backward"]
each_dtype = pytest.mark.parametrize("dtype", ALL)


def graded(x, y, dtype, eps=0.0, **others):
    operands = {name: cast(values, dtype) for name, values in {"x": x, **others}.items()}
    return judge(FORWARD, operands, eps, [cast(y, dtype)])


@pytest.mark.parametrize(
    ("dtype", "units", "grade"),
    [
        *((d, u, g) for d in ALL[:2] for u, g in [(4, "tight"), (5, "stable"), (14, "stable")]),
        *((d, 15, "wrong") for d in ALL[:2]),
        *((d, u, g) for d in HALF for u, g in [(1, "tight"), (2, "stable"), (3, "wrong")]),
    ],
)
def test_each_grade_ends_where_it_is_documented_to(dtype, units, grade):
    """At width 4 the slack is 12 epsilons of the accumulator."""
    x, y = [1, -1, 1, -1], [1, -1, 1 + units * float(ml_dtypes.finfo(dtype).eps), -1]
    verdict = graded(x, y, dtype)
    assert (verdict.grade, verdict.units, verdict.worst.index) == (grade, units, (2,))


def test_an_offset_excuses_the_rounding_of_the_mean_but_never_zeros():
    x = 2**23 + np.array([1, -1, 1, -1])
    assert graded(x, [1.2, -0.8, 1.2, -0.8], "float32").grade == "stable"
    assert graded(x, [1.3, -0.7, 1.3, -0.7], "float32").grade == "wrong"
    assert graded(x, np.zeros(4), "float32").grade == "wrong"


@each_dtype
def test_nan_is_right_exactly_where_the_oracle_has_it(dtype):
    x, nan = [[1, -1], [1, np.nan]], np.nan
    assert graded(x, [[1, -1], [nan, nan]], dtype).grade == "tight"
    for y, index in [
        ([[1, nan], [nan, nan]], (0, 1)),
        ([[1, -1], [0, nan]], (1, 0)),
        ([[1, -1], [nan, np.inf]], (1, 1)),
        ([[2, -1], [nan, nan]], (0, 0)),
    ]:
        verdict = graded(x, y, dtype)
        assert (verdict.grade, verdict.worst.index) == ("wrong", index)


@each_dtype
def test_infinity_is_right_exactly_where_the_result_overflows(dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    over = {"gamma": [top, top], "beta": [top, 0]}
    assert graded([1, -1], [np.inf, -top], dtype, **over).grade == "tight"
    for y in ([top, -top], [-np.inf, -top], [np.nan, -top], [np.inf, -np.inf], [np.inf, 0]):
        assert graded([1, -1], y, dtype, **over).grade == "wrong"


def test_overflow_begins_half_a_step_above_the_largest_number():
    for beta, right, wrong in [(15, 65504, np.inf), (16, np.inf, 65504)]:
        given = {"gamma": [65504, 1], "beta": [beta, 0]}
        assert graded([1, -1], [right, -1], "float16", **given).grade == "tight"
        assert graded([1, -1], [wrong, -1], "float16", **given).grade == "wrong"


@each_dtype
def test_small_results_are_graded_by_their_own_size(dtype):
    low = float(ml_dtypes.finfo(dtype).smallest_normal) / 4
    assert graded([1, -1], [low, -low], dtype, gamma=[low, low]).grade == "tight"
    assert graded([1, -1], [0, 0], dtype, gamma=[low, low]).grade == "wrong"


def test_a_subnormal_dbeta_may_be_one_step_off():
    step, x = math.ulp(0), np.array([[1.0, -1.0]])
    operands, dx = {"x": x, "dy": np.full((1, 2), 9 * step)}, np.zeros((1, 2))
    for steps, grade in [(9, "tight"), (10, "tight"), (0, "wrong")]:
        results = [dx, 9 * step * x[0], np.full(2, steps * step)]
        assert judge(BACKWARD, operands, 0.0, results).grade == grade


@pytest.mark.parametrize(
    ("results", "reason"),
    [
        ([], "returned 0 results"),
        (["a NoneType"], "not an array"),
        ([np.ones(2, np.float32)], "shape (2,), not (1, 2)"),
        ([np.array([[1.0, -1.0]])], "dtype float64, not float32"),
    ],
)
def test_malformed_results_are_wrong(results, reason):
    verdict = judge(FORWARD, {"x": np.array([[1, -1]], np.float32)}, 0.0, results)
    assert verdict.grade == "wrong"
    assert reason in verdict.malformed


def test_the_fused_sum_must_be_exact():
    x, total = np.array([1, -1], np.float32), np.array([2, -2], np.float32)
    op, operands = OPS["add_layer_norm", "forward"], {"x": x, "residual": x}
    assert judge(op, operands, 0.0, [x, total]).grade == "tight"
    assert judge(op, operands, 0.0, [x, np.nextafter(total, 0)]).grade == "wrong"


def test_the_worst_element_is_found_in_any_block_of_rows():
    x = np.tile([1.0, -1.0], (3, 5000, 1))
    y = x.copy()
    y[0, 1, 0], y[2, 4321, 1] = 1.5, 7
    assert str(graded(x, y, "float32").worst) == "y[2, 4321, 1] is 7, expected -1"


def test_backends_are_compared_with_each_other_in_units():
    x = np.array([1, -1], np.float32)
    entries = {"a": [x], "b": [x * np.float32(1 + 3 * 2**-23)]}
    assert judge_all(FORWARD, {"x": x}, 0.0, entries, pairwise=True)[1] == pytest.approx(
        {("a", "b"): 3}
    )


@each_dtype
@pytest.mark.parametrize("rows", [1, 100, 40_000])
def test_no_gradient_passes_as_zeros_however_many_rows(dtype, rows):
    rng = np.random.default_rng(0)
    x = cast(rng.standard_normal((rows, 16)), dtype)
    operands = {"x": x, **companions(BACKWARD, x.shape, dtype, rng)}
    right = gradients(eps=1e-5, **operands)
    zeroed = {n: [0 * r if r is right[n] else r for r in right] for n in range(3)}
    verdicts, _ = judge_all(BACKWARD, operands, 1e-5, {"right": right, **zeroed})
    assert [name for name, v in verdicts.items() if v.grade != "wrong"] == ["right"]
