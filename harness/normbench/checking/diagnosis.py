"""Names the likely cause of a failure, from the evidence alone.

It tries the usual mistakes on the same input, and it runs the case again without the condition
that a cause would blame. What neither bears out is not said.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from normbench.cases.corpus import Case
from normbench.cases.inputs import Inputs
from normbench.checking import mistakes, step_mistakes
from normbench.checking.causes import BY_SYMPTOM, CAUSES, DECLARATIONS, STRIDES_IGNORED, Evidence
from normbench.checking.experiments import Experiments
from normbench.checking.trial import Trial
from normbench.oracle.formulas import as_rows, expect
from normbench.oracle.grading import Element
from normbench.workers.messages import Results
from normops.operations import PARAMETERS

_ABOUT_THE_FORMULA = ("examples", "ordinary")
_ABOUT_RANGE = ("accumulator", "huge")


def likely_cause(case: Case, trial: Trial, passes: Callable[[Case], bool]) -> str:
    """`passes` runs the same backend on another case."""
    op, worst = case.steps[0].op, trial.verdict.worst
    if trial.status == "timeout":
        return "It hangs, or is slower than --timeout allows."
    if trial.symptom == "out-of-bounds" and Experiments(case, None, passes).blames("layout"):
        return STRIDES_IGNORED
    if trial.symptom in BY_SYMPTOM:
        return BY_SYMPTOM[trial.symptom]
    if trial.symptom == "malformed":
        if op.has_step:
            return f"Return new arrays of the kind you were given: {', '.join(op.outputs)}."
        but = f" (gamma's for {' and '.join(op.outputs[1:])})" * (op.direction == "backward")
        return f"Return new arrays of the kind you were given, with x's shape and dtype{but}."
    experiments = Experiments(case, worst, passes)
    if not (trial.evidence and worst):
        found = _usual(case, Evidence(op, "death" if trial.fatal else "exception"), experiments)
        if not (found or trial.fatal):  # After a death, each experiment may cost a new process.
            found = experiments.summary()
            if not experiments.blames("values"):
                advice = (text for what, text in DECLARATIONS.items() if experiments.blames(what))
                found = f"{found} {next(advice, '')}".strip()
        return found or "It fails before it returns a result. --in-process shows more."
    step, results = trial.evidence
    result = results[op.outputs.index(worst.output)]
    # A wrong formula is wrong on short, ordinary rows too, unless the mistake is in eps.
    mistake = mistakes.recognise(step, result, worst)
    if mistake and (
        "eps" in mistake or not any(map(experiments.blames, ["values", "great-width"]))
    ):
        return mistake
    if op.quantized and (mistake := _quantization_mistake(step, results, worst)):
        return mistake
    statistic, overflow = mistakes.statistic_at_fault(step, result, worst)
    observed = overflow or mistakes.observe(result, worst)
    if (overflow and case.kind not in _ABOUT_RANGE) or (
        observed and case.kind in _ABOUT_THE_FORMULA
    ):
        return observed
    not_finite = not math.isfinite(worst.got - worst.expected)
    seen = Evidence(op, "", worst.output, not_finite, statistic, bool(trial.first_wrong))
    if not (usual := _usual(case, seen, experiments)):
        observed = observed or f"The row's {statistic} is wrong." * bool(statistic)
        usual = experiments.summary()
    if case.kind in _ABOUT_THE_FORMULA and np.isnan(result.astype(np.float32)).all():
        observed = f"{worst.output} is NaN throughout, as if it were never written, or added to."
    return f"{observed} {usual}".strip() or "None of the usual mistakes explains it."


def _quantization_mistake(step: Inputs, results: Results, worst: Element) -> str:
    """A wrong formula shows in the scales, even where the worst element is a code."""
    if worst.output != "q":
        return ""
    if "scale" in step.op.outputs:
        with np.errstate(all="ignore"):
            exact = next(e for e in expect(step.op, step.arrays, step.eps) if e.output == "scale")
            got = as_rows(results[1])[exact.rows]
            row = int(np.argmax(np.abs(got - exact.value) / exact.stable))
        wrong = Element("scale", (row, 0), float(got[row, 0]), float(exact.value[row, 0]))
        if wrong.expected and abs(wrong.got - wrong.expected) > exact.stable[row, 0]:
            return mistakes.recognise(step, results[1], wrong)
    return step_mistakes.of_codes(step, results)


def _usual(case: Case, seen: Evidence, experiments: Experiments) -> str:
    """The first of the kind's usual causes that the evidence bears out."""
    for cause in (cause for cause in CAUSES if case.kind in cause.kinds.split()):
        fits = cause.fits_failure in ("any", seen.crash) if seen.crash else cause.fits(seen)
        if fits and (not cause.condition or experiments.blames(cause.condition)):
            parameters = " or ".join(name for name in PARAMETERS if name in seen.op.inputs)
            return cause.text.format(output=seen.output, parameters=parameters)
    return ""
