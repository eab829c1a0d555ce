"""`normbench check`, run as a user runs it."""

import os
import shlex
import subprocess
from importlib.metadata import version

import pytest

from check_support import invoke
from cli_support import COMMAND, SUPPORT, normbench, read_rows

TWO_PASS = f"{SUPPORT}/honest_kernels.py:two_pass"


def backends(module, *names):
    return [word for name in names for word in ("--backend", f"{SUPPORT / module}.py:{name}")]


def check(folder, *arguments, out="out", run=normbench):
    """The finished process, and its findings by function and kind."""
    done = run("check", *arguments, "--out", out, cwd=folder)
    assert "Traceback" not in done.stdout + done.stderr
    file = folder / out / "checks.csv"
    rows = read_rows(file) if file.exists() else []
    return done, {(row["backend"].rpartition(":")[2], row["kind"]): row for row in rows}


def replay(folder, printed, finding):
    """Run the command that was printed for a finding."""
    assert f"replay: {finding['replay']}\n" in printed
    program, command, *arguments = shlex.split(finding["replay"])
    assert (program, command) == ("normbench", "check")
    done, findings = check(folder, *arguments, out=f"again-{finding['kind']}")
    (again,) = findings.values()
    assert done.returncode == 1
    return again


@pytest.fixture(scope="module")
def unruly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unruly")
    (folder / "typo.py").write_text("import numpy\n\ndef kernel(:\n")
    names = ("wrong_signature", "raises", "exits", "segfaults", "chatters")
    arguments = ["--backend", "typo.py:kernel", *backends("unruly_kernels", *names)]
    return folder, *check(folder, *arguments, "--kind", "ordinary", "--dtype", "float32")


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("kernel", "loading", "SyntaxError: invalid syntax (typo.py, line 3)"),
        ("wrong_signature", "loading", "must take (x, gamma, beta, eps), but takes (x, gamma)"),
        ("raises", "ordinary", "ValueError: no [bold]luck (unruly_kernels.py, line 18)"),
        ("exits", "ordinary", "SystemExit: 0"),
        ("segfaults", "ordinary", "SIGSEGV (Segmentation fault) at unruly_kernels.py, line 28"),
    ],
)
def test_a_crash_is_reported_against_its_backend(unruly, name, kind, cause):
    _, done, findings = unruly
    assert (done.returncode, findings[name, kind]["status"]) == (1, "crashed")
    assert cause in findings[name, kind]["detail"]
    assert cause in " ".join(done.stdout.split())


def test_chatter_is_noted_and_does_no_harm(unruly):
    _, done, findings = unruly
    assert findings["chatters", "ordinary"]["status"] == "ok"
    assert "chatters: printed 'hello from" in done.stdout
    assert done.stdout.count("hello from") == 1


def test_all_but_the_replay_commands_fits_in_80_columns(unruly):
    assert [s for s in unruly[1].stdout.splitlines() if len(s) > 80 and "replay:" not in s] == []


def test_a_crash_replays(unruly):
    folder, done, findings = unruly
    first = findings["segfaults", "ordinary"]
    assert replay(folder, done.stdout, first)["detail"] == first["detail"]


def test_a_hang_times_out_and_the_rest_go_on(tmp_path):
    arguments = [*backends("unruly_kernels", "hangs"), "--backend", TWO_PASS, "--timeout", 2]
    done, findings = check(tmp_path, *arguments, "--kind", "offset", "--dtype", "float32")
    assert done.returncode == 1
    assert [row["status"] for row in findings.values()] == ["timeout", "ok"]
    assert "no answer in 2 s" in done.stdout
    assert "--timeout 2" in findings["hangs", "offset"]["replay"]


REPLAYED = {
    "strides_of_x_ignored": "layouts",
    "gamma_assumed_aligned": "alignment",
    "cached_by_identity": "new-values",
}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder")
    kinds = [word for kind in REPLAYED.values() for word in ("--kind", kind)]
    arguments = [*backends("faulty_memory", *REPLAYED), *kinds, "--dtype", "bfloat16"]
    return folder, *check(folder, *arguments, out=folder / "out")


@pytest.mark.parametrize(("name", "kind"), REPLAYED.items())
def test_a_reproducer_fails_in_the_same_way(faulty, name, kind):
    folder, done, findings = faulty
    first = findings[name, kind]
    assert (done.returncode, first["status"]) == (1, "wrong")
    assert "--input" in first["replay"]
    again = replay(folder, done.stdout, first)
    for column in ("op", "direction", "dtype", "kind", "status", "cause"):
        assert again[column] == first[column]


