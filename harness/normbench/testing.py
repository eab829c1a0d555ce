"""The checks of `normbench check`, for a test suite."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable
from dataclasses import replace

from normbench import corpus
from normbench.checking import Examiner, Syllabus, headlines
from normbench.checking.coverage import Named
from normbench.config import validated
from normbench.records import INCOMPLETE, Checks
from normbench.show.failures import failure_parts
from normbench.show.verdicts import verdict_text
from normbench.worker.messages import Failure
from normbench.worker.process import Worker
from normops.registry import Source

__all__ = ["assert_correct"]


def assert_correct(
    backend: Source,
    *,
    ops: str | Iterable[str] = (),
    directions: str | Iterable[str] = (),
    dtypes: str | Iterable[str] = (),
    devices: str | Iterable[str] = (),
    kinds: str | Iterable[str] = (),
    strict: bool = False,
    tight: bool = False,
    eps: float = 1e-5,
    seed: int = 0,
) -> Checks:
    """Check a backend in this process, and raise AssertionError if `normbench check` would fail.

    Args:
        backend: A function, a Backend, a registered name or "path.py:name".
        ops: By default all that the backend declares; likewise directions, dtypes and devices.
            A function on torch tensors has a backward if autograd gives it one.
        kinds: Kinds of check, "core" or "extreme". By default all.
        strict: Fail on extreme kinds and on the grade `coarse` too.
        tight: Require the grade `tight` on every kind.
    """
    __tracebackhide__ = True
    axes = {
        "ops": ops,
        "directions": directions,
        "dtypes": dtypes,
        "devices": devices,
        "kinds": kinds,
    }
    given = {name: [v] if isinstance(v, str) else list(v) for name, v in axes.items() if v}
    asked, worker = (
        validated(given | {"eps": eps, "seed": seed}, "assert_correct"),
        Worker(backend, None),
    )
    try:
        found = worker.describe()
    except Failure as failure:
        raise AssertionError(f"the backend does not load: {failure.detail}") from failure
    subjects = itertools.product(
        asked.devices or found.devices,
        asked.ops or found.ops,
        [
            d
            for d in ("forward", "backward")
            if {d, "both"} & {*(asked.directions or found.directions)}
        ],
        asked.dtypes or found.dtypes,
    )
    name = backend if isinstance(backend, str) else getattr(backend, "name", None)
    name = name or getattr(backend, "__name__", "backend")
    name = str(name)
    kinds_chosen, named = corpus.select(asked.kinds), Named.among(given, [name])
    syllabus = Syllabus(list(subjects), kinds_chosen, eps, seed, strict, named=named)
    described = {name: replace(found, tight=tight or found.tight)}
    with warnings.catch_warnings(action="ignore"):  # NaN is a result here, even under -W error.
        checks = Examiner({name: worker}, described, syllabus, reproduce=False).run()
    findings = checks.findings
    if failures := [finding for finding in findings if finding.fails]:
        lines = [f"{name} {verdict_text(failures)}"]
        for heading, parts in (failure_parts(f, failures) for f in headlines(failures)):
            lines += [heading, *(f"  {label}: {text}" for label, text in parts.items())]
        raise AssertionError("\n".join(lines)) from next(iter(worker.errors.values()), None)
    if not findings:
        reason = next(filter(None, found.devices.values()), "none applies")
        raise AssertionError(f"{name} is incomplete: no case was checked: {reason}")
    if any(f.status == INCOMPLETE for f in findings) or not any(f.cases for f in findings):
        raise AssertionError(f"{name} is {verdict_text(findings)}")
    return checks
