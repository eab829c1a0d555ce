"""The steps of `model`."""

from __future__ import annotations

import contextlib
import importlib.util
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import threadpoolctl

from normbench import machine, store
from normbench.api import steps
from normbench.api.arguments import as_options
from normbench.cases.values import generator
from normbench.config.settings import Settings
from normbench.errors import UsageError
from normbench.hosts.host import Inventory, Setup
from normbench.records.models import OWN_CODE, ModelRecord
from normbench.records.results import FAILED, Checks, Finding
from normbench.report import progress
from normbench.store import typed
from normbench.store.reader import MODEL, SHAPES
from normbench.store.writer import Writer, claim
from normbench.timing.measurement import Measurement
from normbench.workers import loading
from normbench.workers.backend_file import split
from normbench.workers.pool import labelled
from normbench.workers.session import failure_of
from normbench.workers.spelling import is_built_in
from normbench.workers.timer import NEVER_TIMED
from normops import Backend
from normops.runtime import threads

if TYPE_CHECKING:
    from normbench.models.subject import Subject

_KEYS = ("backends", "dtypes", "threads", "budget", "seed", "params")
_PATCHED = "numba", "cupy"
"""These stand for what `patch` gives."""


def model(source: Any, backends: Any, given: Mapping[str, Any], out: Path | None) -> Path:
    """Returns the folder that it has written."""
    options, objects = as_options(backends, given)
    settings = Settings().overridden(options)
    for key in (key for key in options if key not in _KEYS):
        raise UsageError(f"model takes its cases from the model, and no {key}")
    if len(settings.dtypes) > 1 or len(settings.threads) > 1:
        raise UsageError("model takes one --dtype and one --threads")
    if not importlib.util.find_spec("torch"):
        raise UsageError("model needs torch: pip install 'normbench[models]'")
    setup = steps.set_up(settings, objects, in_process=True)
    count = (settings.threads or (threads.usable_cores(),))[0]
    with claim("model", out) as writer, _in_inference(count):
        loaded, inventory = _backends(setup, count)
        subject = _subject(source, next(iter(settings.dtypes), ""), settings.seed)
        name = source if isinstance(source, str) else getattr(source, "__name__", "the model")
        _examine(name, subject, loaded, inventory, setup, count, writer)
        from normbench.report import page  # Matplotlib is slow to import.

        writer.replace(store.REPORT, page.page([store.load(writer.folder)]))
    return writer.folder


@contextlib.contextmanager
def _in_inference(count: int) -> Iterator[None]:
    """With that many threads. The caller gets its own settings back."""
    import torch

    before = torch.get_num_threads(), threads.chosen
    torch.set_num_threads(count)
    try:
        with torch.no_grad(), threadpoolctl.threadpool_limits(count):
            yield
    finally:
        torch.set_num_threads(before[0])
        threads.set_num_threads(before[1])


def _backends(setup: Setup, count: int) -> tuple[dict[str, Backend | None], Inventory]:
    """They run in this process, between the model's layers. None stands for `patch`."""
    loaded, described = dict[str, Backend | None](), {}
    for label, spec in labelled(setup.settings.backends or _PATCHED[:1]).items():
        try:
            backend, described[label] = loading.load(setup.choice(spec, spec))
        except Exception as error:
            raise UsageError(f"{label} does not load: {failure_of(error).detail}") from error
        if backend.interpreted or all(reasons := described[label].devices.values()):
            why = NEVER_TIMED if backend.interpreted else next(iter(reasons))
            raise UsageError(f"{label} cannot run in a model here: {why}")
        backend.set_threads(count)
        if not is_built_in(spec):
            backend.name = label  # Its refusals name it.
        loaded[label] = None if spec in _PATCHED else backend
    return loaded, Inventory(machine.host_name(), machine.record(), described, {}, list(described))


def _subject(source: Any, dtype: str, seed: int) -> Subject:
    from normbench.models import hugging_face, subject

    if callable(source):
        return subject.from_function(source, dtype)
    if place := split(source := str(source)):
        return subject.from_file(*place, dtype)
    if source.endswith(".py"):
        raise UsageError(f"name the function that returns the model too, as in {source}:model")
    return hugging_face.load(
        str(Path(source).expanduser()) if "~" in source else source, dtype, seed
    )


def _examine(
    name: str,
    subject: Subject,
    backends: Mapping[str, Backend | None],
    inventory: Inventory,
    setup: Setup,
    count: int,
    writer: Writer,
) -> None:
    from normbench.models import in_place, records, survey

    settings, layers = setup.settings, survey.candidates(subject.model)
    with progress.bar("Grading", len(subject.phases)) as advance:
        surveys = {}
        for phase in subject.phases if layers else ():
            surveys[phase] = survey.survey(subject, phase, layers, backends)
            advance(phase)
    if not (calls := [call for own in surveys.values() for call in own]):
        raise UsageError(
            f"{name} runs no norm layer. A norm that a forward calls as a function is not seen"
        )
    findings, files = records.findings(calls)
    findings = [_with_replay(finding, setup, writer.folder) for finding in findings]
    unfit = {f.backend for f in findings if f.status in FAILED}
    sound = {label: each for label, each in backends.items() if label not in unfit}
    record, timed = ModelRecord(name, subject.notes, [], []), list[Measurement]()
    with progress.bar("Timing", len(surveys)) as advance:
        for phase, own in (item for item in surveys.items() if item[1]):
            able = {n: b for n, b in sound.items() if any(n in call.forwards for call in own)}
            rng = generator(settings.seed, phase)
            rounds, blocks = in_place.measure(subject, phase, own, able, settings.budget, rng)
            timed += records.measurements(inventory.name, count, own, rounds, blocks)
            record.groups.extend(records.groups(own, rounds[OWN_CODE]))
            record.whole.extend(records.whole_model(phase, own, rounds, blocks))
            change = records.change(subject.uncast.get(phase), rounds[OWN_CODE].output)
            record.cast_change.update({} if change is None else {phase: change})
            advance(phase)
    writer.replace(MODEL, typed.dumps(record))
    if timed:
        writer.replace(SHAPES, records.config([call.kind for call in calls]).encode())
    writer.save_checks(Checks(findings), files)
    writer.recover()
    for measurement in timed:
        writer.add(measurement)
    writer.start(steps.environment("model", setup, [inventory], len(timed)))


def _with_replay(finding: Finding, setup: Setup, folder: Path) -> Finding:
    """The model's own code is no backend, so its row is offered to the default ones."""
    if not finding.reproducer:
        return finding
    spec = labelled(setup.settings.backends).get(finding.backend, finding.backend)
    named = finding.backend != OWN_CODE and spec not in setup.objects
    words = ["normbench", "check", *["--backend", spec] * named]
    return replace(
        finding, replay=shlex.join([*words, "--input", str(folder / finding.reproducer)])
    )