def test_a_reproducer_is_shrunk_and_passes_with_a_right_kernel(tmp_path):
    arguments = [*backends("faulty_gradients", "last_block_not_summed"), "--in-process"]
    check(tmp_path, *arguments, "--kind", "gradient-sums", run=invoke)
    (first,) = [row for row in read_rows(tmp_path / "out" / "checks.csv") if row["reproducer"]]
    assert "1x1025x40" in first["case"]
    assert first["reproducer_shape"].endswith("x2")
    arguments = ["--backend", "numpy", "--input", f"out/{first['reproducer']}", "--in-process"]
    done, findings = check(tmp_path, *arguments, out="again", run=invoke)
    assert (done.returncode, findings["numpy", "gradient-sums"]["direction"]) == (0, "backward")


def test_extreme_kinds_are_shown_and_fail_only_if_strict(tmp_path):
    arguments = ["--backend", TWO_PASS, "--kind", "huge", "--dtype", "float32", "--in-process"]
    lenient, _ = check(tmp_path, *arguments, run=invoke)
    strict, _ = check(tmp_path, *arguments, "--strict", out="strict", run=invoke)
    assert (lenient.returncode, strict.returncode) == (0, 1)
    assert "is wrong on huge" in lenient.stdout
    assert "FAILS on huge" in strict.stdout


def test_in_process_runs_the_kernel_in_the_command_itself(tmp_path):
    arguments = [*backends("unruly_kernels", "chatters"), "--kind", "examples", "--in-process"]
    with subprocess.Popen(
        [*COMMAND, "check", *arguments], cwd=tmp_path, stdout=subprocess.PIPE
    ) as process:
        printed = process.stdout.read()
    assert process.returncode == 0
    assert f"hello from {process.pid}\n".encode() in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", TWO_PASS, "--kind", "residual"], "no case was checked"),
        (["--backend", TWO_PASS, "--op", "rms_norm", "--kind", "eps"], "no case was checked"),
        (
            ["--backend", "numpy", *backends("unruly_kernels", "declines"), "--kind", "eps"],
            "no case was checked for unruly_kernels.py:declines",
        ),
        (["--backend", TWO_PASS + "s"], "defines nothing named 'two_passs'"),
        (["--kind", "offsets"], "kind must be"),
        (["--input", "absent.npy"], "cannot use absent.npy"),
        (["--input", "x.npy", "--kind", "eps"], "leave out --kind"),
    ],
)
def test_bad_usage_and_checking_nothing_exit_with_2(tmp_path, arguments, message):
    done, _ = check(tmp_path, *arguments, "--in-process", run=invoke)
    assert done.returncode == 2
    assert message in done.stderr


def test_in_process_shows_the_traceback_once(tmp_path):
    arguments = [*backends("unruly_kernels", "raises"), "--kind", "eps", "--in-process"]
    done = invoke("check", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("Traceback")) == (1, 1)
    assert 'unruly_kernels.py", line 18, in raises\n    raise ValueError(' in done.stderr
    assert "session.py" not in done.stderr


def test_a_header_names_only_the_dtypes_that_ran(tmp_path):
    (tmp_path / "k.py").write_text(
        "import normops, honest_kernels\n"
        "f = normops.backend(dtypes='float16')(honest_kernels.two_pass)"
    )
    done, _ = check(tmp_path, "--backend=k.py:f", "--kind=eps", "--in-process", run=invoke)
    assert "\nover float16\n" in done.stdout
    assert "Not checked: float64, float32, bfloat16 (not declared)" in done.stdout
    invoke("report", "out", cwd=tmp_path)
    assert ">over float16<" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("kernel", "options", "cell", "note"),
    [
        ("faulty_memory.py:in_place", "ordinary", "WRONG writes", "it wrote to an operand"),
        ("faulty_formulas.py:one_nan", "ordinary", "WRONG NaN/inf", "finite where it must not"),
        ("honest_kernels.py:textbook_backward", "constant", "stable near 0", "is about zero"),
        ("honest_kernels.py:two_pass", "nearly-constant", "stable", "mean is far larger"),
    ],
)
def test_a_grade_that_its_units_would_misstate_is_explained(tmp_path, kernel, options, cell, note):
    arguments = f"--backend={SUPPORT / kernel}", f"--kind={options}", "--dtype=float32"
    done, _ = check(tmp_path, *arguments, "--in-process", run=invoke)
    printed = " ".join(done.stdout.split())
    assert f"{options} {cell}" in printed
    assert note in printed


def test_version(tmp_path):
    assert invoke("--version", cwd=tmp_path).stdout == f"normbench {version('normbench')}\n"


def test_a_package_registers_its_kernel_by_entry_point(tmp_path):
    record = tmp_path / "kernels-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: kernels\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[normbench.backends]\nmine = honest_kernels:rms\n")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(SUPPORT)])}
    done = normbench(
        "check", "--backend", "mine", "--kind", "eps", "--in-process", cwd=tmp_path, env=env
    )
    assert done.returncode == 0
    assert "rms_norm forward" in done.stdout
