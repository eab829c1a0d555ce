"""One backend on one device, operation and dtype: runs cases in a form that it takes."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import replace

from normbench.cases.corpus import Case
from normbench.cases.corpus.kinds import CaseMaker
from normbench.checking import fitting, interpreting, properties
from normbench.checking.trial import Trial, attempt
from normbench.oracle import bias
from normbench.oracle.bias import Bias
from normbench.workers.messages import Description, Failure
from normbench.workers.process import Worker


class Runner:
    def __init__(self, worker: Worker, make: CaseMaker, described: Description) -> None:
        """`make` draws the cases that probe the backend, and that belong to no kind."""
        self.worker, self.make, self.limits = worker, make, described.limits
        self.interpreted = described.interpreted
        if self.interpreted:
            rows = min(interpreting.ROWS_OF_A_PROBE, self.limits.max_rows or math.inf)
            self.limits = replace(self.limits, max_rows=int(rows))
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
        trial = self.trial(case := fitting.within(case, self.limits) or case)
        return self.refitted(case, trial) if trial.status == "unsupported" else (case, trial)

    def _probe_width(self, width: int) -> bool:
        return self.on_ordinary(8, width) != "unsupported"

    def on_ordinary(self, rows: int, width: int) -> str:
        """The status on normal values of that size, or on as many rows as the backend takes."""
        case = self.make.sized("a probe", *((2, 4) if rows == 8 else (1, rows)), width)
        return self.trial(
            fitting.within(case, replace(self.limits, width_multiple=1)) or case
        ).status

    @functools.cached_property
    def biases(self) -> list[Bias | None]:
        """The rounding bias, or None, on each of a few random cases that the backend gets right."""
        found = []
        for case in properties.bias_cases(self.make):
            _, trial = self._fitted(case)
            if trial.status == "ok" and trial.evidence:
                enough = math.prod(trial.evidence[0].x.shape[:-1]) >= bias.LEAST_ROWS
                found += [bias.measure(*trial.evidence)] * enough
            elif trial.fatal:
                break
        return found

    @functools.cached_property
    def conventions(self) -> str:
        """Of a forward: where it rounds, as far as that shows."""
        found = []
        for case, tell in properties.rounding_cases(self.make):
            _, trial = self._fitted(case)
            if trial.evidence and trial.status == "ok":
                found.append(tell(*trial.evidence))
        return " ".join(filter(None, found))

    def bits(self) -> tuple[bool, bool] | None:
        """Whether it is repeatable, and whether it is batch-invariant. None if it cannot tell."""
        case = properties.batch_case(self.make)
        if math.prod(case.shape[:-1]) > (self.limits.max_rows or math.inf):
            return None
        case = fitting.within(case, self.limits) or case
        for other in (case, *fitting.alternatives(case, self._takes_width)):
            with contextlib.suppress(Failure):  # The kinds have told why.
                return properties.observe(self.worker, other.steps[0], self.make.device)
        return None
