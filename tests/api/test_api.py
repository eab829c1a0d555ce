"""`normbench.check`, `run` and `load`, as a script or a notebook calls them."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import normbench
import normops
from cli_support import normbench as command
from honest_kernels import two_pass

CELL = """
import numpy as np

def variance(wide, mean):
    return (wide * wide).mean(-1, keepdims=True) - mean * mean

def one_pass(x, gamma, beta, eps):
    mean = x.mean(-1, keepdims=True)
    return gamma * (x - mean) / np.sqrt(variance(x, mean) + eps) + beta
"""
QUICK = {"dtypes": "float32", "kinds": ["ordinary", "offset"]}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def one_pass():
    """A function that no file holds."""
    exec(CELL, cell := {"__name__": "__main__"})
    return cell["one_pass"]


def test_a_function_from_a_cell_is_checked_and_its_failure_replayed(one_pass, capsys):
    result = normbench.check(one_pass, **QUICK)
    assert (result.ok, result.folder.parent.name, capsys.readouterr().out) == (False, "results", "")
    assert dict(zip(result.checks.kind, result.checks.status, strict=True)) == {
        "ordinary": "ok",
        "offset": "wrong",
    }
    assert (len(result.results), result.results.speedup.dtype) == (0, np.float64)
    assert "one_pass: FAILS on offset" in repr(result)
    assert not eval(result.checks.replay.iloc[1], {"normbench": normbench, "one_pass": one_pass}).ok


def test_run_takes_objects_beside_names_and_load_gives_the_same(one_pass):
    backends, shapes = [two_pass, lambda *a: two_pass(*a), "numpy"], [(2, 8, 6), "3x40x5"]
    result = normbench.run(
        backends, shapes=shapes, dtypes=np.float32, baseline=two_pass, budget=0.01
    )
    assert result.ok
    assert list(result.results.backend) == ["two_pass", "<lambda>", "numpy"] * 2
    assert (set(result.results.baseline), result.results.median_us.min() > 0) == (
        {"two_pass"},
        True,
    )
    again = normbench.load(str(result.folder))
    assert (again.results.equals(result.results), repr(again)) == (True, repr(result))
    assert "&lt;lambda&gt;" in result._repr_html_()
    assert "<html" not in result._repr_html_()

    samples = result.folder / "samples.jsonl"
    samples.write_bytes(samples.read_bytes().splitlines(keepends=True)[0])
    assert "not finished" in normbench.load(result.folder).problem


def test_forms_are_swept_under_their_labels_with_their_own_bytes():
    ops = ["rms_norm:axis=1", "add_rms_norm:residual=float32"]
    options = {"shapes": (2, 8, 6), "dtypes": "float16", "directions": "both", "budget": 0.01}
    rows = normbench.run("numpy", ops=ops, **options).results
    assert (list(rows.op), set(rows.grade)) == (ops, {"tight"})
    moved = [2 * (5 * 96 + 3 * 8), 96 * (2 + 4 + 2 + 4) + 96 * (2 + 4 + 4 + 4) + 2 * 3 * 6]
    assert list(rows.gb_per_s * rows.median_us * 1e3) == pytest.approx(moved)


def test_the_command_line_shows_the_same(tmp_path):
    done = command("check", "--backend=numpy", "--kind=ordinary", "--out=out", cwd=tmp_path)
    assert done.stdout.split() == repr(normbench.load("out")).split()


def test_a_script_needs_no_main_guard(tmp_path):
    script = f"{CELL}\nimport normbench\nprint(normbench.check([one_pass], **{QUICK}).ok)"
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "False\n"


def test_a_backend_that_was_registered_in_this_process(one_pass, monkeypatch):
    monkeypatch.setattr(normops.registry, "_sources", dict(normops.registry._sources))
    normops.register("mine", one_pass)
    assert list(normbench.check("mine", **QUICK).checks.status) == ["ok", "wrong"]


def test_functions_of_one_name_are_told_apart(one_pass):
    def numpy(*arguments):
        return two_pass(*arguments)

    one_pass.__name__ = "numpy"
    checks = normbench.check([numpy, one_pass, "numpy"], in_process=True, **QUICK).checks
    found = checks[checks.kind == "offset"]
    assert dict(zip(found.backend, found.fails, strict=True)) == {
        "numpy-2": False,
        "numpy-3": True,
        "numpy": False,
    }


def test_what_cannot_be_sent_to_a_worker_can_be_checked_in_process():
    lock = threading.Lock()

    def locked(*arguments):
        with lock:
            return two_pass(*arguments)

    with pytest.raises(normbench.UsageError, match=r"locked cannot be sent.*in_process=True"):
        normbench.check(locked, **QUICK)
    assert normbench.check(locked, in_process=True, **QUICK).ok


def test_what_was_not_checked_is_not_ok():
    result = normbench.check(two_pass, ops=["layer_norm", "rms_norm"], in_process=True, **QUICK)
    assert (result.ok, result.status, "incomplete" in repr(result)) == (False, 2, True)


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (normbench.check, {"dtype": "float32"}, "did you mean 'dtypes'"),
        (normbench.check, {"shapes": "2x8"}, "takes no shapes"),
        (normbench.check, {"backends": [3]}, "backends"),
        (normbench.check, {"ops": "rms_norm:ofset=1"}, "takes each of axis, offset, affine once"),
        (
            normbench.run,
            {"backends": "numpy", "shapes": "8", "ops": "rms_norm:axis=1"},
            "lacks the axis",
        ),
        (normbench.load, {"folder": "nowhere"}, "there is no folder"),
    ],
)
def test_bad_usage_raises_and_leaves_nothing(function, keywords, message, tmp_path):
    with pytest.raises(normbench.UsageError, match=message):
        function(**keywords)
    assert not list(tmp_path.glob("results/*"))
