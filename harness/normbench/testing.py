"""The checks of `normbench check`, for a test suite."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace

from normbench.api import planning
from normbench.api.arguments import as_options, own_name
from normbench.cases import corpus
from normbench.checking.checker import Checker, CheckPlan
from normbench.checking.coverage import Named
from normbench.config.settings import Axes, validated
from normbench.records.results import INCOMPLETE, Checks
from normbench.report.document import Text
from normbench.report.failures import failures as explained
from normbench.report.verdicts import verdict_text
from normbench.workers.loading import Choice
from normbench.workers.messages import Failure
from normbench.workers.process import Worker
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
        backend: A function, a class, a Backend, a registered name or "path.py:name".
        ops: By default all that the backend declares; likewise directions, dtypes and devices.
            A function on torch tensors has a backward if autograd gives it one.
        kinds: Kinds of check, "core" or "extreme". By default all.
        strict: Fail on extreme kinds and on the grade `coarse` too.
        tight: Require the grade `tight` on every kind.
    """
    __tracebackhide__ = True
    axes = dict(ops=ops, directions=directions, dtypes=dtypes, devices=devices, kinds=kinds)  # noqa: C408
    given, _ = as_options((), {name: value for name, value in axes.items() if value})
    asked = validated(given | {"eps": eps, "seed": seed}, "assert_correct")
    worker = Worker(Choice(backend, asked.only_op), None)
    try:
        found = worker.describe()
    except Failure as failure:
        raise AssertionError(f"the backend does not load: {failure.detail}") from failure
    declared = {name: tuple(getattr(found, name)) for name in axes if name != "kinds"}
    block = asked.over(Axes.model_construct(**declared))  # type: ignore[arg-type]
    subjects = planning.subjects([planning.in_their_forms(block, [found])])
    name = backend if isinstance(backend, str) else own_name(backend)
    kinds_chosen, named = corpus.select(asked.kinds), Named.among(given, [name])
    plan = CheckPlan(subjects, kinds_chosen, eps, seed, strict, named=named)
    described = {name: replace(found, tight=tight or found.tight)}
    with warnings.catch_warnings(action="ignore"):  # NaN is a result here, even under -W error.
        checks = Checker({name: worker}, described, plan, reproduce=False).run()
    findings = checks.findings
    if failures := [finding for finding in findings if finding.fails]:
        lines = [f"{name} {verdict_text(failures)}"]
        for group in explained(failures):
            parts = (part for part in group.blocks if isinstance(part, Text))
            lines += [group.title, *(f"{part.label.rstrip()} {part.text}" for part in parts)]
        raise AssertionError("\n".join(lines)) from next(iter(worker.errors.values()), None)
    if not findings:
        reason = next(filter(None, found.devices.values()), "none applies")
        raise AssertionError(f"{name} is incomplete: no case was checked: {reason}")
    if any(f.status == INCOMPLETE for f in findings) or not any(f.cases for f in findings):
        raise AssertionError(f"{name} is {verdict_text(findings)}")
    return checks
