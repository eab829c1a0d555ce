"""Takes backends through the corpus, and sums up each kind in a Finding."""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace

from normbench.cases import corpus, reproducers
from normbench.cases.corpus import Case, Kind
from normbench.cases.corpus.kinds import CaseMaker
from normbench.checking import coverage, fitting, interpreting, keywords, shrinking
from normbench.checking.causes import BY_REASON
from normbench.checking.coverage import Named
from normbench.checking.diagnosis import likely_cause
from normbench.checking.headlines import headlines
from normbench.checking.interpreting import Allowance
from normbench.checking.runner import Runner
from normbench.checking.trial import Trial, attempt
from normbench.records.results import (
    FAILED,
    INCOMPLETE,
    NAN_ROWS,
    Checks,
    Difference,
    Finding,
    Property,
    Subject,
)
from normbench.workers.messages import Description
from normbench.workers.process import Worker
from normops.operations import Op, find

_PATIENCE = 6
"""How many times a backend's process may die before it is given up. A hang counts for half."""
_SHRINK_ATTEMPTS = 60
_SHRINK_ELEMENTS = 10**7
"""A large case gets fewer attempts: as many as fit in this."""


@dataclass(frozen=True)
class CheckPlan:
    """What to check."""

    subjects: Sequence[tuple[str, str, str, str]]
    """Device, operation, direction and dtype."""
    kinds: Sequence[Kind]
    eps: float = 1e-5
    seed: int = 0
    strict: bool = False
    properties: bool = False
    named: Named = field(default_factory=Named)

    def __len__(self) -> int:
        return len(self.subjects) * len(self.kinds)


@dataclass
class _Tally:
    """One backend's cases of one kind."""

    worst: tuple[Case, Trial] | None = None
    graded: int = 0
    declined: int = 0
    left_out: int = 0
    units: float = 0.0
    reason: str = ""
    """For those units, if they are of a wrong result."""
    nan_rows: bool = False
    missed: str = ""
    """Why a case did not run, though the backend's declaration admits it."""

    def leave_out(self, case: Case) -> None:
        self.left_out += 1
        self.worst = self.worst or (case, Trial("unsupported", detail=interpreting.TOO_LARGE))

    def add(self, case: Case, trial: Trial) -> None:
        self.graded += bool(trial.grade)
        if trial.verdict.units > self.units:
            self.units, self.reason = trial.verdict.units, trial.reason * (trial.status == "wrong")
        self.nan_rows |= trial.verdict.nan_rows
        if trial.status not in ("ok", *FAILED):
            self.declined += 1
            self.missed = self.missed or ("" if trial.declared else trial.detail or trial.status)
        # The first failure stands: a kind's plainest cases come first.
        known = self.worst[1] if self.worst else None
        if known is None or (known.status not in FAILED and trial.rank > known.rank):
            self.worst = case, trial


