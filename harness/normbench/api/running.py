"""The steps of `run`."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from normbench import store
from normbench.api import planning, steps
from normbench.api.arguments import as_options
from normbench.comparison.changes import against
from normbench.config import settings as config
from normbench.config import sweeps
from normbench.config.settings import Settings
from normbench.errors import UsageError
from normbench.hosts import revisions
from normbench.hosts.cluster import Cluster
from normbench.hosts.host import Host, Setup
from normbench.report import changes, markdown, progress
from normbench.store import environment
from normbench.store.environment import Environment
from normbench.store.reader import AGAINST
from normbench.store.writer import Writer, claim, latest_run
from normbench.workers.pool import labelled


def run(
    backends: Any,
    given: Mapping[str, Any],
    preset: str | None,
    out: Path | None,
    resume: bool,
    address: str | None,
) -> Path:
    """Returns the folder that it has written."""
    options, objects = as_options(backends, given)
    out = out or latest_run() if resume else out
    earlier = environment.read(out) if resume and out else None
    if earlier and earlier.command != "run":
        raise UsageError(f"{out} holds a {earlier.command}, not a run")
    settings = _settings(preset, options, earlier)
    if not settings.against and settings.fail_above is not None:
        raise UsageError("--fail-above needs a revision; add --against")
    setup = steps.set_up(settings, objects, remote=address is not None)
    settings = setup.settings
    setup = replace(setup, quick=planning.is_quick_loop(settings))
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(revisions.earlier(labelled(settings.backends), settings.against))
        setup, writer = replace(setup, earlier=old), stack.enter_context(claim("run", out, resume))
        hosts = Host(setup) if address is None else Cluster(setup, address)
        with contextlib.closing(hosts):
            named = [*options.get("backends", ()), *options.get("baseline", ())]
            planning.require(named, settings, hosts.inventories)
            setup = replace(setup, settings=planning.with_fixed_eps(settings, hosts.inventories))
            try:
                _sweep(hosts, setup, writer, earlier)
            except KeyboardInterrupt as interruption:
                again = shlex.join(["normbench", "run", "--resume", "--out", str(writer.folder)])
                if objects:
                    again = f"call run again with resume=True, out={str(writer.folder)!r}"
                interruption.add_note(f"Interrupted. To go on: {again}")
                raise
        from normbench.report import page  # Matplotlib is slow to import.

        stored = store.load(writer.folder)
        writer.replace(store.REPORT, page.page([stored]))
        if found := against(stored):
            text = markdown.render(*changes.account(found, settings.fail_above))
            writer.replace(AGAINST, f"{text}\n".encode(errors="backslashreplace"))
    return writer.folder


def _settings(
    preset: str | None, options: Mapping[str, Any], earlier: Environment | None
) -> Settings:
    if earlier and not preset:
        return earlier.config.overridden(options)
    if "shapes" in options and "input" in options:
        raise UsageError("--input has a shape of its own; leave out --shape")
    bare = not preset and bool({"shapes", "input", "sweep"} & set(options))
    settings = (Settings() if bare else config.load(preset or "quick")).overridden(options)
    if not settings.input and not all(block.shapes for block in settings.blocks):
        where = f"in {preset}: " if preset else ""
        raise UsageError(f'{where}there are no shapes to time; add shapes = ["8x512x768"]')
    return settings


def _sweep(
    hosts: Host | Cluster, setup: Setup, writer: Writer, earlier: Environment | None
) -> None:
    settings = setup.settings
    blocks = planning.blocks(settings, hosts.inventories, setup.given, timing=True)
    workloads = sweeps.expand(blocks, settings.eps)
    now = steps.environment("run", setup, hosts.inventories, len(workloads))
    if earlier:
        earlier.require_same(now)
    else:
        writer.start(now)
    finished = {measurement.workload for measurement in writer.recover()}
    plan = planning.before_timing(settings, blocks)
    checks = writer.saved_checks() or steps.run_checks(hosts, setup, plan, writer)
    left = [workload for workload in workloads if workload not in finished]
    tasks = planning.tasks(settings, left, hosts.inventories, checks.findings)
    with progress.bar("Timing", len(tasks)) as advance:
        for measurement in hosts.measure(tasks):
            writer.add(measurement)
            advance(str(measurement.workload))
