"""Every job of the project. `nox -l` lists them; arguments after `--` are passed on."""

from __future__ import annotations

import re
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests", "cuda"]

PROJECT = nox.project.load_toml("pyproject.toml")
TORCH = "torch==2.13.0"
PORTABLE = [
    "tests/numba_kernels/test_each_kernel.py",
    "tests/functions",
    "tests/api",
    "tests/store",
]
"""The tests that show whether another Python or other libraries will do. They need no torch."""


def install(session: nox.Session, *extras: str, groups: tuple[str, ...] = ()) -> None:
    """The project with these extras. Its own range for torch is wide; runs here use one release."""
    pins = [TORCH] if {"torch", "peers", "models"} & set(extras) else []
    tools = nox.project.dependency_groups(PROJECT, *groups)
    session.env["PYTHONDONTWRITEBYTECODE"] = ""  # Only what is imported gets compiled, and once.
    session.install("--no-compile", "-e", f".[{','.join(extras)}]", *pins, *tools)


@nox.session
def bench(session: nox.Session) -> None:
    """Check and time the backends: `normbench run`."""
    install(session, "torch")
    session.run("normbench", "run", *session.posargs)


@nox.session
def check(session: nox.Session) -> None:
    """Grade the backends on hard inputs: `normbench check`."""
    install(session, "torch")
    session.run("normbench", "check", *session.posargs)


@nox.session
def peers(session: nox.Session) -> None:
    """Time the CPU kernels against torch.compile, ONNX Runtime, JAX and OpenVINO."""
    install(session, "peers")
    session.run("normbench", "run", "--config", "peers", *session.posargs)


@nox.session
def surface(session: nox.Session) -> None:
    """Time every operation against the fastest peer on freshly drawn shapes."""
    install(session, "peers")
    session.run("python", "benchmarks/ways_in.py")
    session.run("python", "benchmarks/costs.py")
    session.run("python", "benchmarks/surface.py", *session.posargs)


@nox.session
def calibrate(session: nox.Session) -> None:
    """Measure the timing method itself, and the regression gates. It takes --trials N."""
    install(session, "torch")
    try:
        session.run("python", "benchmarks/calibrate.py", *session.posargs)
    finally:  # A missed target must not hide the gates' figures.
        session.run("python", "benchmarks/gate.py", *session.posargs)


@nox.session
def real(session: nox.Session) -> None:
    """Check transformers' norm classes and Liger's kernels, as they are installed."""
    install(session, "models", groups=("triton",))
    session.install("--no-deps", "liger-kernel")
    session.run("python", "benchmarks/real_kernels.py", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests that need no CUDA. `-- -m slow` runs the few that this leaves out."""
    install(session, "peers", "cluster", "models", groups=("tests", "triton"))
    session.env.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")  # Cores are shared.
    parts = ["--ignore=tests/cuda", "--ignore=tests/gpu", "--numprocesses=auto", "--maxprocesses=4"]
    session.run("pytest", *(session.posargs or [*parts, "-m", "not slow"]))


@nox.session
def cuda(session: nox.Session) -> None:
    """Compile the CUDA kernels, and run them in an emulator. Needs g++, and no GPU."""
    install(session, "cuda13", groups=("tests",))
    session.run("pytest", *(session.posargs or ["tests/cuda"]))


@nox.session
def gpu(session: nox.Session) -> None:
    """On a GPU: run its tests and the gpu preset."""
    install(session, "torch", "cuda13", groups=("tests",))
    session.run("python", "benchmarks/gpu.py", *session.posargs)


@nox.session(python=["3.11", "3.12", "3.13", "3.14"])
def versions(session: nox.Session) -> None:
    """Test each Python: the oldest with the oldest dependencies, the others with the newest."""
    floors = [re.sub(r">=([\d.]+).*", r"==\1", each) for each in PROJECT["project"]["dependencies"]]
    tools = nox.project.dependency_groups(PROJECT, "tests")
    session.install("-e", ".", *tools, *(floors if session.python == "3.11" else ()))
    session.run("pytest", *(session.posargs or ["--numprocesses=auto", *PORTABLE]))


@nox.session
def arm(session: nox.Session) -> None:
    """Test the CPU kernels on 64-bit ARM. Needs qemu-aarch64 and micromamba."""
    root = Path(session.create_tmp()).resolve()
    python, packages = root / "python", root / "packages"
    if not python.exists():
        wanted = "--platform=linux-aarch64", "python=3.12", "sysroot_linux-aarch64=2.28"
        session.run(
            "micromamba", "create", "-qy", "-p", python, "-c", "conda-forge", *wanted, external=True
        )
    wheels = [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_26", "_2_27", "_2_28")]
    wheels += ["--python-version=3.12", "--only-binary=:all:", f"--target={packages}"]
    session.install(*wheels, "--upgrade", *PROJECT["project"]["dependencies"], "pytest")
    session.run(
        *("qemu-aarch64", "-L", python / "aarch64-conda-linux-gnu/sysroot", python / "bin/python"),
        *("-m", "pytest", *(session.posargs or PORTABLE[:1])),
        env={"PYTHONPATH": f"backends:harness:{packages}"},
        external=True,
    )


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and hold the imports to their layers."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "backends:harness"})


@nox.session
def types(session: nox.Session) -> None:
    """Run strict mypy on the source."""
    install(session, "torch", groups=("types",))
    session.run("mypy")