@dataclass
class Checker:
    workers: Mapping[str, Worker]
    described: Mapping[str, Description]
    plan: CheckPlan
    reproduce: bool = True
    files: dict[str, bytes] = field(default_factory=dict)
    """The reproducers, by their path in the run's folder."""
    _deaths: Counter[str] = field(default_factory=Counter)
    _apart: dict[tuple[Subject, str], tuple[float, float]] = field(default_factory=dict)
    _failures: dict[Finding, tuple[Case, Trial]] = field(default_factory=dict)
    _runners: dict[Subject, Runner] = field(default_factory=dict)
    _allowances: dict[str, Allowance] = field(default_factory=dict)

    def run(self, advance: Callable[[str], None] = lambda text: None) -> Checks:
        plan, findings = self.plan, list[Finding]()
        for label, d in self.described.items():
            if d.interpreted:
                taken = [d.takes(find(op, way), dtype) for _, op, way, dtype in plan.subjects]
                self._allowances[label] = Allowance(sum(taken) * len(plan.kinds))
        for kind, subject in itertools.product(plan.kinds, plan.subjects):
            advance(kind.name)
            findings += self._examine(kind, *subject)
        for finding in headlines(findings) if self.reproduce else ():
            if finding in self._failures:
                findings[findings.index(finding)] = self._with_reproducer(finding)
        sound = [f for f in findings if plan.properties and f.kind == "ordinary" and f.cases]
        differences = [
            Difference(**asdict(subject), other=other, ordinary_units=plain, core_units=core)
            for (subject, other), (plain, core) in self._apart.items()
        ]
        findings = coverage.concluded(findings, self.described, plan.named)
        properties = [p for f in sound for p in self._properties(f)]
        notes = {label: own for label, d in self.described.items() if (own := _notes(d))}
        return Checks(findings, properties, differences, notes=notes)

    def _runner(self, of: Subject) -> Runner:
        subject, plan = Subject(*astuple(of)[:5]), self.plan
        if subject not in self._runners:
            op = find(of.op, of.direction)
            make = CaseMaker("properties", op, of.dtype, plan.eps, plan.seed, of.device)
            self._runners[subject] = Runner(
                self.workers[of.backend], make, self.described[of.backend]
            )
        return self._runners[subject]

    def _examine(self, kind: Kind, device: str, *what: str) -> Iterable[Finding]:
        (name, direction, dtype), plan = what, self.plan
        op = find(name, direction)
        tallies = {
            label: _Tally()
            for label, d in self.described.items()
            if d.runs_on(device) and (not kind.form or d.takes(kind.in_form(op), dtype))
        }
        excused = {label: self._excuse(label, op, dtype) for label in tallies}
        active = {label: self.workers[label] for label in tallies if not excused[label]}
        applies = False
        for label in active.keys() & self._allowances.keys():
            self._allowances[label].begin_kind()
        for case in corpus.cases(kind, op, dtype, plan.eps, plan.seed, device):
            applies = True
            if not active:
                break
            for fitted, labels in self._fitted(case, kind, list(active), tallies).items():
                start, workers = time.monotonic(), {label: active[label] for label in labels}
                trials, apart = attempt(fitted, workers, device, pairwise=kind.core)
                for label, trial in trials.items():
                    taken, subject = fitted, Subject(label, device, *what)
                    if trial.status == "unsupported" and not kind.from_file:
                        taken, trial = self._runner(subject).refitted(fitted, trial)
                    tallies[label].add(taken, trial)
                    if label in self._allowances:
                        self._allowances[label].spend(time.monotonic() - start)
                    if trial.fatal and trial.status in FAILED:
                        self._deaths[label] += _PATIENCE // 2 if trial.status == "timeout" else 1
                        del active[label]
                for (label, other), units in apart.items():
                    key = Subject(label, device, *what), other
                    plain, core = self._apart.get(key, (0.0, 0.0))
                    plain = max(plain, units * (kind.name == "ordinary"))
                    self._apart[key] = plain, max(core, units)
        for label, tally in tallies.items() if applies else ():
            status, detail = excused[label] or ("ok", "")
            base = Finding(label, device, *(name, direction, dtype), kind.name, kind.tier, status)
            yield self._concluded(base, tally) if tally.worst else replace(base, detail=detail)

    def _fitted(
        self, case: Case, kind: Kind, labels: Sequence[str], tallies: Mapping[str, _Tally]
    ) -> dict[Case, list[str]]:
        """The case within each backend's limits. Those that get the same one share its oracle."""
        found: dict[Case, list[str]] = {}
        within = functools.cache(lambda limits: fitting.within(case, limits, kind.from_file))
        for label in labels:
            fitted, allowance = within(self.described[label].limits), self._allowances.get(label)
            if fitted and allowance and not (fitted := allowance.admitted(fitted, kind)):
                tallies[label].leave_out(case)
            if fitted:
                found.setdefault(fitted, []).append(label)
        return found

    def _excuse(self, label: str, op: Op, dtype: str) -> tuple[str, str] | None:
        if not self.described[label].takes(op, dtype):
            return "unsupported", f"does not take {op.label} {op.direction} in {dtype}"
        if self._deaths[label] >= _PATIENCE:
            return "skipped", "it has hung or died too often"
        return None

    def _least_grade(self, label: str) -> str:
        if self.described[label].tight:
            return "tight"
        return "stable" if self.plan.strict else "coarse"

    def _concluded(self, base: Finding, tally: _Tally) -> Finding:
        assert tally.worst
        (case, trial), least = tally.worst, self._least_grade(base.backend)
        finding = replace(
            base,
            status=trial.status,
            grade=trial.grade,
            error_units=tally.units if trial.grade else None,
            cases=tally.graded,
            case=str(case),
            detail=trial.detail,
            reason=trial.reason or tally.reason,
            relative_error=trial.verdict.relative_error if trial.status == "ok" else None,
            declined=tally.declined,
            left_out=tally.left_out,
        )
        if trial.status not in ("ok", *FAILED):
            due = tally.missed and (base.tier == "core" or base.kind in self.plan.named.kinds)
            return replace(finding, status=INCOMPLETE, detail=tally.missed) if due else finding
        if trial.status == "ok" and self._deaths[base.backend] < _PATIENCE:
            conventions = f"{self._runner(base).conventions} {NAN_ROWS * tally.nan_rows}"
            finding = replace(self._with_bias(finding), conventions=conventions.strip())
        if not (trial.falls_short(least) or (least == "tight" and finding.reason == "bias")):
            return finding
        if trial.status in FAILED:
            cause = likely_cause(case, trial, self._runner(base).passes)
            advice = keywords.advice(case, trial, cause, self._runner(base))
            training = base.direction == "forward" and (trial.first_wrong or 0) % 2
            if training and self.described[base.backend].pays_engine:
                advice = "In that call, unlike the first, the operands required gradients."
            cause = f"{cause} {advice}".strip()
        else:
            promise = f"It must be tight, and is only {finding.grade}." * (least == "tight")
            cause = f"{promise} {BY_REASON.get(finding.reason, '')}".strip()
        finding = replace(finding, fails=base.tier == "core" or least != "coarse", cause=cause)
        if finding.reason != "bias":  # No one case shows that.
            self._failures[finding] = case, replace(trial, evidence=None)
        return finding

    def _with_bias(self, finding: Finding) -> Finding:
        """A bias is a property of the kernel, so no kind is tight with one."""
        measured = self._runner(finding).biases
        largest = max(filter(None, measured), key=lambda bias: bias.steps, default=None)
        if largest is None:
            return replace(finding, bias=0.0) if measured else finding
        if finding.reason:
            return replace(finding, bias=largest.steps)
        finding = replace(finding, case="normal values", detail=str(largest))
        return replace(finding, grade="stable", reason="bias", bias=largest.steps)

    def _with_reproducer(self, finding: Finding) -> Finding:
        (case, trial), runner = self._failures[finding], self._runner(finding)
        least = self._least_grade(finding.backend)

        def fails(candidate: Case, afresh: bool = False) -> bool:
            if afresh:
                runner.worker.stop()
            again = runner.trial(candidate)
            alike = (again.status, again.symptom) == (trial.status, trial.symptom)
            return alike and again.falls_short(least)

        if trial.status != "timeout":
            affordable = max(4, _SHRINK_ELEMENTS // case.steps[0].operands["x"].buffer.size)
            attempts = 4 if trial.fatal else min(_SHRINK_ATTEMPTS, affordable)
            small = shrinking.shrink(case, fails, attempts)
            # What a backend remembers of other cases must not be what makes it fail.
            candidates = dict.fromkeys([small, case, shrinking.after_another_call(case)])
            found = next((c for c in candidates if fails(c, afresh=finding.fails)), None)
            if found is None:
                return replace(finding, detail=f"{finding.detail}; the case alone does not show it")
            case = found
        path = reproducers.file_name(finding, len(self.files) + 1)
        self.files[path] = reproducers.dumps(case)
        return replace(finding, reproducer=path, reproducer_shape=case.shape_text)

    def _properties(self, f: Finding) -> Iterable[Property]:
        alive = f.status == "ok" and self._deaths[f.backend] < _PATIENCE
        if alive and (observed := self._runner(f).bits()):
            yield Property(f.backend, f.device, f.op, f.direction, f.dtype, *observed)


def _notes(d: Description) -> list[str]:
    fixed = d.limits.eps is not None and not any("eps" in note for note in d.notes)
    found = [*d.notes, *[f"Its cases have its fixed eps of {d.limits.eps or 0:g}."] * fixed]
    if d.limits.max_rows:
        found.append(f"Its cases have at most {d.limits.max_rows:,} rows.")
    if d.limits.width_multiple > 1:
        found.append(f"Its cases have widths that are multiples of {d.limits.width_multiple}.")
    return found + [interpreting.NOTE] * d.interpreted
