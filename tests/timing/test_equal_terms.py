"""Every backend gets its memory on the same terms, in processes and pages that are drawn anew."""

import json
import platform
import shutil
import subprocess

import pytest

from cli_support import SUPPORT, normbench, read_rows
from normbench import store
from normbench.comparison.changes import compare
from normbench.workers import allocator

KERNELS = SUPPORT / "timed_kernels.py"
with_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="sets glibc's allocator")


def run(folder, *arguments, out="out", env=None):
    done = normbench("run", f"--out={out}", "--budget=0.05", *arguments, cwd=folder, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split()), read_rows(folder / out / "results.csv")


@with_glibc
def test_nobody_pays_for_page_faults_unless_the_system_allocator_is_asked_for(tmp_path):
    wasteful = {"MALLOC_TRIM_THRESHOLD_": "65536", "MALLOC_MMAP_THRESHOLD_": "65536"}
    options = f"--backend={KERNELS}:honest", "--shape=128x768", "--mode=warm", "--mode=system"
    printed, (equal, system) = run(tmp_path, *options, "--threads=1", env=wasteful)
    assert (equal["allocator"], float(equal["page_faults"])) == ("reusing", 0)
    assert (system["allocator"], float(system["page_faults"]) > 96) == ("system", True)
    assert "(cpu, 1 thread, warm, system allocator)" in printed


@with_glibc
def test_memory_that_cannot_be_kept_is_noted_beside_the_ranking(tmp_path):
    backends = f"--backend={KERNELS}:honest", f"--backend={KERNELS}:maps_its_own_pages"
    printed, (_, mapping) = run(tmp_path, *backends, "--shape=4x64")
    assert float(mapping["page_faults"]) == pytest.approx(256, abs=2)
    assert "maps_its_own_pages has up to 256 page faults a call in 1 case, though" in printed
    assert "page faults a call" in (tmp_path / "out/report.html").read_text()


def test_what_the_environment_says_of_memory_is_replaced_and_the_rest_stays():
    found = allocator.reusing(
        {
            "MALLOC_ARENA_MAX": "8",
            "NORMOPS_POOL": "0",
            "GLIBC_TUNABLES": "glibc.malloc.perturb=1:glibc.cpu.hwcaps=-AVX512F",
            "LD_PRELOAD": "/lib/libjemalloc.so.2 /lib/libgomp.so",
            "MINE": "1",
        },
        large=False,
    )
    assert not {"MALLOC_ARENA_MAX", "NORMOPS_POOL"} & set(found)
    assert (found["LD_PRELOAD"], found["MINE"]) == ("/lib/libgomp.so", "1")
    assert found["GLIBC_TUNABLES"].startswith("glibc.cpu.hwcaps=-AVX512F:glibc.malloc.mmap_max=0:")


def test_each_block_has_a_new_process_and_operands_move_within_it(tmp_path):
    _, (row,) = run(tmp_path, f"--backend={KERNELS}:logs_its_places", "--shape=2x48", "--budget=3")
    places = [line.split() for line in (tmp_path / "places").read_text().splitlines()]
    blocks = json.loads((tmp_path / "out/samples.jsonl").read_text())["blocks"]
    assert len({pid for pid, _ in places}) == int(row["processes"]) == len(blocks) >= 3
    assert len({offset for _, offset in places}) > len(blocks)


def test_a_later_process_that_is_wrong_is_seen(tmp_path):
    options = f"--backend={KERNELS}:wrong_in_later_processes", "--shape=2x48", "--out=out"
    assert normbench("run", *options, "--budget=0.05", cwd=tmp_path).returncode == 1
    assert [row["status"] for row in read_rows(tmp_path / "out/results.csv")] == ["wrong"]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_backend_whose_shared_library_changed_is_no_control(tmp_path):
    shutil.copy(KERNELS, tmp_path / "k.py")
    (tmp_path / "c.py").write_text("import ctypes\nfrom k import honest\nctypes.CDLL('./libc1.so')")
    runs = []
    for number, value in enumerate([1, 1, 2]):
        build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libc1.so"]
        subprocess.run(build, input=f"int v = {value};", text=True, cwd=tmp_path, check=True)
        (tmp_path / "mine.py").write_text(f"from k import sleepy  # {number}")
        backends = "--backend=c.py:honest", "--backend=mine.py:sleepy"
        run(tmp_path, *backends, "--shape=2x8", out=f"out{number}")
        runs.append(store.load(tmp_path / f"out{number}"))
    same, rebuilt = compare(*runs[:2]), compare(*runs[1:])
    assert {change.control for change in same.changes} == {"c.py:honest"}
    assert {change.control for change in rebuilt.changes} == {""}
    assert "libc1.so, as loaded" in [fact for fact, _, _ in rebuilt.environment]
