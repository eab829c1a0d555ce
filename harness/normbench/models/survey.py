"""Runs a model once, finds its norms, and grades each call of one while its activations exist."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import normops.nn
from normbench.cases.corpus import Case, variants
from normbench.cases.inputs import Inputs, rows_last
from normbench.checking.trial import Trial, judge_outcomes
from normbench.models.subject import Subject
from normbench.records.models import OWN_CODE
from normbench.workers.messages import Outcome
from normbench.workers.session import failure_of
from normops import Backend
from normops.arrays import frameworks
from normops.nn import Norm, NotSwappableError
from normops.operations import PARAMETERS

_CALLED_A_NORM = re.compile("norm(?!al(?!i[sz]))", re.IGNORECASE)
"""For listing what is not swapped. Nothing is swapped because of its name."""
_MOST_AT_ONCE = 1 << 22
"""Elements that are brought to the oracle at a time."""


@dataclass(frozen=True)
class Kind:
    """Calls that are alike. They are counted and timed together."""

    phase: str
    cls: str
    op: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    eps: float
    reason: str
    """Why they would not be swapped, or nothing."""


@dataclass
class Call:
    """One call of one layer."""

    name: str
    layer: Any
    kind: Kind
    trials: dict[str, tuple[Trial, Case | None]] = field(default_factory=dict)
    """For each contender: its grade, and its worst row."""
    forwards: dict[str, Callable[..., Tensor]] = field(default_factory=dict)
    """For each backend that takes the call: what can stand in for the layer's forward."""


def candidates(model: torch.nn.Module) -> dict[str, Any]:
    """The layers that `patch` would swap, and the innermost others that are called norms."""
    before = {layer: type(layer) for layer in model.modules()}
    normops.nn.patch(model)
    swapped = {layer for layer, cls in before.items() if type(layer) is not cls}
    normops.nn.unpatch(model)

    def counts(layer: Any) -> bool:
        return layer in swapped or bool(_CALLED_A_NORM.search(type(layer).__name__))

    return {
        name or type(layer).__name__: layer
        for name, layer in model.named_modules()
        if counts(layer) and not any(counts(inner) for inner in list(layer.modules())[1:])
    }


