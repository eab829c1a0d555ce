import itertools
from dataclasses import replace

import numpy as np
import pytest

from normbench.cases.workloads import Workload
from normbench.records.summary import verdicts
from normbench.timing import rounds
from normbench.timing.measurement import Entry, Measurement
from normbench.timing.shortcuts import unbelievable
from normbench.timing.statistics import ratio
from normbench.timing.stopping import BLOCKS_IN_BUDGET, LEAST, PATIENCE, USUAL, Rule
from normbench.workers.messages import Round

CASE = Workload(
    2, "cpu", "warm", "layer_norm", "forward", "contiguous", "normal", "float32", (1, 10, 100), 1e-5
)


def blocks_of(rng, level, blocks, luck=0.02, noise=0.03):
    """Rounds in which each block's process has its own luck."""
    logs = np.repeat(rng.normal(0, luck, len(blocks)), blocks) + rng.normal(0, noise, sum(blocks))
    return list(level * np.exp(logs))


@pytest.mark.parametrize("blocks", [[2] * 3, [24] * 6, [8] * 40])
@pytest.mark.parametrize("luck", [0, 0.05])
def test_intervals_cover_the_true_ratio_whatever_the_processes_differ_by(blocks, luck):
    rng = np.random.default_rng(len(blocks))
    found = [ratio(*(blocks_of(rng, n, blocks, luck) for n in (2, 1)), blocks) for _ in range(300)]
    assert sum(e.low <= 2 <= e.high for e in found) >= 273  # 95%, less three deviations.
    actual = np.std([np.log(e.value) for e in found])
    assert np.median([e.spread for e in found]) < (6 if len(blocks) == 3 else 4) * actual


def test_drift_and_disturbed_rounds_leave_the_ratio_alone():
    drift = np.linspace(1, 3, 30)
    disturbed = drift.copy()
    disturbed[[3, 11]] *= 50
    found = ratio(2 * drift, disturbed, [10] * 3)
    assert (found.value, found.spread) == pytest.approx((2, 0))


def test_a_steady_drift_favours_nobody_and_one_that_fails_holds_up_nobody():
    clock = itertools.count(10_000)

    def take_turn(name):
        return None if name == "failing" else Round(next(clock), 0, 0)

    samples = rounds.alternate(take_turn, [*"abc", "failing"], np.random.default_rng(0), 600)
    assert [len(own) for own in samples.values()] == [rounds.MOST] * 3
    assert len({sum(each.seconds for each in own) for own in samples.values()}) == 1


def blocks_run(rule, luck=0.002, **levels):
    """How many blocks each backend gets, if each block takes its share of the budget."""
    rng, seconds, blocks, runners = np.random.default_rng(1), {n: [] for n in levels}, [], levels
    while runners:
        blocks.append(24)
        for name in runners:
            seconds[name] += blocks_of(rng, levels[name], [24], luck, luck)
        spent = len(blocks) * rule.block_seconds
        runners = rule.next_backends({name: seconds[name] for name in runners}, blocks, spent)
    return [len(own) // 24 for own in seconds.values()]


def test_blocks_go_on_until_the_interval_is_narrow_or_the_budget_ends():
    rule = Rule(10, 0.02, ["a"])
    assert blocks_run(rule, a=1, b=1, slow=50) == [USUAL, USUAL, LEAST]
    assert blocks_run(rule, 0.2, a=1, b=1) == [BLOCKS_IN_BUDGET] * 2


def test_a_gate_measures_on_until_it_can_decide():
    gate = Rule(10, 0.02, ["old"], {"new": "old"}, 1.03)
    assert blocks_run(gate, new=1.3, old=1) == [LEAST] * 2
    assert BLOCKS_IN_BUDGET < blocks_run(gate, 0.05, new=1, old=1)[0] < PATIENCE * BLOCKS_IN_BUDGET


def rows(baselines, **seconds):
    luck = dict(zip(seconds, itertools.cycle([[1, 1.01, 0.99], [0.99, 1, 1.01]])))
    entries = {
        name: Entry("ok", seconds=list(s * np.repeat(luck[name], 2))) if s else Entry("wrong")
        for name, s in seconds.items()
    }
    found = Measurement("h", CASE, baselines, entries, [1e-6] * 6, [2] * 3, "reusing")
    return {row.backend: row for row in found.rows()}


def test_rows_derive_their_figures_from_the_samples():
    row = rows(("slow",), fast=2e-6, slow=6e-6)["fast"]
    assert (row.median_us, row.speedup, row.copy_share) == pytest.approx((2, 3, 0.5), rel=1e-4)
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
