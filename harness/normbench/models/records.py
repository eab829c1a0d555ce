"""Turns what was seen in a model into what a run stores. Pure functions."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from normbench.cases import reproducers
from normbench.cases.inputs import shape_text
from normbench.cases.workloads import Workload
from normbench.config.settings import MOST_AXES
from normbench.models.in_place import Rounds
from normbench.models.survey import Call, Kind
from normbench.records.models import OWN_CODE, Gain, NormGroup, WholeModel
from normbench.records.results import FAILED, IN_MODEL, SYSTEM, Finding
from normbench.records.summary import grouped, worst_layers
from normbench.timing.measurement import Entry, Measurement
from normbench.timing.statistics import ratio


def findings(calls: Sequence[Call]) -> tuple[list[Finding], dict[str, bytes]]:
    """Each layer's grade for each contender, and a reproducer for each contender's worst layers."""
    found, cases = [], {}
    for own in grouped(calls, lambda call: (call.name, call.kind.op, call.kind.dtype)).values():
        for label in dict.fromkeys(label for call in own for label in call.trials):
            tried = [call for call in own if label in call.trials]
            call = max(tried, key=lambda call: call.trials[label][0].rank)
            (trial, case), kind = call.trials[label], call.kind
            units = max(each.trials[label][0].verdict.units for each in tried)
            graded = sum(bool(each.trials[label][0].grade) for each in tried)
            subject = label, kind.device, kind.op, "forward", kind.dtype
            finding = Finding(*subject, call.name, "core", trial.status, trial.grade)
            finding = replace(finding, error_units=units if graded else None, cases=graded)
            finding = replace(finding, case=f"{kind.phase}, {shape_text(kind.shape)}")
            finding = replace(finding, detail=trial.detail, reason=trial.reason)
            found.append(replace(finding, fails=trial.status in FAILED))
            cases[found[-1]] = case
    files: dict[str, bytes] = {}
    for finding in worst_layers(found):
        if case := cases[finding]:
            path = reproducers.file_name(finding, len(files) + 1)
            files[path] = reproducers.dumps(case)
            saved = replace(finding, reproducer=path, reproducer_shape=case.shape_text)
            found[found.index(finding)] = saved
    return found, files


def measurements(
    host: str, threads: int, calls: Sequence[Call], rounds: Mapping[str, Rounds], blocks: list[int]
) -> Iterator[Measurement]:
    """One for each kind of call that could be swapped."""
    known = (call for call in calls if not call.kind.reason)
    for kind, own in grouped(known, lambda call: call.kind).items():
        entries = {}
        for label in dict.fromkeys([OWN_CODE, *(label for call in own for label in call.trials)]):
            trials = [call.trials[label][0] for call in own if label in call.trials]
            entry = Entry("ok")
            if trials:
                worst = max(trials, key=lambda trial: (trial.status != "ok", trial.rank))
                units = max(trial.verdict.units for trial in trials) if worst.grade else None
                detail = worst.detail * (worst.status != "ok" or bool(worst.reason))
                entry = Entry(worst.status, detail, worst.grade, units, reason=worst.reason)
            if label in rounds and (entry.status == "ok" or label == OWN_CODE):
                entry = replace(entry, status="ok", seconds=rounds[label].per_call[kind])
            elif entry.status == "ok":
                entry = replace(entry, status="skipped", detail="it fails on other layers")
            entries[label] = entry
        where = f"{kind.phase}: {kind.cls}"
        case = threads, kind.device, IN_MODEL, kind.op, "forward", "contiguous", where, kind.dtype
        workload = Workload(*case, kind.shape, kind.eps, kind.cls)
        yield Measurement(host, workload, (OWN_CODE,), entries, [], blocks, SYSTEM)


def groups(calls: Sequence[Call], own: Rounds) -> Iterator[NormGroup]:
    for kind, count in Counter(call.kind for call in calls).items():
        share = count * statistics.median(own.per_call[kind]) / statistics.median(own.whole)
        what = kind.phase, kind.cls, kind.op, shape_text(kind.shape), kind.dtype
        yield NormGroup(*what, count, share, kind.reason)


def whole_model(
    phase: str, calls: Sequence[Call], rounds: Mapping[str, Rounds], blocks: list[int]
) -> Iterator[WholeModel]:
    counts, own = Counter(call.kind for call in calls), rounds[OWN_CODE]

    def in_norms(each: Rounds) -> list[float]:
        totals = [count * np.array(each.per_call[kind]) for kind, count in counts.items()]
        return np.sum(totals, axis=0).tolist()  # type: ignore[no-any-return]

    def gain(before: Sequence[float], after: Sequence[float]) -> Gain:
        found = ratio(before, after, blocks)
        return Gain(found.value, found.low, found.high)

    for label, each in rounds.items():
        found = WholeModel(phase, label, 1e3 * statistics.median(each.whole), None, None, None)
        if label != OWN_CODE:
            found = replace(found, gain=gain(own.whole, each.whole))
            found = replace(found, norms_gain=gain(in_norms(own), in_norms(each)))
            found = replace(found, output_change=change(own.output, each.output))
        yield replace(found, seconds=[float(f"{seconds:.5g}") for seconds in each.whole])


def change(before: Tensor | None, after: Tensor | None) -> float | None:
    """The norm of the difference, over that of `before`. Masked logits do not count."""
    if before is None or after is None or before.shape != after.shape:
        return None
    kept = before.isfinite()
    before, after = before[kept].double(), after[kept].double()
    share = ((after - before).norm() / before.norm()).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return 0.0 if torch.equal(before, after) else float(share)


def config(kinds: Sequence[Kind]) -> str:
    """The shapes as a config for `normbench run`."""
    usable = [kind for kind in kinds if kind.op and len(kind.shape) <= MOST_AXES]
    lines = ["# The norms of one model. Time them with: normbench run --config FILE"]
    lines += [f"eps = {eps!r}" for eps, _ in Counter(k.eps for k in usable).most_common(1)]
    for (op, dtype), own in grouped(usable, lambda kind: (kind.op, kind.dtype)).items():
        lines += ["", "[[sweep]]", f'ops = ["{op}"]', f'dtypes = ["{dtype}"]', "[sweep.shapes]"]
        phases = {shape_text(kind.shape): kind.phase for kind in own}
        for phase, alike in grouped(phases, phases.__getitem__).items():
            for number, shape in enumerate(alike, 1):
                name = phase + f" {number}" * (len(alike) > 1)
                lines.append(f'"{name}" = "{shape}"')
    return "\n".join([*lines, ""])
