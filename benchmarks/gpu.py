"""On a machine with a GPU: runs the GPU tests, then the gpu preset.

It needs neither nox nor an installed normbench. If Python lacks a dependency, those that
are missing go into .venv/gpu, beside the machine's own torch and CuPy: from the package
index, or offline from --wheels. Other options go to `normbench run`.
"""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRA = ROOT / ".venv" / "gpu"


def is_installed(requirement):
    name, floor = re.fullmatch(r"([\w-]+)(?:>=([\d.]+))?", requirement).groups("0")
    found = next(iter(importlib.metadata.distributions(name=name)), None)
    if found and release(found.version) < release(floor):
        sys.exit(f"normbench needs {requirement}, and this Python has {found.version}")
    return found is not None


def release(version):
    return [int(number) for number in re.findall(r"\d+", version)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--wheels", type=Path, help="a folder filled by `pip download`")
    options, others = parser.parse_known_args()
    sys.path.append(str(EXTRA))
    needed = [*PROJECT["project"]["dependencies"], "pytest"]
    if missing := [requirement for requirement in needed if not is_installed(requirement)]:
        source = ["--no-index", f"--find-links={options.wheels}"] if options.wheels else []
        pip = [sys.executable, "-m", "pip", "install", f"--target={EXTRA}", *source]
        if subprocess.run([*pip, *missing]).returncode:
            sys.exit(f"Offline, pass --wheels with a folder from: pip download {' '.join(missing)}")
    installed = [path for path in sys.path[1:] if path]  # EXTRA comes last, and hides nothing.
    paths = [str(ROOT / "backends"), str(ROOT / "harness"), *installed]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    steps = [["pytest", str(ROOT / "tests" / "gpu")], ["normbench", "run", "--config=gpu", *others]]
    done = [subprocess.run([sys.executable, "-m", *step], env=environment) for step in steps]
    sys.exit(any(step.returncode for step in done))


if __name__ == "__main__":
    main()
