"""Runs the checks in this process."""

import contextlib
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from normbench.cases import corpus
from normbench.checking.checker import Checker, CheckPlan
from normbench.cli import app
from normbench.testing import assert_correct
from normbench.workers.loading import Choice
from normbench.workers.process import Worker
from normops.arrays import DTYPES
from normops.operations import find


def each_dtype(slow):
    """Runs a test for every dtype, with the `slow` mark on those named."""
    params = [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in DTYPES]
    return pytest.mark.parametrize("dtype", params)


@np.errstate(all="ignore")
def examine(backend, kinds, dtypes, seed=0, properties=False, ops=None, directions=None):
    """The checks of a backend, by default on all its operations. `kinds` are names or Kinds."""
    worker = Worker(Choice(backend), None)
    found = worker.describe()
    subjects = [
        ("cpu", op, d, t)
        for op in ops or found.ops
        for d in directions or found.directions
        if d in find(op).directions
        for t in dtypes
    ]
    if isinstance(kinds[0], str):
        kinds = corpus.select(tuple(kinds))
    plan = CheckPlan(subjects, kinds, seed=seed, properties=properties)
    return Checker({"it": worker}, {"it": found}, plan, reproduce=False).run()


def invoke(*arguments, cwd):
    """Like `cli_support.normbench`, without the seconds that a new interpreter takes."""
    with contextlib.chdir(cwd), np.errstate(all="ignore"):
        done = CliRunner().invoke(
            app, list(map(str, arguments)), env={"COLUMNS": "80"}, catch_exceptions=False
        )
    return subprocess.CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)


def failures(checks):
    return [
        f"{f.op} {f.direction} {f.kind}: {f.case}: {f.detail}" for f in checks.findings if f.cause
    ]


def findings_of(backend, **options):
    """What `assert_correct` finds, by direction and kind. The last dtype stands."""
    return {(f.direction, f.kind): f for f in assert_correct(backend, **options).findings}


def altered(kind, **changes):
    """A kind, with these changes to each of its cases."""
    return replace(kind, make=lambda maker: (replace(c, **changes) for c in kind.make(maker)))
