"""All that a short visit to a GPU should show, in under eight minutes.

It runs the GPU tests, compute-sanitizer's memcheck and racecheck, the sweep of block shapes and the
gpu preset. Each part has a time limit, and writes to its own file in --out as it goes.

It needs neither nox nor an installed normbench. If Python lacks a dependency, those that
are missing go into .venv/gpu, beside the machine's own torch and CuPy: from the package
index, or offline from --wheels. Other options go to `normbench run`.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRA = ROOT / ".venv" / "gpu"
LIGER = "liger_kernel.ops.layer_norm:LigerLayerNormFunction"
TESTS, SWEEP, PRESET, GRACE = 140, 60, 240, 10
"""Seconds."""


def is_installed(requirement):
    name, floor = re.match(r"([\w-]+)(?:>=([\d.]+))?", requirement).groups("0")
    found = next(iter(importlib.metadata.distributions(name=name)), None)
    if found and release(found.version) < release(floor):
        sys.exit(f"normbench needs {requirement}, and this Python has {found.version}")
    return found is not None


def release(version):
    return [int(number) for number in re.findall(r"\d+", version)]


def environment_with_dependencies(wheels):
    sys.path.append(str(EXTRA))
    needed = [*PROJECT["project"]["dependencies"], "pytest", "pytest-xdist"]
    if missing := [requirement for requirement in needed if not is_installed(requirement)]:
        source = ["--no-index", f"--find-links={wheels}"] if wheels else []
        pip = [sys.executable, "-m", "pip", "install", f"--target={EXTRA}", *source]
        if subprocess.run([*pip, *missing]).returncode:
            sys.exit(f"Offline, pass --wheels with a folder from: pip download {' '.join(missing)}")
    installed = [path for path in sys.path[1:] if path]  # EXTRA comes last, and hides nothing.
    paths = [str(ROOT / "backends"), str(ROOT / "harness"), *installed]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}


def side_by_side(commands, seconds, folder, environment):
    """Runs the commands, and returns how each ended. One that is out of time gets a Ctrl-C."""
    running, ended, start = {}, {}, time.monotonic()
    for name, command in commands.items():
        if not shutil.which(command[0]):
            ended[name] = f"not run: there is no {command[0]}"
            continue
        with (folder / f"{name}.txt").open("w") as log:
            running[name] = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=ROOT, env=environment, start_new_session=True
            )
    for how, deadline in [(signal.SIGINT, seconds), (signal.SIGKILL, seconds + GRACE)]:
        for process in running.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, start + deadline - time.monotonic()))
        for name, process in running.items():
            if process.poll() is None:
                ended[name] = "out of time"
                os.killpg(process.pid, how)
    for name, process in running.items():
        ended.setdefault(
            name, f"failed with status {process.wait()}" if process.wait() else "passed"
        )
    return ended


def stages(folder, rehearsing, others):
    """The commands that run together, and their time. Those that measure speed run alone."""
    python = [sys.executable, "-m"]
    pytest = [*python, "pytest", "-q", "-p", "no:cacheprovider"]
    checks = {"tests": [*pytest, "tests/gpu", "--numprocesses=auto", "--maxprocesses=12"]}
    for tool in ("memcheck", "racecheck"):
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        sanitizer += ["--require-cuda-init=no"] * rehearsing
        checks[tool] = [*sanitizer, *pytest, "tests/gpu/test_gpu_cupy.py", "-k", "sanitizer"]
    yield checks, TESTS
    yield {"ways": [sys.executable, "benchmarks/cuda_ways.py", *["--dry"] * rehearsing]}, SWEEP
    backends = ["cupy", "torch", "torch-compile"]
    backends += [LIGER] * bool(importlib.util.find_spec("liger_kernel"))
    if rehearsing:
        backends, others = (
            ["numba", "torch"],
            ["--device=cpu", "--mode=warm", "--shape=8x768", *others],
        )
    run = [*python, "normbench", "run", "--config=gpu", f"--out={folder / 'run'}"]
    yield {"preset": [*run, *(f"--backend={name}" for name in backends), *others]}, PRESET


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--wheels", type=Path, help="a folder filled by `pip download`")
    parser.add_argument("--out", type=Path, default=time.strftime("results/gpu-%Y%m%d-%H%M%S"))
    parser.add_argument("--rehearse", action="store_true", help="run what can run without a GPU")
    options, others = parser.parse_known_args()
    environment, folder = environment_with_dependencies(options.wheels), options.out.resolve()
    # Without a GPU every test would be skipped, and so would seem to pass.
    probe = "import normops, sys; sys.exit(normops.registry.get('cupy').unavailable('cuda'))"
    if (
        not options.rehearse
        and subprocess.run([sys.executable, "-c", probe], env=environment).returncode
    ):
        sys.exit("There is no GPU to visit. --rehearse runs the parts that need none.")
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for commands, seconds in stages(folder, options.rehearse, others):
        for name, outcome in side_by_side(commands, seconds, folder, environment).items():
            outcomes[name] = outcome
            print(f"{name}: {outcome}{', in rehearsal' * options.rehearse}", flush=True)
    print(f"The output of each part is in {folder}")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