def survey(
    subject: Subject, phase: str, layers: Mapping[str, Any], backends: Mapping[str, Backend | None]
) -> list[Call]:
    """Every call of these layers, in order. A backend of None is the kernel of `patch`."""
    calls: list[Call] = []

    def watched(name: str, layer: Any, own: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            inputs = [each for each in (*args, *kwargs.values()) if each is not None]
            x = next(iter(inputs), None)
            try:
                plain = 0 < len(args) + len(kwargs) <= 2 and len(kwargs) < 2
                if not (plain and inputs and all(isinstance(each, Tensor) for each in inputs)):
                    raise NotSwappableError("it is called with more than x and a gate")
                norm = normops.nn.recognise(layer, *inputs)
            except NotSwappableError as why:
                calls.append(Call(name, layer, _kind(phase, layer, x, None, str(why))))
                return own(*args, **kwargs)
            y = own(*args, **kwargs)
            calls.append(call := Call(name, layer, _kind(phase, layer, x, norm, "")))
            _grade(call, norm, inputs, y, backends)
            return y

        return forward

    forwards = {layer: watched(name, layer, layer.forward) for name, layer in layers.items()}
    with replaced_forwards(forwards), without_fused_transformers():
        subject.output(phase)
    return calls


def _kind(phase: str, layer: Any, x: Any, norm: Norm | None, reason: str) -> Kind:
    plain = isinstance(x, Tensor) and not x.is_nested
    shape, dtype = (tuple(x.shape), str(x.dtype).removeprefix("torch.")) if plain else ((), "")
    if norm and (ndims := norm.op.ndims) > 1:
        shape = (*shape[:-ndims], math.prod(shape[-ndims:]))
    op, device = norm.op.given(ndims=1).label if norm else "", x.device.type if plain else "cpu"
    return Kind(
        phase, type(layer).__name__, op, shape, dtype, device, norm.eps if norm else 0, reason
    )


def _grade(
    call: Call,
    norm: Norm,
    inputs: Sequence[Tensor],
    y: Tensor,
    backends: Mapping[str, Backend | None],
) -> None:
    # A result that is narrower than x has no bound in the oracle. A wider one holds no more.
    wide = functools.reduce(torch.promote_types, (each.dtype for each in inputs))
    x, *gate = (each.to(wide) for each in inputs)
    graded = y.element_size() >= x.element_size()
    results = {OWN_CODE: y.to(x.dtype)} if graded else {}
    for label, backend in backends.items():
        try:
            call.forwards[label] = norm.forward(call.layer, inputs, backend)
            given = [each.clone() for each in (x, *gate)]  # The model goes on with its own values.
            results[label] = replace(norm, dtype=x.dtype).forward(call.layer, given, backend)(
                *given
            )
            if not torch.equal(given[0].nan_to_num(), x.nan_to_num()):
                call.trials[label] = (
                    Trial("wrong", detail="it wrote to x", symptom="inputs-intact"),
                    None,
                )
        except Exception as error:
            call.trials[label] = Trial.of(failure_of(error)), None
    results = {label: result for label, result in results.items() if label not in call.trials}
    trials = call.trials | _judged(call, norm, norm.operands(call.layer, x, *gate), results)
    call.trials = {label: trials[label] for label in (OWN_CODE, *backends) if label in trials}


def _judged(
    call: Call, norm: Norm, given: Mapping[str, Tensor], results: Mapping[str, Any]
) -> dict[str, tuple[Trial, Case | None]]:
    """Each result's trial on the block of rows on which it does worst."""
    op, host = norm.op.given(ndims=1), frameworks.get("torch").to_numpy
    shape, x = call.kind.shape, given["x"]
    width = shape[op.axis or -1]

    def rows(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or tensor.shape != x.shape:
            return f"{type(tensor).__name__} of shape {tuple(getattr(tensor, 'shape', ()))}"
        return rows_last(op, host(tensor).reshape(shape)).reshape(-1, 1, width)

    gates = {"gate": rows(given["gate"])} if op.gated else {}
    parameters = {name: host(given[name]).ravel() for name in PARAMETERS if name in given}
    all_x, all_y = rows(x), {label: rows(result) for label, result in results.items()}
    found: dict[str, tuple[Trial, Case | None]] = {}
    step = max(1, _MOST_AT_ONCE // width)
    for block in (slice(start, start + step) for start in range(0, len(all_x), step)):
        own = {name: array[block] for name, array in {"x": all_x, **gates}.items()}
        case = Case("input", call.name, (Inputs.of(op, own | parameters, norm.eps),))
        outcomes = {
            label: Outcome([[y[block] if isinstance(y, np.ndarray) else y]])
            for label, y in all_y.items()
        }
        for label, trial in judge_outcomes(case, outcomes)[0].items():
            if label not in found or trial.rank > found[label][0].rank:
                worst = trial.verdict.worst
                row = variants.with_one_row(case, worst.index) if worst else None
                detail = (
                    f"y[{worst.index[-1]}] of row {block.start + worst.index[0]} is {worst.values}"
                    if worst
                    else trial.detail
                )
                found[label] = replace(trial, evidence=None, detail=detail), row
    return found


@contextlib.contextmanager
def replaced_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Each layer calls this function in place of its forward, and nothing else changes."""
    with contextlib.ExitStack() as stack:
        for layer, forward in forwards.items():
            before = {name: vars(layer).get(name) for name in ("forward", "_normbench_own")}
            stack.callback(_restore, layer, before)
            # Keeping the old one tells `recognise` that this is a wrapper, as accelerate's is.
            vars(layer).update(forward=forward, _normbench_own=layer.forward)
        yield


def _restore(layer: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        vars(layer).pop(name) if value is None else vars(layer).update({name: value})


@contextlib.contextmanager
def without_fused_transformers() -> Iterator[None]:
    """In inference, torch's TransformerEncoderLayer would run one kernel, and call no layer."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
