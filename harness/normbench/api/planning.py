"""Fills in what the settings leave open, now that the backends are known. Pure functions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from normbench.cases import corpus
from normbench.cases.input_files import InputFile
from normbench.cases.inputs import for_kernel
from normbench.cases.workloads import Workload, has_direction, passes
from normbench.checking.checker import CheckPlan
from normbench.checking.coverage import Named
from normbench.config.settings import MODES, Axes, Settings
from normbench.errors import UsageError
from normbench.hosts.host import Inventory, Task
from normbench.records.results import FAILED, Finding
from normbench.records.summary import bears_on
from normbench.records.tuned_names import untuned
from normbench.timing.measurement import Entry
from normbench.workers.messages import Description
from normbench.workers.pool import labelled
from normbench.workers.spelling import is_built_in
from normops.arrays import DTYPES
from normops.operations import DIRECTIONS, find

_PREFERRED_BASELINES = ("torch", "numpy")


def require(named: Sequence[str], settings: Settings, inventories: Sequence[Inventory]) -> None:
    """Refuse a backend that is unknown, or that is `named` and cannot run; likewise a device."""
    devices = [device for block in settings.blocks for device in block.devices]
    for label, spec in labelled([*settings.backends, *settings.baseline]).items():
        failures = [s.broken[label] for s in inventories if label in s.broken]
        if len(failures) == len(inventories) and failures[0].status == "unknown":
            raise UsageError(failures[0].detail)
        found = [s.described[label].devices for s in inventories if label in s.described]
        reasons = [why for each in found for d, why in each.items() if not devices or d in devices]
        if (spec in named or untuned(spec) in named) and found and all(reasons):
            reason = reasons[0] if reasons else f"it runs on {', '.join(found[0])} only"
            raise UsageError(f"{label} cannot run here: {reason}")
    for device in devices:
        if not any(inventory.has(device) or inventory.broken for inventory in inventories):
            reasons = [
                f"{n}: {d.devices[device]}"
                for n, d in inventories[0].described.items()
                if device in d.devices
            ]
            raise UsageError("; ".join([f"no backend can run on {device}", *reasons]))


def blocks(
    settings: Settings,
    inventories: Sequence[Inventory],
    given: Mapping[str, InputFile],
    timing: bool,
) -> list[Axes]:
    """The settings' blocks, with every axis but `modes` filled. Each file has its own."""
    named = [d for s in inventories for d in s.described.values()] if settings.backends else []

    def usual(default: str, declared: Sequence[Sequence[str]]) -> tuple[str, ...]:
        """The default, and something for each named backend that does not take it."""
        found = [default if default in each or not each else each[0] for each in declared]
        return tuple(dict.fromkeys(found or [default]))

    picky = [d for d in named if not d.tight] or named  # The project's own take everything.
    single = [d.ops for d in named if len(d.ops) == 1]  # Any others are there to compare with.
    # The author of a function on tensors is the author of its backward too.
    with_backward = not timing and any(d.backward_by_autograd for d in named)
    defaults = Axes(
        ops=usual("layer_norm", single or [d.ops for d in picky]),
        directions=DIRECTIONS if with_backward else usual("forward", [d.directions for d in picky]),
        dtypes=usual("float32", [d.dtypes for d in picky]) if timing else tuple(DTYPES),
        layouts=("contiguous",),
        inputs=("normal",),
        devices=tuple(d for d in MODES if any(s.has(d) for s in inventories)) or ("cpu",),
        threads=(min(256, *(inventory.machine.cores for inventory in inventories)),),
    )
    if not given:
        return [in_their_forms(block.over(defaults), named) for block in settings.blocks]
    return [
        block if file.replay else in_their_forms(block, named)
        for file in given.values()
        for block in _blocks_of(file, settings, defaults, timing)
    ]


def in_their_forms(block: Axes, named: Sequence[Description]) -> Axes:
    """A plain name also stands for the one form of that operation in which a backend takes it."""
    ops = []
    for op in block.ops:
        forms = [form for d in named for form in d.forms_for(op)]
        wanted = not forms or any(len(d.ops) == 1 and d.knows(find(op)) for d in named)
        ops += [op] * wanted + forms
    return block.model_copy(update={"ops": tuple(dict.fromkeys(ops))})


def is_quick_loop(settings: Settings) -> bool:
    """Whether one kernel is held against ours on one shape, with no word on how closely."""
    careful = {"budget", "precision", "against", "kinds"} & settings.model_fields_set
    named = {*settings.backends, *settings.baseline}
    own = [spec for spec in named if not is_built_in(spec)]
    lone = len(own) == len(settings.shapes) == 1 and not settings.sweep
    return lone and named == {*own, "numba"} and not careful


def with_fixed_eps(settings: Settings, inventories: Sequence[Inventory]) -> Settings:
    """If no eps was asked for, and the backends that have a fixed one agree, all are given it."""
    fixed = {d.limits.eps for each in inventories for d in each.described.values()} - {None}
    if len(fixed) != 1 or "eps" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"eps": fixed.pop()})


