"""One case from start to finish: verify each backend, time those that are right, verify again."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from normbench import bias
from normbench.checking.trial import Trial, judge_outcomes
from normbench.config import Settings
from normbench.corpus import Case
from normbench.grading import GRADES
from normbench.inputs import Inputs
from normbench.timing import shortcuts
from normbench.timing.measurement import Entry
from normbench.timing.rounds import alternate
from normbench.values import generator
from normbench.worker.copy_limit import COPY, copy_inputs
from normbench.worker.messages import Failure, Outcome
from normbench.worker.process import Worker
from normbench.worker.stopwatch import Method
from normbench.workloads import Workload


class Race:
    def __init__(self, workers: Mapping[str, Worker], workload: Workload, method: Method) -> None:
        self.workers, self.workload, self.method = workers, workload, method
        self.entries = {name: Entry("ok") for name in workers}

    def run(
        self, calls: Sequence[Inputs], baselines: Sequence[str], settings: Settings
    ) -> dict[str, Entry]:
        case = Case("timed", str(self.workload), tuple(calls))
        self._verify(case)
        if self._running():
            self._ask(COPY, "open", [copy_inputs(self.workload.bytes_moved)], self.method)
            self._time(baselines, settings)
            self._verify_again(case)
        for worker in self.workers.values():
            with contextlib.suppress(Failure):
                worker.forget()
        return self.entries

    def _running(self) -> list[str]:
        return [name for name, e in self.entries.items() if e.status == "ok" and name != COPY]

    def _ask(self, name: str, request: str, *arguments: Any) -> Any:
        """The reply, or None if the backend fails or has failed."""
        if self.entries[name].status != "ok":
            return None
        try:
            return self.workers[name].ask(request, *arguments)
        except Failure as failure:
            self.entries[name] = Entry(failure.status, failure.detail)
            return None

    def _update(self, name: str, **changes: Any) -> None:
        self.entries[name] = replace(self.entries[name], **changes)

    def _verify(self, case: Case) -> None:
        outcomes = {}
        for name in self._running():
            self._ask(name, "open", case.steps, self.method)
        for name in self._running():
            if opening := self._ask(name, "first"):
                outcomes[name] = opening.outcome
                self._update(name, first_call_seconds=opening.seconds)
        for name, trial in judge_outcomes(case, outcomes)[0].items():
            self._grade(name, trial, "")
            if trial.status == "ok" and self.workload.input == "normal":
                found = map(bias.measure, case.steps, outcomes[name].results)
                if leaning := next(filter(None, found), None):
                    self.entries[name] = self.entries[name].biased(leaning.steps, str(leaning))

    def _grade(self, name: str, trial: Trial, when: str) -> None:
        entry, verdict = self.entries[name], trial.verdict
        units = max(verdict.units, entry.units or 0.0)
        if trial.status != "ok":
            detail = when + trial.detail
            self.entries[name] = Entry(
                trial.status, detail, trial.grade, units, reason=trial.reason
            )
        elif entry.status == "ok":
            self._update(name, units=units)
            if not entry.grade or GRADES.index(trial.grade) > GRADES.index(entry.grade):
                self._update(name, grade=trial.grade, detail=trial.detail if trial.reason else "")
                self._update(name, reason=trial.reason, relative_error=verdict.relative_error)

    def _disqualify(self, name: str, reason: str, detail: str) -> None:
        entry = self.entries[name]
        if detail and entry.status == "ok":
            self.entries[name] = Entry("wrong", detail, "wrong", entry.units, reason=reason)

    def _time(self, baselines: Sequence[str], settings: Settings) -> None:
        names, rng = [*self._running(), COPY], generator(settings.seed, "order")
        samples = alternate(
            lambda name: self._ask(name, "round"),
            names,
            baselines,
            rng,
            settings.budget,
            settings.precision,
        )
        for name, seconds in samples.items():
            self._update(name, seconds=[float(f"{each:.5g}") for each in seconds])

    def _verify_again(self, case: Case) -> None:
        for name in self._running():
            if closing := self._ask(name, "close"):
                self._update(name, extra_bytes=closing.extra_bytes)
                outcomes = {w: Outcome(results) for w, results in closing.suspects.items()}
                for when, trial in judge_outcomes(case, outcomes)[0].items():
                    self._grade(name, trial, f"{when}, ")
                if closing.changed:
                    detail = f"while it was timed, it wrote to the memory of {closing.changed}"
                    self._disqualify(name, "inputs-intact", detail)
            self._disqualify(
                name, "cached", shortcuts.cached(partial(self._ask, name, "new_against_known"))
            )
        for name in self._running():
            times = self.entries[name].seconds, self.entries[COPY].seconds
            self._disqualify(name, "too-fast", shortcuts.unbelievable(*times, self.method.device))
