"""How `run` treats in-place kernels, `out`, autograd and parameters. No time is asserted."""

import numpy as np
import pytest

import normbench
import normops
from check_support import invoke
from normbench.cases.workloads import Workload
from normbench.records.results import Row
from normbench.report import tuning
from normbench.timing.stopping import Rule
from normbench.workers.timer import Method, Timer
from normops.arrays import frameworks

KERNELS = """
import normops

def plain(x, gamma, beta, eps):
    return normops.layer_norm(x, gamma, beta, eps, backend="numpy")

@normops.backend(dtypes="float32", max_rows=70, max_width=600)
def blocked(x, gamma, beta, eps, *, block):
    y = plain(x, gamma, beta, eps)
    if block == 3:
        y[..., 200:] = 0
    return y

def out_first(out, x, gamma, beta, eps):
    out[...] = plain(x, gamma, beta, eps)

def ignores_out(x, gamma, beta, eps, out=None):
    return plain(x, gamma, beta, eps)

@normops.backend(eps=1e-3)
def fixed(x, gamma, beta):
    return plain(x, gamma, beta, 1e-3)
"""
BRIEF = {"shapes": "2x8x64", "budget": 0.05}


@pytest.fixture(autouse=True)
def kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(KERNELS)


@pytest.mark.parametrize("mode", ["warm", "cold"])
def test_every_timed_call_of_an_in_place_kernel_gets_fresh_operands(mode):
    calls = Workload(
        1, "cpu", mode, "rms_norm", "forward", "contiguous", "normal", "float32", (4, 8), 0.0
    ).calls(0, None)
    fresh = []

    @normops.backend(op="rms_norm", overwrites="x")
    def kernel(x, gamma, eps):
        fresh.append(np.array_equal(x, calls[0].arrays["x"]))
        x += 1

    timer = Timer(kernel, frameworks.get("numpy"), calls, Method("cpu", mode, 0, 1 << 16))
    timer.first()
    timer.prepare()
    for _ in range(3):
        timer.round()
    assert len(fresh) > 6
    assert all(fresh)
    closing = timer.close()
    assert (closing.suspects.keys() - {"on new values after it was timed"}, closing.changed) == (
        set(),
        "",
    )


def test_a_function_that_takes_out_runs_in_that_mode():
    names = ["k.py:out_first", "k.py:ignores_out", "k.py:plain"]
    rows = normbench.run(names, modes=["out", "warm"], **BRIEF).results
    assert rows.groupby("mode").status.agg(list).to_dict() == {
        "out": ["ok", "wrong", "unsupported"],
        "warm": ["ok", "ok", "ok"],
    }


def test_a_fixed_eps_is_the_default_and_never_bars_a_kernel():
    for given, eps in [({}, 1e-3), ({"eps": 0.5}, 0.5)]:
        rows = normbench.run(["k.py:fixed", "numpy"], **BRIEF, **given).results
        assert list(zip(rows.status, rows.eps, strict=True)) == [("ok", eps)] * 2


def test_a_baseline_pays_for_autograd_where_the_kernel_does():
    pytest.importorskip("torch")
    result = normbench.run(["torch.nn:LayerNorm", "torch", "numpy"], directions="backward", **BRIEF)
    assert dict(zip(result.results.backend, result.results.baseline, strict=True)) == {
        "torch.nn:LayerNorm": "torch+autograd",
        "torch": "torch",
        "numpy": "torch",
        "torch+autograd": "torch",
    }
    assert "runs through autograd's engine" in " ".join(repr(result).split())
    assert invoke("compare", result.folder, result.folder, cwd=".").returncode == 0


def test_each_combination_is_checked_before_it_is_timed():
    names = ["k.py:blocked", "k.py:fixed"]
    result = normbench.run(names, params="block=2,3", **BRIEF)
    assert dict(zip(result.results.backend, result.results.status, strict=True)) == {
        "k.py:blocked[block=2]": "ok",
        "k.py:blocked[block=3]": "wrong",
        "k.py:fixed": "ok",
    }
    assert result.status == 1
    assert "is block=2." in " ".join(repr(result).split())
    replay = next(filter(None, result.checks.replay)).replace("'", "").split()[1:]
    assert invoke(*replay, cwd=".").returncode == 1
    assert len(normbench.run(out=result.folder, resume=True).results) == 3


def test_the_best_single_choice_and_what_it_loses():
    times = {"1x8": {"a=1": 1, "a=2": 1.5, "a=3": 0.5}, "9x8": {"a=1": 40, "a=2": 10}}
    key = "float32", "contiguous", "normal", 0.0, "cpu", "warm", 1, "ok"
    rows = [
        Row(
            "h",
            f"k[{choice}]",
            "rms_norm",
            "forward",
            shape,
            *key,
            median_us=time,
            median_low_us=time,
            median_high_us=time,
        )
        for shape, own in times.items()
        for choice, time in own.items()
    ]
    ((table,), (sentence,)) = tuning.tables(rows), tuning.best_choices(rows)
    assert [(row[1], row[3]) for row in table.rows] == [("a=3", "200%"), ("a=2", "0%")]
    assert "is a=2. Over 2 cases it loses 73.2% to the best for each, and 200% at" in sentence.text


def test_a_quick_run_stops_early_only_if_the_gap_is_clear():
    rule, blocks = Rule(10, 0.02, quick=True), [4, 4, 4]
    for factor, going_on in [(1.5, []), (1.05, ["a", "b"])]:
        seconds = {"a": [1.0, 1.01] * 6, "b": [factor] * 12}
        assert rule.next_backends(seconds, blocks, 1) == going_on


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("--backend nmba", "did you mean numba?"),
        ("--backend k.py:plian", "did you mean plain?"),
        ("--backend k:plian", "did you mean plain?"),
        ("--backend no_such_package.ops:f", "there is no module no_such_package"),
        ("--backend jinja2.runtme:f", "did you mean runtime?"),
        ("--backend norm.c", "normops.native"),
        ("--backend k.py:blocked --param blok=1", "did you mean block?"),
        ("--backend k.py:blocked --param block", "as in block=32,64,128"),
        ("--backend numba --param block=1", "a backend of your own"),
    ],
)
def test_a_mistyped_name_is_refused(arguments, told):
    done = invoke("check", *arguments.split(), cwd=".")
    assert (done.returncode, told in done.stderr) == (2, True), done.stderr
