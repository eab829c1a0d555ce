"""Fills in what the settings leave open, now that the backends are known. Pure functions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from normbench import corpus
from normbench.activations import Activations
from normbench.checking import Syllabus
from normbench.config import MODES, Axes, Settings
from normbench.errors import UsageError
from normbench.host import Survey, Task
from normbench.records import FAILED, Finding
from normbench.timing.measurement import Entry
from normbench.worker.crew import labelled
from normbench.workloads import Workload, passes
from normops.dtypes import DTYPES

_PREFERRED_BASELINES = ("torch", "numpy")


def require(named: Sequence[str], settings: Settings, surveys: Sequence[Survey]) -> None:
    """Refuse a backend that is unknown, or that is `named` and cannot run; likewise a device."""
    devices = [device for block in settings.blocks for device in block.devices]
    for label, spec in labelled([*settings.backends, *settings.baseline]).items():
        failures = [s.broken[label] for s in surveys if label in s.broken]
        if len(failures) == len(surveys) and failures[0].status == "unknown":
            raise UsageError(failures[0].detail)
        found = [s.described[label].devices for s in surveys if label in s.described]
        reasons = [why for each in found for d, why in each.items() if not devices or d in devices]
        if spec in named and found and all(reasons):
            reason = reasons[0] if reasons else f"it runs on {', '.join(found[0])} only"
            raise UsageError(f"{label} cannot run here: {reason}")
    for device in devices:
        if not any(survey.has(device) or survey.broken for survey in surveys):
            reasons = [
                f"{n}: {d.devices[device]}"
                for n, d in surveys[0].described.items()
                if device in d.devices
            ]
            raise UsageError("; ".join([f"no backend can run on {device}", *reasons]))


def blocks(
    settings: Settings, surveys: Sequence[Survey], given: Activations | None, timing: bool
) -> list[Axes]:
    """The settings' blocks, with every axis but `modes` filled."""
    named = [d for s in surveys for d in s.described.values()] if settings.backends else []

    def usual(default: str, declared: Sequence[Sequence[str]]) -> tuple[str, ...]:
        """The default, and something for each named backend that does not take it."""
        found = [default if default in each or not each else each[0] for each in declared]
        return tuple(dict.fromkeys(found or [default]))

    picky = [d for d in named if not d.tight] or named  # The project's own take everything.
    defaults = Axes(
        ops=usual("layer_norm", [d.ops for d in picky]),
        directions=usual("forward", [d.directions for d in picky]),
        dtypes=usual("float32", [d.dtypes for d in picky]) if timing else tuple(DTYPES),
        layouts=("contiguous",),
        inputs=("normal",),
        devices=tuple(d for d in MODES if any(s.has(d) for s in surveys)) or ("cpu",),
        threads=(min(256, *(survey.machine["cores"] for survey in surveys)),),
    )
    if not given:
        return [block.over(defaults) for block in settings.blocks]
    x, fixed = given.arrays["x"], {}
    defaults = defaults.model_copy(update={"dtypes": (x.dtype.name,)})
    if given.replay:
        name, direction = given.replay.steps[0].operation
        defaults = defaults.model_copy(update={"ops": (name,), "directions": (direction,)})
        fixed = {} if timing else {n: getattr(defaults, n) for n in ("ops", "directions", "dtypes")}
    if timing and not x.size:
        raise UsageError(f"{given.name} holds no values to time")
    own = {"shapes": {"": x.shape}, "inputs": (given.name,), **fixed}
    filled = [block.over(defaults).model_copy(update=own) for block in settings.blocks]
    for dtype in {dtype for block in filled for dtype in block.dtypes}:
        given.require_fit(dtype)
    return filled


def syllabus(
    settings: Settings, filled: Sequence[Axes], given: Activations | None, timing: bool
) -> Syllabus:
    subjects = [
        (device, op, direction, dtype)
        for b in filled
        for device, op, way, dtype in itertools.product(b.devices, b.ops, b.directions, b.dtypes)
        for direction in passes(way)
    ]
    if timing:
        kinds = corpus.select(("examples", *settings.kinds))
    elif given:
        kinds = [given.kind]
    else:
        kinds = corpus.select(settings.kinds)
    properties = not timing and not given
    return Syllabus(
        list(dict.fromkeys(subjects)),
        kinds,
        settings.eps,
        settings.seed,
        settings.strict,
        properties,
    )


def tasks(
    settings: Settings,
    workloads: Sequence[Workload],
    surveys: Sequence[Survey],
    findings: Sequence[Finding],
) -> list[Task]:
    examples = [f for f in findings if f.kind == "examples" and f.status in (*FAILED, "skipped")]
    return [
        Task(workload, _baselines(settings, surveys, workload), _barred(examples, workload))
        for workload in workloads
    ]


def _baselines(
    settings: Settings, surveys: Sequence[Survey], workload: Workload
) -> tuple[str, ...]:
    if settings.baseline:
        labels = labelled([*settings.backends, *settings.baseline])
        return tuple(label for label, spec in labels.items() if spec in settings.baseline)
    able = [
        label
        for survey in surveys
        for label, d in survey.described.items()
        if d.runs_on(workload.device) and (d.writes_out or workload.mode != "out")
    ]
    return tuple([label for label in (*_PREFERRED_BASELINES, *able) if label in able][:1])


def _barred(examples: Sequence[Finding], workload: Workload) -> dict[str, Entry]:
    barred = {}
    for f in examples:
        case = workload.device, workload.op, workload.dtype
        if (f.device, f.op, f.dtype) == case and f.direction in passes(workload.direction):
            cause = f if f.status in FAILED else next(e for e in examples if e.backend == f.backend)
            detail = f"on the documented examples, {cause.detail}"
            barred[f.backend] = Entry(cause.status, detail, f.grade, f.error_units)
    return barred
