"""A run stored in each released format still opens. Its files must never be edited."""

import json
from pathlib import Path

import pytest

from normbench import activations, report, store
from normbench.timing.measurement import Measurement


def test_a_reproducer_of_format_1():
    case = activations.read(Path(__file__).with_name("format-1-reproducer.safetensors")).replay
    (step,) = case.steps
    assert (case.kind, case.shape, step.eps) == ("layouts", (1, 3, 2), 1e-5)
    assert step.operands["x"].steps == (78, 26, 1)


def test_format_1():
    folder = Path(__file__).with_name("format-1")
    run = store.load(folder)
    assert [row.status for row in run.rows] == ["ok", "ok", "ok", "wrong"]
    assert [finding.kind for finding in run.checks.findings] == ["examples"] * 2
    lines = (folder / store.SAMPLES).read_text().splitlines()
    rebuilt = [row for line in lines for row in Measurement.from_json(json.loads(line)).rows()]
    stored = [row.median_us for row in run.rows[:3]]
    assert [row.median_us for row in rebuilt[:3]] == pytest.approx(stored, rel=1e-5)
    assert b"wrong_when_wide" in report.page([run])
