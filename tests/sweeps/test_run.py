import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from cli_support import SUPPORT, normbench, read_rows
from normbench.cli import app
from normbench.records.results import KEY
from normbench.workers import backend_file

KERNELS = SUPPORT / "timed_kernels.py"


def run(tmp_path, *arguments, kernels=()):
    backends = [f"--backend={KERNELS}:{name}" for name in kernels]
    done = normbench("run", "--out=out", "--budget=0.05", *backends, *arguments, cwd=tmp_path)
    results = tmp_path / "out" / "results.csv"
    return done, read_rows(results) if results.exists() else []


def by_kernel(rows, column):
    found = {}
    for row in rows:
        found.setdefault(row["backend"].rpartition(":")[2], []).append(row[column])
    return found


def test_the_default_backends_are_checked_timed_and_stored(tmp_path):
    done, rows = run(tmp_path, "--shape=2x16x64", "--device=cpu")
    assert done.returncode == 0, done.stderr
    assert [row["backend"] for row in rows] == ["numpy", "numba", "torch"]
    for row in rows:
        assert all(
            row[column] for column in (*KEY, "grade", "gb_per_s", "copy_us", "first_call_ms")
        )
        assert (row["status"], row["baseline"]) == ("ok", "torch")
        assert float(row["speedup_low"]) <= float(row["speedup"]) <= float(row["speedup_high"])
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "vs torch" in done.stdout
    (host,) = json.loads((tmp_path / "out/environment.json").read_text())["hosts"].values()
    assert host["backends"]["numpy"]["versions"]["numpy"] == np.__version__
    assert len({backend["source_hash"] for backend in host["backends"].values()}) == 4


def test_each_step_is_timed_with_its_true_grade(tmp_path):
    ops = [
        "gated_rms_norm",
        "gated_rms_norm:gate_first=True",
        "modulated_layer_norm",
        "quantized_rms_norm",
        "add_quantized_rms_norm:to=int8,static=True",
    ]
    options = "--backend=numpy", "--shape=2x40x64", "--dtype=bfloat16", "--direction=all"
    done, rows = run(tmp_path, *options, *(f"--op={op}" for op in ops))
    assert done.returncode == 0, done.stderr
    assert {(row["status"], row["grade"]) for row in rows} == {("ok", "tight")}
    assert [row["direction"] for row in rows].count("forward") == len(ops)
    assert [row["direction"] for row in rows].count("backward") == 3


def test_only_what_is_right_throughout_is_timed(tmp_path):
    expected = {
        "honest": ["ok", "ok"],
        "fixed_eps": ["wrong", "wrong"],
        "wrong_when_wide": ["ok", "wrong"],
        "lazy_when_timed": ["wrong", "wrong"],
        "cached_by_address": ["wrong", "wrong"],
        "dies_when_timed": ["crashed", "ok"],
        "hangs_when_timed": ["timeout", "ok"],
        "exhausted": ["out_of_memory", "ok"],
        "half_only": ["unsupported", "unsupported"],
    }
    options = "--shape=2x4x32", "--shape=2x4x48", "--dtype=float32", "--timeout=4"
    done, rows = run(tmp_path, *options, kernels=expected)
    assert by_kernel(rows, "status") == expected
    assert done.returncode == 1
    assert all(bool(row["median_us"]) == (row["status"] == "ok") for row in rows)
    details = by_kernel(rows, "detail")
    assert "documented examples" in details["fixed_eps"][0]
    assert "timed" in details["lazy_when_timed"][0]
    assert "on new values" in details["cached_by_address"][0]
    assert "SIGABRT" in details["dies_when_timed"][0]


def test_work_that_is_put_off_or_skipped_wins_nothing(tmp_path):
    cheats = "cached_by_a_corner", "recomputes_changed_rows", "cached_by_all", "promises_when_timed"
    done, rows = run(tmp_path, "--shape=2x9x64", kernels=["honest", "promises", *cheats])
    assert (done.returncode, [row["status"] for row in rows]) == (1, ["ok"] * 2 + ["wrong"] * 4)
    assert [row["reason"] for row in rows[2:]] == ["cached"] * 3 + ["malformed"]
    assert "keeps its answers" in rows[4]["detail"]
    assert float(rows[1]["median_us"]) >= 2000  # It sleeps that long when it is read.


def test_a_bias_is_shown_even_where_the_timed_case_is_too_small_to_show_it(tmp_path):
    done, rows = run(tmp_path, "--shape=1x1x64", "--shape=64x256", kernels=["truncating"])
    assert [(row["grade"], row["reason"]) for row in rows] == [("stable", "bias")] * 2
    assert [float(row["bias"]) for row in rows] == pytest.approx([0.5, 0.5], abs=0.03)
    assert "y errs toward zero" in " ".join(done.stdout.split())


@pytest.mark.parametrize(("options", "status"), [((), 0), (("--strict",), 1)])
def test_a_coarse_backward_is_timed_and_shown_with_its_error(tmp_path, options, status):
    done, (row,) = run(tmp_path, "--shape=4096x32", *options, kernels=["sums_in_16_bits"])
    assert (done.returncode, row["status"], row["grade"]) == (status, "ok", "coarse")
    assert 0.03 < float(row["relative_error"]) < 0.3
    assert f"coarse {100 * float(row['relative_error']):.2g}%" in done.stdout


