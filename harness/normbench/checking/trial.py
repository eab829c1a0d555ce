"""Runs one case on some backends, and judges what each of them did."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from normbench.cases.corpus import Case
from normbench.cases.inputs import Inputs, for_kernel
from normbench.oracle.grading import Verdict, judge_all, percent_text, worse
from normbench.records.results import FAILED, GRADES
from normbench.workers.messages import Failure, Outcome, Results
from normbench.workers.process import Worker

_MOST_SIDE_BY_SIDE = 1 << 25


@dataclass(frozen=True)
class Trial:
    """One backend on one case."""

    status: str = "ok"
    verdict: Verdict = field(default_factory=Verdict)
    detail: str = ""
    symptom: str = ""
    """The way it failed, which a smaller case must share."""
    evidence: tuple[Inputs, Results] | None = None
    """The call with the worst element, and its results."""
    fatal: bool = False
    declared: bool = False
    """Whether the case lay outside what the backend says it takes."""
    first_wrong: int | None = None
    """The number of the first call with a wrong result, from 0."""

    @classmethod
    def of(cls, failure: Failure) -> Trial:
        # The one fault that a worker judges itself is an access outside an array.
        symptom = "out-of-bounds" if failure.status == "wrong" else failure.detail.partition(":")[0]
        found = cls(failure.status, detail=failure.detail, symptom=symptom)
        return replace(found, fatal=failure.fatal, declared=failure.declared)

    @property
    def rank(self) -> tuple[bool, bool, tuple[int, float]]:
        return self.status in FAILED, self.status == "ok", self.verdict.rank

    @property
    def grade(self) -> str:
        return {"ok": self.verdict.grade, "wrong": "wrong"}.get(self.status, "")

    @property
    def reason(self) -> str:
        """Why it has its grade, where the units do not tell."""
        if self.status == "wrong" and self.symptom != "values":
            return self.symptom
        return self.verdict.reason

    def falls_short(self, least: str) -> bool:
        """Whether it failed, or its grade is lower than `least`."""
        lower = self.status == "ok" and GRADES.index(self.grade) > GRADES.index(least)
        return self.status in FAILED or lower


def attempt(
    case: Case, workers: Mapping[str, Worker], device: str, pairwise: bool = False
) -> tuple[dict[str, Trial], dict[tuple[str, str], float]]:
    """Each backend's trial, and if asked how many units each two are apart."""
    request: tuple[Any, ...] = "execute", case.steps, device, case.graph, True
    if case.repeats > 1:
        request = "execute_stacked", case.steps[0], device, case.repeats
    replies, outcomes, failed = {}, {}, {}

    @contextlib.contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            failed[name] = Trial.of(failure)

    # The backends work side by side, unless the case is large enough to strain memory.
    together = len(workers) if math.prod(case.shape) <= _MOST_SIDE_BY_SIDE else 1
    names = list(workers)
    for start in range(0, len(names), together):
        for name in names[start : start + together]:
            with noting_failure(name):
                replies[name] = workers[name].begin(*request)
        for name in list(replies):
            with noting_failure(name):
                outcomes[name] = replies.pop(name)()
    trials, apart = judge_outcomes(case, outcomes, pairwise)
    return {name: failed.get(name) or trials[name] for name in workers}, apart


def judge_outcomes(
    case: Case, outcomes: Mapping[str, Outcome], pairwise: bool = False
) -> tuple[dict[str, Trial], dict[tuple[str, str], float]]:
    trials = dict.fromkeys(outcomes, Trial())
    apart: dict[tuple[str, str], float] = {}
    for number in range(max((len(outcome.results) for outcome in outcomes.values()), default=0)):
        step = case.steps[number if case.repeats == 1 else 0]
        entries = {n: o.results[number] for n, o in outcomes.items() if number < len(o.results)}
        verdicts, gaps = judge_all(step.op, step.arrays, step.eps, entries, pairwise, case.repeats)
        apart |= {pair: max(gap, apart.get(pair, 0.0)) for pair, gap in gaps.items()}
        for name, verdict in verdicts.items():
            so_far = trials[name]
            if verdict.grade == "wrong" and so_far.first_wrong is None:
                so_far = replace(so_far, first_wrong=number)
            if verdict.rank > so_far.verdict.rank:
                symptom = "malformed" if verdict.malformed else "values"
                so_far = replace(so_far, detail=_detail(case, number, verdict), symptom=symptom)
                so_far = replace(so_far, evidence=(step, entries[name]))
            trials[name] = replace(so_far, verdict=worse(so_far.verdict, verdict))
    return {name: _concluded(case, trials[name], outcomes[name]) for name in outcomes}, apart


def _detail(case: Case, number: int, verdict: Verdict) -> str:
    which, worst = f"in call {number + 1}, " if len(case.steps) > 1 else "", verdict.worst
    if worst is None:
        return which + verdict.malformed
    if verdict.relative_error is not None:
        return f"{which}{worst.output} is {percent_text(verdict.relative_error)} off as a whole"
    entry, *rest = worst.index
    place, middle = str(entry), case.steps[0].x.shape[0] // 2
    if case.repeats > 1 and rest and entry >= middle:
        place = f"one of {middle} to " * (entry == middle) + str(entry + case.repeats - 1)
    index = for_kernel(case.steps[0].op, (place, *map(str, rest)))
    return f"{which}{worst.output}[{', '.join(index)}] is {worst.values}"


def _concluded(case: Case, trial: Trial, outcome: Outcome) -> Trial:
    def wrong(symptom: str, detail: str) -> Trial:
        return replace(trial, status="wrong", symptom=symptom, detail=detail, evidence=None)

    if outcome.changed:
        return wrong("inputs-intact", f"the call wrote to the memory of {outcome.changed}")
    if outcome.disturbed:
        return wrong("earlier-results", "a later call changed the result of an earlier one")
    if trial.verdict.grade == "wrong":
        return replace(trial, status="wrong")
    if case.documented:
        published, tolerance = case.documented
        gap = np.abs(outcome.results[0][0] - published).max(initial=-math.inf)
        if not gap <= tolerance:
            return wrong(
                "examples", f"y is {gap:.2g} from the documented y; {tolerance:g} is allowed"
            )
    return trial
