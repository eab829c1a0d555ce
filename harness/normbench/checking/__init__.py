"""Takes backends through the corpus, and sums up each kind in a Finding."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from normbench import corpus, reproducers
from normbench.checking import properties, shrinking
from normbench.checking.diagnosis import likely_cause
from normbench.checking.trial import Trial, attempt
from normbench.corpus import Case, Kind
from normbench.corpus.kinds import Maker
from normbench.inputs import shape_text
from normbench.records import FAILED, Checks, Difference, Finding, Property, Subject
from normbench.worker.messages import Description, Failure
from normbench.worker.process import Worker
from normops.ops import OPS, Op

_PATIENCE = 6
"""How many times a backend's process may die before it is given up. A hang counts for half."""
_SHRINK_ATTEMPTS = 60
_SHRINK_ELEMENTS = 10**7
"""A large case gets fewer attempts: as many as fit in this."""


@dataclass(frozen=True)
class Syllabus:
    """What to check."""

    subjects: Sequence[tuple[str, str, str, str]]
    """Device, operation, direction and dtype."""
    kinds: Sequence[Kind]
    eps: float = 1e-5
    seed: int = 0
    strict: bool = False
    properties: bool = False

    def __len__(self) -> int:
        return len(self.subjects) * len(self.kinds)


@dataclass
class _Tally:
    """One backend's cases of one kind."""

    worst: tuple[Case, Trial] | None = None
    graded: int = 0
    units: float = 0.0

    def add(self, case: Case, trial: Trial) -> None:
        self.graded += bool(trial.grade)
        self.units = max(self.units, trial.verdict.units)
        # The first failure stands: a kind's plainest cases come first.
        known = self.worst[1] if self.worst else None
        if known is None or (known.status not in FAILED and trial.rank > known.rank):
            self.worst = case, trial


@dataclass
class Examiner:
    workers: Mapping[str, Worker]
    described: Mapping[str, Description]
    syllabus: Syllabus
    reproduce: bool = True
    files: dict[str, bytes] = field(default_factory=dict)
    """The reproducers, by their path in the run's folder."""
    _deaths: Counter[str] = field(default_factory=Counter)
    _apart: dict[tuple[Subject, str], tuple[float, float]] = field(default_factory=dict)
    _failures: dict[Finding, tuple[Case, Trial]] = field(default_factory=dict)

    def run(self, advance: Callable[[str], None] = lambda text: None) -> Checks:
        syllabus, findings = self.syllabus, list[Finding]()
        for kind, subject in itertools.product(syllabus.kinds, syllabus.subjects):
            advance(kind.name)
            findings += self._examine(kind, *subject)
        for finding in headlines(findings) if self.reproduce else ():
            findings[findings.index(finding)] = self._with_reproducer(finding)
        sound = [f for f in findings if syllabus.properties and f.kind == "ordinary" and f.cases]
        differences = [
            Difference(**asdict(subject), other=other, ordinary_units=plain, core_units=core)
            for (subject, other), (plain, core) in self._apart.items()
        ]
        return Checks(findings, [p for f in sound for p in self._properties(f)], differences)

    def _examine(self, kind: Kind, device: str, *what: str) -> Iterable[Finding]:
        (name, direction, dtype), syllabus = what, self.syllabus
        op = OPS[name, direction]
        tallies = {label: _Tally() for label, d in self.described.items() if d.runs_on(device)}
        excused = {label: self._excuse(label, op, dtype) for label in tallies}
        active = {label: self.workers[label] for label in tallies if not excused[label]}
        applies = False
        for case in corpus.cases(kind, op, dtype, syllabus.eps, syllabus.seed, device):
            applies = True
            if not active:
                break
            trials, apart = attempt(case, active, device, pairwise=kind.core)
            for label, trial in trials.items():
                tallies[label].add(case, trial)
                if trial.fatal and trial.status in FAILED:
                    self._deaths[label] += _PATIENCE // 2 if trial.status == "timeout" else 1
                    del active[label]
            for (label, other), units in apart.items():
                key = Subject(label, device, *what), other
                plain, core = self._apart.get(key, (0.0, 0.0))
                self._apart[key] = max(plain, units * (kind.name == "ordinary")), max(core, units)
        for label, tally in tallies.items() if applies else ():
            status, detail = excused[label] or ("ok", "")
            base = Finding(label, device, *(name, direction, dtype), kind.name, kind.tier, status)
            yield self._concluded(base, tally) if tally.worst else replace(base, detail=detail)

    def _excuse(self, label: str, op: Op, dtype: str) -> tuple[str, str] | None:
        if not self.described[label].takes(op, dtype):
            return "unsupported", f"does not take {op.name} {op.direction} in {dtype}"
        if self._deaths[label] >= _PATIENCE:
            return "skipped", "it has hung or died too often"
        return None

    def _concluded(self, base: Finding, tally: _Tally) -> Finding:
        assert tally.worst
        (case, trial), tight = tally.worst, self.described[base.backend].tight
        units = tally.units if trial.grade else None
        finding = replace(base, status=trial.status, grade=trial.grade, error_units=units)
        finding = replace(finding, cases=tally.graded, case=str(case), detail=trial.detail)
        if not trial.falls_short(tight):
            return finding
        cause = likely_cause(base.kind, trial)
        if trial.status == "ok":
            cause = f"It promises the grade tight, and is only stable. {cause}"
        fails = base.tier == "core" or self.syllabus.strict or tight
        finding = replace(finding, fails=fails, cause=cause)
        self._failures[finding] = case, replace(trial, evidence=None)
        return finding

    def _with_reproducer(self, finding: Finding) -> Finding:
        (case, trial), label = self._failures[finding], finding.backend
        worker, tight = self.workers[label], self.described[label].tight

        def fails(candidate: Case, afresh: bool = False) -> bool:
            if afresh:
                worker.stop()
            again = attempt(candidate, {label: worker}, finding.device)[0][label]
            return again.falls_short(tight) and (again.status, again.symptom) == (
                trial.status,
                trial.symptom,
            )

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
        return replace(finding, reproducer=path, reproducer_shape=shape_text(case.steps[0].x.shape))

    def _properties(self, f: Finding) -> Iterable[Property]:
        op, syllabus = OPS[f.op, f.direction], self.syllabus
        make = Maker("properties", op, f.dtype, syllabus.eps, syllabus.seed, f.device)
        with contextlib.suppress(Failure):  # The kinds have told why.
            if f.status == "ok" and self._deaths[f.backend] < _PATIENCE:
                observed = properties.observe(self.workers[f.backend], make)
                yield Property(f.backend, f.device, f.op, f.direction, f.dtype, *observed)


def headlines(findings: Sequence[Finding]) -> list[Finding]:
    """One failure for each backend, operation and kind, in float32 if it fails there.

    A backend that fails on ordinary input fails nearly every kind, for that one reason.
    What does not fail the command is told once for all operations.
    """
    failures = [finding for finding in findings if finding.cause]
    hopeless = {(*_who(f), f.dtype) for f in failures if f.kind == "ordinary"}
    chosen: dict[tuple[str, ...], Finding] = {}
    for f in failures:
        if f.kind == "ordinary" or (*_who(f), f.dtype) not in hopeless:
            key = (*_who(f), f.kind) if f.fails else (f.backend, f.device, f.kind)
            if key not in chosen or f.dtype == "float32" != chosen[key].dtype:
                chosen[key] = f
    return list(chosen.values())


def _who(f: Finding) -> tuple[str, ...]:
    return f.backend, f.device, f.op, f.direction
