import itertools
from dataclasses import replace

import numpy as np
import pytest

from normbench.summary import verdicts
from normbench.timing import rounds
from normbench.timing.measurement import Entry, Measurement
from normbench.timing.shortcuts import unbelievable
from normbench.timing.statistics import ratio
from normbench.workloads import Workload

CASE = Workload(
    2, "cpu", "warm", "layer_norm", "forward", "contiguous", "normal", "float32", (1, 10, 100), 1e-5
)


def noisy(rng, level, count=20, noise=0.1):
    return list(level * np.exp(noise * rng.standard_normal(count)))


@pytest.mark.parametrize("count", [6, 20, 100])
def test_intervals_cover_the_true_ratio(count):
    rng = np.random.default_rng(count)
    estimates = [ratio(noisy(rng, 2, count), noisy(rng, 1, count)) for _ in range(400)]
    assert sum(e.low <= 2 <= e.high for e in estimates) >= 370
    assert np.median([e.high / e.low for e in estimates]) < 1.1 + 1.2 / count**0.5


def test_drift_and_disturbed_rounds_leave_the_ratio_alone():
    drift = np.linspace(1, 3, 20)
    disturbed = drift.copy()
    disturbed[[3, 11]] *= 50
    found = ratio(2 * drift, disturbed)
    assert (found.value, found.spread) == pytest.approx((2, 0))


def alternate(take_turn, names, budget=10):
    return rounds.alternate(take_turn, names, ["a"], np.random.default_rng(0), budget, 0.02)


def test_a_steady_drift_favours_nobody():
    clock = itertools.count(10_000)
    samples = alternate(lambda name: next(clock), "abc")
    assert len({sum(times) for times in samples.values()}) == 1


def test_rounds_go_on_until_the_interval_is_narrow_or_the_budget_ends():
    rng = np.random.default_rng(1)

    def count(noise, budget):
        return len(alternate(lambda name: noisy(rng, 1, 1, noise)[0], "ab", budget)["a"])

    assert count(0.001, 60) == rounds.USUAL
    assert rounds.USUAL < count(0.08, 60) < rounds.MOST
    assert count(0.08, 1e-9) == rounds.LEAST


def test_one_that_fails_or_is_far_behind_holds_up_nobody():
    samples = alternate({"a": 1.0, "slow": 50.0, "failing": None}.get, ["a", "slow", "failing"])
    assert {name: len(times) for name, times in samples.items()} == {
        "a": rounds.USUAL,
        "slow": rounds.LEAST,
    }


def rows(baselines, **seconds):
    entries = {
        name: Entry("ok", seconds=[s] * 10) if s else Entry("wrong") for name, s in seconds.items()
    }
    return {
        row.backend: row for row in Measurement("h", CASE, baselines, entries, [1e-6] * 10).rows()
    }


def test_rows_derive_their_figures_from_the_samples():
    row = rows(("slow",), fast=2e-6, slow=6e-6)["fast"]
    assert (row.median_us, row.speedup, row.copy_share) == pytest.approx((2, 3, 0.5))
    assert row.gb_per_s == pytest.approx((2 * 1000 + 2 * 100) * 4 / 2e3)
    assert row.speedup_low < 3 < row.speedup_high
    assert row.place == "fastest"


def test_what_cannot_be_told_apart_is_a_tie():
    found = rows(("a",), a=1.0, b=1.01, c=1.2)
    assert [row.place for row in found.values()] == ["tie", "tie", ""]


def test_nobody_is_fastest_in_a_case_that_it_ran_alone():
    raced = list(rows(("a",), a=1.0, b=2.0).values())
    alone = [replace(row, shape=f"{n}") for n in (1, 2) for row in rows((), a=None, b=2.0).values()]
    assert verdicts(raced + alone) == [
        "On cpu, 2 threads, warm, a is fastest in 1 of 1 case; 2 more cases had one runner."
    ]
    assert verdicts(alone) == ["On cpu, 2 threads, warm, only b was timed."]


@pytest.mark.parametrize(
    ("seconds", "copy", "device", "believed"),
    [
        (1e-4, [1e-3] * 6, "cpu", False),
        (5e-4, [1e-3] * 6, "cpu", True),
        (1e-4, [1e-3] * 5 + [2e-4], "cpu", True),  # The copy was disturbed.
        (2e-6, [1e-5] * 6, "cuda", True),  # Both times are those of a launch.
        (1e-4, [], "cpu", True),
    ],
)
def test_a_time_far_under_the_copy_limit_is_not_believed(seconds, copy, device, believed):
    assert ("not believed" not in unbelievable([seconds] * 6, copy, device)) == believed


def test_the_baseline_is_the_fastest_one_that_is_right():
    found = rows(("wrong", "slow", "quick"), ours=1.0, wrong=None, slow=5.0, quick=3.0)
    assert (found["ours"].baseline, found["ours"].speedup) == ("quick", pytest.approx(3))
    assert found["wrong"].median_us is None
