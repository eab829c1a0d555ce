"""One backend on one device, operation and dtype: runs cases in a form that it takes."""

from __future__ import annotations

import contextlib
import functools

from normbench.cases.corpus import Case
from normbench.cases.corpus.kinds import CaseMaker
from normbench.checking import fitting, properties
from normbench.checking.trial import Trial, attempt
from normbench.oracle import bias
from normbench.oracle.bias import Bias
from normbench.workers.messages import Failure
from normbench.workers.process import Worker


class Runner:
    def __init__(self, worker: Worker, make: CaseMaker) -> None:
        """`make` draws the cases that probe the backend, and that belong to no kind."""
        self.worker, self.make = worker, make
        self._takes_width = functools.cache(self._probe_width)

    def trial(self, case: Case) -> Trial:
        return attempt(case, {"": self.worker}, self.make.device)[0][""]

    def refitted(self, case: Case, declined: Trial) -> tuple[Case, Trial]:
        """The trial of the closest case that the backend takes in place of one that it declined."""
        trial = declined
        for other in fitting.alternatives(case, self._takes_width):
            if (trial := self.trial(other)).status != "unsupported":
                return other, trial
        return case, trial

    def passes(self, case: Case) -> bool:
        return self._fitted(case)[1].status == "ok"

    def _fitted(self, case: Case) -> tuple[Case, Trial]:
        trial = self.trial(case)
        return self.refitted(case, trial) if trial.status == "unsupported" else (case, trial)

    def _probe_width(self, width: int) -> bool:
        return self.trial(self.make.sized("a probe", 2, 4, width)).status != "unsupported"

    @functools.cached_property
    def biases(self) -> list[Bias | None]:
        """The rounding bias, or None, on each of a few random cases that the backend gets right."""
        found = []
        for case in properties.bias_cases(self.make):
            _, trial = self._fitted(case)
            if trial.status == "ok" and trial.evidence:
                found.append(bias.measure(*trial.evidence))
            elif trial.fatal:
                break
        return found

    @functools.cached_property
    def sum_convention(self) -> str:
        """Of a fused forward: whether it rounds the sum before it normalises it, if that shows."""
        if "residual" not in self.make.op.inputs:
            return ""
        _, trial = self._fitted(properties.sum_case(self.make))
        return (
            properties.sum_convention(*trial.evidence)
            if trial.evidence and trial.status == "ok"
            else ""
        )

    def bits(self) -> tuple[bool, bool] | None:
        """Whether it is repeatable, and whether it is batch-invariant. None if it cannot tell."""
        case = properties.batch_case(self.make)
        for other in (case, *fitting.alternatives(case, self._takes_width)):
            with contextlib.suppress(Failure):  # The kinds have told why.
                return properties.observe(self.worker, other.steps[0], self.make.device)
        return None
