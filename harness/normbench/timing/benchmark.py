"""One case from start to finish: verify each backend, and time those that are right.

The timing comes in blocks of rounds. Each block has its own process for every backend.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from normbench.cases.corpus import Case
from normbench.cases.inputs import Inputs
from normbench.cases.values import generator
from normbench.cases.workloads import Workload
from normbench.checking.trial import Trial, judge_outcomes
from normbench.oracle import bias
from normbench.records.results import GRADES
from normbench.records.summary import grouped
from normbench.timing import shortcuts
from normbench.timing.measurement import Entry
from normbench.timing.rounds import alternate
from normbench.timing.stopping import Rule
from normbench.workers.copy_limit import COPY, copy_inputs
from normbench.workers.messages import Failure, Outcome, Round
from normbench.workers.process import Worker
from normbench.workers.timer import Method


class Benchmark:
    def __init__(
        self,
        start_workers: Callable[[Sequence[str], int], Mapping[str, Worker]],
        names: Sequence[str],
        workload: Workload,
        method: Method,
    ) -> None:
        """`start_workers` gives some backends' loaded workers for the block of a number."""
        self.start_workers, self.workload, self.method = start_workers, workload, method
        self.entries = {name: Entry("ok") for name in (*names, COPY)}
        self.blocks: list[int] = []
        """How many rounds each block had."""
        self.libraries: dict[str, dict[str, str]] = {}
        """For each backend, fingerprints of the code that it loaded."""
        self._workers: dict[str, Worker] = {}
        self._verified: dict[str, int] = {}
        """For each backend, the checksum of results that the oracle has passed."""
        self._faults: dict[str, list[float]] = {name: [] for name in self.entries}

    def run(self, calls: Sequence[Inputs], rule: Rule, fixed: Mapping[str, float | None]) -> None:
        """`fixed` has the eps of each backend that can take no other. No time depends on it."""

        @functools.cache
        def case_for(eps: float) -> Case:
            steps = (call if call.eps == eps else replace(call, eps=eps) for call in calls)
            return Case("timed", str(self.workload), tuple(steps))

        def by_case(names: Sequence[str]) -> Iterable[tuple[Case, list[str]]]:
            own = {name: eps for name, eps in fixed.items() if eps is not None}
            return grouped(names, lambda name: case_for(own.get(name, calls[0].eps))).items()

        runners, spent = self._sound(self.entries), 0.0
        while runners:
            self._workers |= self.start_workers(
                runners if self.blocks else [*runners, COPY], len(self.blocks)
            )
            for case, names in by_case(runners):
                self._open(case, names)
            if self._sound(runners):
                spent += self._time(runners, rule)
            for case, names in by_case(runners):
                self._close(case, names)
            seconds = {name: self.entries[name].seconds for name in self._sound(runners)}
            runners = rule.next_backends(seconds, self.blocks, spent)
        self._forget([COPY])
        for name in self._sound(self.entries):
            self._update(name, page_faults=statistics.median(self._faults[name]))
            times = self.entries[name].seconds, self.entries[COPY].seconds
            self._disqualify(name, "too-fast", shortcuts.unbelievable(*times, self.method.device))

    def _sound(self, names: Iterable[str]) -> list[str]:
        """Those of the backends that have not failed."""
        return [name for name in names if self.entries[name].status == "ok" and name != COPY]

    def _ask(self, name: str, request: str, *arguments: Any) -> Any:
        """The reply, or None if the backend fails or has failed."""
        if self.entries[name].status != "ok":
            return None
        try:
            return self._workers[name].ask(request, *arguments)
        except Failure as failure:
            trial = Trial.of(failure)
            self.entries[name] = Entry(trial.status, trial.detail, trial.grade, reason=trial.reason)
            return None

    def _update(self, name: str, **changes: Any) -> None:
        self.entries[name] = replace(self.entries[name], **changes)

    def _open(self, case: Case, runners: Sequence[str]) -> None:
        """Each process's first call is graded, unless it gives the bits of one that was."""
        outcomes = {}
        for name in runners:
            # Each process draws other places for its operands.
            seed = int(generator(self.method.seed, name, len(self.blocks)).integers(1 << 32))
            self._ask(name, "open", case.steps, replace(self.method, seed=seed))
            first = self._ask(name, "first", self._verified.get(name))
            if first and first.outcome:
                outcomes[name], self._verified[name] = first.outcome, first.checksum
            if first and not self.blocks:
                self._update(name, first_call_seconds=first.seconds)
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
            found = Entry(trial.status, when + trial.detail, trial.grade, units)
            self.entries[name] = replace(found, reason=trial.reason)
        elif entry.status == "ok":
            self._update(name, units=units)
            if not entry.grade or GRADES.index(trial.grade) > GRADES.index(entry.grade):
                self._update(name, grade=trial.grade, detail=trial.detail if trial.reason else "")
                self._update(name, reason=trial.reason, relative_error=verdict.relative_error)

    def _disqualify(self, name: str, reason: str, detail: str) -> None:
        entry = self.entries[name]
        if detail and entry.status == "ok":
            self.entries[name] = Entry("wrong", detail, "wrong", entry.units, reason=reason)

    def _time(self, runners: Sequence[str], rule: Rule) -> float:
        """One block. Gives what it costs of the budget: at least its share, for its processes."""
        if not self.blocks:
            self._ask(COPY, "open", [copy_inputs(self.workload.bytes_moved)], self.method)
        names = [*self._sound(runners), COPY]
        for name in names:
            self._ask(name, "prepare")
        rng = generator(self.method.seed, "order", len(self.blocks))
        seconds = rule.block_seconds

        def suffice(so_far: Mapping[str, Sequence[Round]]) -> bool:
            return rule.ends_block([[r.seconds for r in so_far[n]] for n in self._sound(so_far)])

        samples = alternate(lambda name: self._ask(name, "round"), names, rng, seconds, suffice)
        for name, rounds in samples.items():
            times = [float(f"{each.seconds:.5g}") for each in rounds]
            self._update(name, seconds=self.entries[name].seconds + times)
            self._faults[name] += [each.page_faults for each in rounds]
        self.blocks.append(max(map(len, samples.values()), default=0))
        # The workers' own clocks leave out the time in which Ctrl-Z suspends the harness.
        return max(seconds, sum(each.elapsed for rounds in samples.values() for each in rounds))

    def _close(self, case: Case, runners: Sequence[str]) -> None:
        """Grades what the rounds returned. The first process is also searched for shortcuts."""
        thoroughly = len(self.blocks) == 1
        for name in runners:
            if closing := self._ask(name, "close", thoroughly):
                if thoroughly:
                    self._update(name, extra_bytes=closing.extra_bytes)
                outcomes = {w: Outcome(results) for w, results in closing.suspects.items()}
                for when, trial in judge_outcomes(case, outcomes)[0].items():
                    self._grade(name, trial, f"{when}, ")
                if closing.changed:
                    detail = f"while it was timed, it wrote to the memory of {closing.changed}"
                    self._disqualify(name, "inputs-intact", detail)
            if thoroughly:
                self._disqualify(
                    name, "cached", shortcuts.cached(partial(self._ask, name, "new_against_known"))
                )
                self.libraries[name] = self._ask(name, "libraries") or {}
        self._forget(runners)

    def _forget(self, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(Failure):
                self._workers[name].forget()