def test_a_time_for_what_could_not_be_checked_is_no_pass(tmp_path):
    done, (row,) = run(tmp_path, "--shape=2x48", kernels=["width_48_only"])
    assert (done.returncode, row["status"]) == (2, "ok")
    assert "incomplete: no case was checked" in " ".join(done.stdout.split())


def test_every_direction_mode_layout_and_thread_count_runs(tmp_path):
    axes = (
        "--direction=all",
        "--mode=warm",
        "--mode=cold",
        "--mode=out",
        "--threads=1",
        "--threads=2",
    )
    options = "--backend=numpy", "--op=add_rms_norm", "--shape=3x5x40", "--layout=transposed"
    done, rows = run(tmp_path, *axes, *options, "--budget=0.001")
    assert done.returncode == 0, done.stdout + done.stderr
    assert len({(row["direction"], row["mode"], row["threads"]) for row in rows}) == 18
    assert all(row["status"] == "ok" and row["copy_us"] for row in rows)


def test_own_activations_are_timed(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(
        tmp_path / "mine.npz", x=rng.normal(size=(2, 5, 24)).astype("f2"), gamma=np.ones(24, "f4")
    )
    done, (row,) = run(tmp_path, "--input=mine.npz", "--backend=numpy")
    assert done.returncode == 0
    assert [row[c] for c in ("input", "shape", "dtype", "status")] == [
        "mine.npz",
        "2x5x24",
        "float16",
        "ok",
    ]


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_extra_memory_is_reported(tmp_path):
    _, rows = run(tmp_path, "--shape=1x8x16", kernels=["honest", "hungry"])
    assert [float(row["extra_mb"]) for row in rows] == pytest.approx([0, 80], abs=4)


def test_a_case_too_large_for_memory_costs_its_own_rows(tmp_path):
    done, rows = run(tmp_path, "--backend=numpy", "--shape=99999x99999x999", "--shape=2x8")
    assert [row["status"] for row in rows] == ["out_of_memory", "ok"]
    assert "GB are free" in " ".join(done.stdout.split())


def test_names_and_errors_stay_text(tmp_path):
    shutil.copy(KERNELS, tmp_path / "=[red]k.py")
    done, rows = run(tmp_path, "--shape=2x8", "--backend==[red]k.py:shouting")
    assert rows[0]["backend"] == "'=[red]k.py:shouting"
    assert "=[red]k.py:shouting" in done.stdout
    assert "[bold]=1+1[/] :smile:" in " ".join(done.stdout.split())
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--backend=numbaa"], "backend must be one of"),
        (["--backend=absent.py:f"], "there is no file absent.py"),
        ([f"--backend={KERNELS}:absent"], "defines nothing named 'absent'"),
        (["--backend=numpy", "--device=cuda"], "numpy cannot run here"),
        (["--backend=numpy", "--mode=graph"], "mode graph does not apply on cpu"),
        (["--config=quik"], "neither a file nor a preset"),
        (["--shape=8,512"], "is not a shape"),
        (["--resume"], "is not a run's folder"),
        (["--cluster= "], "needs a scheduler's address"),
    ],
)
def test_bad_usage_names_its_cause_and_leaves_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(app, ["run", "--out=out", *arguments])
    assert (done.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert cause in done.stderr


def test_an_unusable_folder_is_refused(tmp_path):
    (tmp_path / "out").write_text("mine")
    done, _ = run(tmp_path)
    assert done.returncode == 2
    assert "cannot write to out" in done.stderr


def test_a_broken_package_hurts_no_other_backend(tmp_path):
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[normbench.backends]\ngood = k:honest\nbad = nowhere:f\n"
    )
    shutil.copy(KERNELS, tmp_path / "k.py")
    done = normbench("list", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    lines = [line.split()[:2] for line in done.stdout.splitlines()]
    assert ["good", "cpu"] in lines
    assert ["bad", "broken"] in lines
    assert "No module named 'nowhere'" in " ".join(done.stdout.split())


def test_help_imports_no_library(tmp_path):
    done = normbench("run", "--help", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--resume" in done.stdout
    assert "typer" in done.stderr
    assert "numpy" not in done.stderr


def test_values_that_overflow_the_dtype_are_refused(tmp_path):
    np.save(tmp_path / "big.npy", np.array([[1, 2], [1e6, 0]], "f4"))
    done, _ = run(tmp_path, "--input=big.npy", "--backend=numpy", "--dtype=float16")
    assert done.returncode == 2
    assert "too large for float16" in done.stderr


def test_a_file_brings_its_package_and_what_it_imports_later(tmp_path):
    files = {
        "pkg/k.py": "from . import helper\ndef f(*a): import late, numpy; return late.honest(*a)",
        "pkg/__init__.py": "",
        "pkg/helper.py": "",
        "late.py": KERNELS.read_text(),
        "numpy/unrelated.py": "",
        "unrelated.py": "",
    }
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    assert list(backend_file.sources(tmp_path / "pkg/k.py")) == list(files)[:4]
    assert run(tmp_path, "--backend=pkg/k.py:f", "--shape=2x8")[0].returncode == 0
