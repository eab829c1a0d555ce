"""Whatever stops a run, its finished cases are whole and the rest can follow."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from cli_support import COMMAND, SUPPORT, normbench, read_rows

SHAPES = [f"2x{width}" for width in range(16, 22)]
OPTIONS = ["run", "--backend=k.py:honest", "--backend=k.py:sleepy", "--budget=0.05"]
OPTIONS += [f"--shape={shape}" for shape in SHAPES]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(SUPPORT / "timed_kernels.py", tmp_path / "k.py")
    (tmp_path / "helper.py").write_text("")
    with (tmp_path / "k.py").open("a") as file:
        file.write("import helper\n")
    return tmp_path


@pytest.fixture
def start(folder):
    """Starts commands, and ends whatever is left of them."""
    started = []

    def start(*command, cwd=folder, env=None):
        started.append(psutil.Popen(command, cwd=cwd, env=env, stdout=subprocess.DEVNULL))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
            process.communicate()


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def rows(folder):
    path = folder / "out/results.csv"
    return read_rows(path) if path.exists() else []


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_complete(folder):
    assert sorted(row["shape"] for row in rows(folder)) == sorted(SHAPES * 2)
    assert {row["status"] for row in rows(folder)} == {"ok"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_leaves_no_worker_and_resumes(folder, start, number):
    run = start(*COMMAND, *OPTIONS, "--out=out")
    until(lambda: rows(folder))
    workers = run.children()
    until(lambda: sum(worker.status() == psutil.STATUS_STOPPED for worker in workers) >= 2)
    run.send_signal(number)
    run.communicate()
    until(lambda: all(map(gone, workers)))
    before = (folder / "out/results.csv").read_bytes()
    assert len(rows(folder)) < 2 * len(SHAPES)
    with (folder / "out/samples.jsonl").open("a") as journal:
        journal.write('{"host": "torn')
    assert normbench("run", "--resume", "--out=out", cwd=folder).returncode == 0
    assert (folder / "out/results.csv").read_bytes().startswith(before)
    assert_complete(folder)


def test_a_long_suspension_is_not_held_against_a_backend(folder, start):
    """The harness is stopped, as by Ctrl-Z, while a worker owes it an answer."""
    (folder / "waits.py").write_text(
        "import pathlib, time, k\n"
        "def f(*operands):\n"
        "    pathlib.Path('called').touch()\n"
        "    while not pathlib.Path('resumed').exists(): time.sleep(0.01)\n"
        "    return k.honest(*operands)\n"
    )
    options = "--backend=waits.py:f", "--shape=2x8", "--timeout=3", "--budget=0.01"
    run = start(*COMMAND, "run", *options, "--out=out")
    until((folder / "called").exists)
    run.suspend()
    time.sleep(4)
    run.resume()
    time.sleep(0.3)
    (folder / "resumed").touch()
    assert run.wait() == 0
    assert [row["status"] for row in rows(folder)] == ["ok"]


@pytest.mark.parametrize(("lost", "status"), [("closed pipe", 0), ("full", 2)])
def test_a_lost_stdout_leaves_the_whole_folder(folder, lost, status):
    with (folder / "k.py").open("a") as file:
        file.write("print('a note on this comes before the timing')\n")
    reader, writer = os.pipe()
    os.close(reader)
    with Path("/dev/full").open("wb") as full, os.fdopen(writer, "wb") as pipe:
        done = subprocess.run(
            [*COMMAND, *OPTIONS[:5], "--out=out"],
            cwd=folder,
            stdout=full if lost == "full" else pipe,
            stderr=subprocess.PIPE,
            text=True,
        )
    said = "normbench: cannot write to standard output: No space left on device\n"
    assert (done.returncode, done.stderr) == (status, said * bool(status))
    assert [row["status"] for row in rows(folder)] == ["ok", "ok"]
    assert (folder / "out/report.html").read_text().endswith("</html>")


def test_a_full_disk_keeps_the_finished_cases(folder):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    done = normbench(*OPTIONS, "--out=out", cwd=folder, preexec_fn=limit)
    assert done.returncode == 2
    assert "File too large" in done.stderr
    assert all(row["rounds"] for row in rows(folder))
    assert 0 < len(rows(folder)) < 2 * len(SHAPES)
    assert normbench(*OPTIONS, "--out=out", "--resume", cwd=folder).returncode == 0
    assert_complete(folder)


def test_a_run_is_never_overwritten_nor_resumed_as_another(folder):
    options = *OPTIONS[:5], "--out=out"
    assert normbench(*options, cwd=folder).returncode == 0
    before = rows(folder)

    def refusal(*more, env=None):
        done = normbench(*options, *more, cwd=folder, env=env)
        assert (done.returncode, rows(folder)) == (2, before)
        return done.stderr

    assert "already holds" in refusal()
    assert "config.eps has changed" in refusal("--resume", "--eps=0.1")
    assert "began on the machine" in refusal("--resume", env={"NORMBENCH_HOST": "other"})
    (folder / "helper.py").write_text("changed = True")
    assert "source_hash has changed" in refusal("--resume")


def test_two_runs_at_once_do_not_collide(folder, start):
    runs = [start(*COMMAND, *OPTIONS[:5]) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert [len(read_rows(path)) for path in folder.glob("results/*/results.csv")] == [2, 2]
    run = start(*COMMAND, *OPTIONS, "--out=out")
    until(lambda: rows(folder))
    run.suspend()
    assert "another run is writing" in normbench("run", "--resume", "--out=out", cwd=folder).stderr


def test_a_cluster_survives_the_loss_of_a_worker(folder, start, tmp_path_factory, monkeypatch):
    distributed = pytest.importorskip("distributed")
    elsewhere, local = tmp_path_factory.mktemp("cluster"), ["--host=127.0.0.1", "--no-dashboard"]
    dask, file = [sys.executable, "-m", "dask"], f"--scheduler-file={elsewhere / 'scheduler.json'}"
    start(
        *dask,
        "scheduler",
        *local,
        "--port=0",
        "--dashboard-address=127.0.0.1:0",
        file,
        cwd=elsewhere,
    )
    workers = []
    for name in ("first", "second"):
        monkeypatch.setenv("NORMBENCH_HOST", name)
        workers.append(start(*dask, "worker", *local, "--no-nanny", file, cwd=elsewhere))
    with distributed.Client(
        scheduler_file=str(elsewhere / "scheduler.json"), timeout=120
    ) as client:
        client.wait_for_workers(2, timeout=120)
        address = client.scheduler.address
    run = start(*COMMAND, *OPTIONS, "--out=out", f"--cluster={address}")
    until(lambda: any(row["host"] == "first" for row in rows(folder)) or run.poll() is not None)
    orphans = workers[0].children()
    workers[0].kill()
    assert run.wait(120) == 0
    assert_complete(folder)
    assert {row["host"] for row in rows(folder)} == {"first", "second"}
    assert len({(row["shape"], row["host"]) for row in rows(folder)}) == len(SHAPES)
    until(lambda: all(map(gone, [*orphans, *workers[1].children()])))
