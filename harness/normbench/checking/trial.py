"""Runs one case on some backends, and judges what each of them did."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from normbench.corpus import Case
from normbench.grading import Verdict, judge_all, worse
from normbench.inputs import Inputs
from normbench.records import FAILED
from normbench.worker.messages import Failure, Outcome, Results
from normbench.worker.process import Worker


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

    @property
    def rank(self) -> tuple[bool, bool, tuple[int, float]]:
        return self.status in FAILED, self.status == "ok", self.verdict.rank

    @property
    def grade(self) -> str:
        return {"ok": self.verdict.grade, "wrong": "wrong"}.get(self.status, "")

    def falls_short(self, promised_tight: bool) -> bool:
        return self.status in FAILED or (promised_tight and self.grade == "stable")


def attempt(
    case: Case, workers: Mapping[str, Worker], device: str, pairwise: bool = False
) -> tuple[dict[str, Trial], dict[tuple[str, str], float]]:
    """Each backend's trial, and if asked how many units each two are apart."""
    outcomes, failed = {}, {}
    for name, worker in workers.items():
        try:
            if case.repeats > 1:
                outcomes[name] = worker.ask("execute_stacked", case.steps[0], device, case.repeats)
            else:
                outcomes[name] = worker.ask("execute", case.steps, device, case.graph)
        except Failure as failure:
            symptom = failure.detail.partition(":")[0]
            failed[name] = Trial(
                failure.status, Verdict(), failure.detail, symptom, None, failure.fatal
            )
    trials, apart = judge_outcomes(case, outcomes, pairwise)
    return {name: failed.get(name) or trials[name] for name in workers}, apart


def judge_outcomes(
    case: Case, outcomes: Mapping[str, Outcome], pairwise: bool = False
) -> tuple[dict[str, Trial], dict[tuple[str, str], float]]:
    trials = dict.fromkeys(outcomes, Trial())
    apart: dict[tuple[str, str], float] = {}
    for number, step in enumerate(case.steps):
        entries = {name: outcome.results[number] for name, outcome in outcomes.items()}
        verdicts, apart = judge_all(step.op, step.arrays, step.eps, entries, pairwise)
        for name, verdict in verdicts.items():
            so_far = trials[name]
            if verdict.rank > so_far.verdict.rank:
                which = f"in call {number + 1}, " if len(case.steps) > 1 else ""
                detail = which + (verdict.malformed or str(verdict.worst))
                symptom = "malformed" if verdict.malformed else "values"
                so_far = Trial("ok", so_far.verdict, detail, symptom, (step, entries[name]))
            trials[name] = replace(so_far, verdict=worse(so_far.verdict, verdict))
    return {name: _concluded(case, trials[name], outcomes[name]) for name in outcomes}, apart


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