def _blocks_of(file: InputFile, settings: Settings, defaults: Axes, timing: bool) -> list[Axes]:
    x, fixed = file.arrays["x"], {}
    defaults = defaults.model_copy(update={"dtypes": (file.dtype,)})
    if file.replay:
        name, direction = file.replay.steps[0].operation
        defaults = defaults.model_copy(update={"ops": (name,), "directions": (direction,)})
        fixed = {} if timing else {n: getattr(defaults, n) for n in ("ops", "directions", "dtypes")}
    if timing and not x.size:
        raise UsageError(f"{file.name} holds no values to time")
    shape = for_kernel(file.replay.steps[0].op, x.shape) if file.replay else x.shape
    own = {"shapes": {"": shape}, "inputs": (file.name,), **fixed}
    filled = [block.over(defaults).model_copy(update=own) for block in settings.blocks]
    for _, op, direction, dtype in subjects(filled):
        file.require_fit(find(op, direction), dtype)
    used = {name for _, op, _, _ in subjects(filled) for name in find(op).inputs}
    for name in {"gate", "scale", "shift"} & file.arrays.keys() - used:
        raise UsageError(f"{file.name} holds {name}; name an operation that takes it with --op")
    return filled


def subjects(filled: Iterable[Axes]) -> list[tuple[str, str, str, str]]:
    found = [
        (device, op, direction, dtype)
        for b in filled
        for device, op, way, dtype in itertools.product(b.devices, b.ops, b.directions, b.dtypes)
        for direction in passes(way)
        if has_direction(op, direction)
    ]
    if not found:
        raise UsageError("a quantized result has no backward; use --direction forward")
    return list(dict.fromkeys(found))


def before_timing(settings: Settings, filled: Sequence[Axes]) -> CheckPlan:
    """What `run` checks."""
    thorough = settings.against or settings.params
    kinds = corpus.select(("core" if thorough else "examples", *settings.kinds))
    return CheckPlan(subjects(filled), kinds, settings.eps, settings.seed, settings.strict)


def checks(
    settings: Settings, filled: Sequence[Axes], given: Mapping[str, InputFile], named: Named
) -> CheckPlan:
    """What `check` checks."""
    files = [
        file.kind({s[1:] for s in subjects(b for b in filled if name in b.inputs)}, len(given) > 1)
        for name, file in given.items()
    ]
    return CheckPlan(
        subjects(filled),
        files or corpus.select(settings.kinds),
        settings.eps,
        settings.seed,
        settings.strict,
        properties=not given,
        named=replace(named, files=[kind.name for kind in files]),
    )


def tasks(
    settings: Settings,
    workloads: Sequence[Workload],
    inventories: Sequence[Inventory],
    findings: Sequence[Finding],
) -> list[Task]:
    examples = [f for f in findings if f.kind == "examples" and f.status in (*FAILED, "skipped")]
    biased = [f for f in findings if f.reason == "bias"]
    return [
        Task(
            workload,
            _baselines(settings, inventories, workload),
            _spoilt_by_tuning(findings, workload) | _barred(examples, workload),
            {f.backend: (f.bias, f.detail) for f in biased if f.bias and bears_on(f, workload)},
        )
        for workload in workloads
    ]


def _baselines(
    settings: Settings, inventories: Sequence[Inventory], workload: Workload
) -> tuple[str, ...]:
    if settings.baseline:
        labels = labelled([*settings.backends, *settings.baseline])
        return tuple(label for label, spec in labels.items() if spec in settings.baseline)
    able = [
        label
        for inventory in inventories
        for label, d in inventory.described.items()
        if d.runs_on(workload.device) and (d.writes_out or workload.mode != "out")
        if not d.interpreted
    ]
    able.sort(key=lambda label: untuned(label) != label)
    earlier = settings.earlier_names(able).values()
    return tuple([label for label in (*earlier, *_PREFERRED_BASELINES, *able) if label in able][:1])


def _spoilt_by_tuning(findings: Sequence[Finding], workload: Workload) -> dict[str, Entry]:
    """The choices of parameters that fail a kind which another choice passes."""
    own = [f for f in findings if bears_on(f, workload) and untuned(f.backend) != f.backend]
    passed = {(untuned(f.backend), f.direction, f.kind) for f in own if f.status == "ok"}
    return {
        f.backend: Entry(
            f.status, f"on {f.kind}, {f.detail}", f.grade, f.error_units, reason=f.reason
        )
        for f in reversed(own)
        if f.fails and f.status in FAILED and (untuned(f.backend), f.direction, f.kind) in passed
    }


def _barred(examples: Sequence[Finding], workload: Workload) -> dict[str, Entry]:
    barred = {}
    for f in examples:
        if bears_on(f, workload):
            cause = f if f.status in FAILED else next(e for e in examples if e.backend == f.backend)
            detail = f"on the documented examples, {cause.detail}"
            barred[f.backend] = Entry(cause.status, detail, f.grade, f.error_units, reason=f.reason)
    return barred
