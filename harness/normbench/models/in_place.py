"""Times a model's norms between its other layers, and the whole model, in paired rounds."""

from __future__ import annotations

import contextlib
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import normops.nn
from normbench.errors import UsageError
from normbench.models.subject import Subject, blaming
from normbench.models.survey import Call, Kind, replaced_forwards, without_fused_transformers
from normbench.records.models import OWN_CODE
from normbench.records.summary import grouped
from normbench.timing.stopping import BLOCKS_IN_BUDGET, LEAST
from normops import Backend


@dataclass
class Rounds:
    """One contender's seconds in each round."""

    whole: list[float] = field(default_factory=list)
    per_call: dict[Kind, list[float]] = field(default_factory=dict)
    output: Tensor | None = None


def measure(
    subject: Subject,
    phase: str,
    calls: Sequence[Call],
    backends: Mapping[str, Backend | None],
    budget: float,
    rng: np.random.Generator,
) -> tuple[dict[str, Rounds], list[int]]:
    """The rounds of the model's own code and of each backend, and how many each block has."""
    contenders = {OWN_CODE: None, **backends}
    found, blocks = {label: Rounds() for label in contenders}, list[int]()
    on_gpu = any(call.kind.device == "cuda" for call in calls)
    clock = _synchronised if on_gpu else time.perf_counter
    # Layers that a fused transformer would skip must be called to be timed. Its whole time, like
    # that of a GPU which is made to wait at every layer, then needs a run of its own.
    apart = on_gpu or any(
        isinstance(m, torch.nn.TransformerEncoderLayer) for m in subject.model.modules()
    )

    def run(label: str, seconds: list[float] | None) -> float:
        with _installed(subject.model, calls, label, contenders[label], seconds, clock):
            with blaming(f"the model's {phase} fails with {label}"):
                work, start = subject.phases[phase](), clock()
                work()
            return clock() - start

    def take_turn(label: str) -> None:
        own, seconds = found[label], list[float]()
        with without_fused_transformers():
            whole = run(label, seconds)
        own.whole.append(run(label, None) if apart else whole)
        if len(seconds) != len(calls):
            raise UsageError(f"the model's {phase} calls other layers from one run to the next")
        for kind, pairs in grouped(zip(calls, seconds, strict=True), lambda p: p[0].kind).items():
            own.per_call.setdefault(kind, []).append(sum(each for _, each in pairs) / len(pairs))

    for label, own in found.items():
        with _installed(subject.model, calls, label, contenders[label], None, clock):
            own.output = subject.output(phase)
    with _without_collection():
        end = time.monotonic() + budget
        while len(blocks) < LEAST or (len(blocks) < BLOCKS_IN_BUDGET and time.monotonic() < end):
            gc.collect(1)
            blocks.append(0)
            deadline = time.monotonic() + budget / BLOCKS_IN_BUDGET
            while not blocks[-1] or time.monotonic() < deadline:
                order = [list(found)[index] for index in rng.permutation(len(found))]
                for label in (*order, *reversed(order)):
                    take_turn(label)
                blocks[-1] += 2
    return found, blocks


def _synchronised() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A full collection walks all of torch and transformers, and would land in one turn."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _installed(
    model: torch.nn.Module,
    calls: Sequence[Call],
    label: str,
    backend: Backend | None,
    seconds: list[float] | None,
    clock: Callable[[], float],
) -> Iterator[None]:
    """The model with one contender's kernels. Each call's time is added to `seconds`."""
    with contextlib.ExitStack() as stack:
        if backend is not None:
            stack.enter_context(without_fused_transformers())
        elif label != OWN_CODE:
            normops.nn.patch(model)
            stack.callback(normops.nn.unpatch, model)
        forwards = {}
        for layer, own in grouped(calls, lambda call: call.layer).items():
            each = [(backend and call.forwards.get(label)) or layer.forward for call in own]
            forwards[layer] = _in_turn(each, seconds, clock)
        if backend is not None or seconds is not None:
            stack.enter_context(replaced_forwards(forwards))
        yield


def _in_turn(
    forwards: Sequence[Callable[..., Any]], seconds: list[float] | None, clock: Callable[[], float]
) -> Callable[..., Any]:
    """A layer that is called several times may get other shapes, so each call has its forward."""
    waiting = itertools.cycle(forwards)

    def forward(*args: Any, **kwargs: Any) -> Any:
        own = next(waiting)
        if seconds is None:
            return own(*args, **kwargs)
        start = clock()
        result = own(*args, **kwargs)
        seconds.append(clock() - start)
        return result

    return forward
