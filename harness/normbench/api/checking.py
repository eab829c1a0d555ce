"""The steps of `check`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from normbench.api import planning, steps
from normbench.api.arguments import as_options
from normbench.checking.coverage import Named
from normbench.config.settings import Settings
from normbench.errors import UsageError
from normbench.hosts.host import Host
from normbench.report import terminal
from normbench.report.failures import tracebacks
from normbench.store.writer import claim
from normbench.workers.pool import labelled

_FOR_TIMING = ("shapes", "sweep", "layouts", "inputs", "modes", "baseline", "against", "fail_above")


def check(backends: Any, given: Mapping[str, Any], out: Path | None, in_process: bool) -> Path:
    """Returns the folder that it has written."""
    options, objects = as_options(backends, given)
    settings = Settings().overridden(options)
    if unused := [key for key in _FOR_TIMING if key in options]:
        raise UsageError(f"check draws its own cases, and takes no {unused[0]}; run does")
    if len(settings.threads) > 1:
        raise UsageError("check takes one --threads")
    if settings.input and settings.kinds:
        raise UsageError("--input is checked in place of the kinds; leave out --kind")
    setup = steps.set_up(settings, objects, in_process)
    settings = setup.settings
    for file in setup.given.values():
        if not file.replay and not file.arrays["x"].size:
            raise UsageError(f"{file.name} holds no values to check")
    named = Named.among(options, list(labelled(settings.backends)))
    with claim("check", out) as writer, contextlib.closing(Host(setup)) as hosts:
        planning.require(settings.backends, settings, hosts.inventories)
        blocks = planning.blocks(settings, hosts.inventories, setup.given, timing=False)
        steps.run_checks(
            hosts, setup, planning.checks(settings, blocks, setup.given, named), writer
        )
        writer.start(steps.environment("check", setup, hosts.inventories))
    terminal.show(tracebacks(hosts.pool.errors), stderr=True)
    return writer.folder
