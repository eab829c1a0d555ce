"""The steps that `check` and `run` have in common."""

from __future__ import annotations

import datetime
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from normbench.api import tuning
from normbench.cases import corpus, input_files
from normbench.checking.checker import CheckPlan
from normbench.config.settings import Settings
from normbench.hosts.cluster import Cluster
from normbench.hosts.host import Host, Inventory, Setup
from normbench.records.results import FAILED, Checks, Finding
from normbench.records.tuned_names import parameters_of, untuned
from normbench.report import progress
from normbench.store.environment import FORMAT_VERSION, BackendRecord, Environment, HostRecord
from normbench.store.writer import Writer
from normbench.version import __version__
from normbench.workers import spelling
from normbench.workers.objects import Pickled
from normbench.workers.pool import labelled


def set_up(
    settings: Settings, objects: Mapping[str, Any], in_process: bool = False, remote: bool = False
) -> Setup:
    """Its settings have a backend for each combination of parameters."""
    for spec in (*settings.backends, *settings.baseline):
        if untuned(spec) not in objects:
            spelling.require_known(spec, remote)
    sent = {name: each if in_process else Pickled.of(name, each) for name, each in objects.items()}
    setup = Setup(settings, input_files.read_all(settings.input), in_process, objects=sent)
    return tuning.expanded(setup)


def environment(
    command: str, setup: Setup, hosts: Sequence[Inventory], cases: int = 0
) -> Environment:
    records = {
        host.name: HostRecord(
            machine=host.machine,
            backends={
                label: BackendRecord(
                    source_hash=d.source_hash,
                    versions=d.versions,
                    unavailable={device: why for device, why in d.devices.items() if why},
                )
                for label, d in host.described.items()
            },
            broken={label: failure.detail for label, failure in host.broken.items()},
        )
        for host in hosts
    }
    return Environment(
        format_version=FORMAT_VERSION,
        normbench=__version__,
        command=command,
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        seed=setup.settings.seed,
        config=setup.settings,
        input_hash=" ".join(file.digest for file in setup.given.values()),
        cases=cases,
        hosts=records,
    )


def run_checks(hosts: Host | Cluster, setup: Setup, plan: CheckPlan, writer: Writer) -> Checks:
    """Run the checks, and store them."""
    with progress.bar("Checking", len(plan), setup.in_process) as advance:
        checks, reproducers = hosts.check(plan, advance)
    specs = labelled([*setup.settings.backends, *setup.settings.baseline])
    blank = Finding("", "cpu", "", "", "", "loading", "core", "", cause="It could not be loaded.")
    unloadable = [
        replace(blank, backend=label, status=why.status, detail=why.detail, fails=True)
        for label, why in hosts.inventories[0].broken.items()
        if why.status in FAILED and label in specs
    ]
    findings = [  # An earlier revision's files are gone when the command ends.
        replace(f, replay=_replay(f, specs.get(f.backend, f.backend), setup, writer.folder))
        if f.cause and f.backend not in setup.earlier
        else f
        for f in checks.findings
    ]
    checks = replace(checks, findings=unloadable + findings)
    writer.save_checks(checks, reproducers)
    return checks


def _replay(f: Finding, spec: str, setup: Setup, folder: Path) -> str:
    """The command that shows a failure again; or the call, for a backend that is an object."""
    settings, given = setup.settings, dict[str, Any]()
    if f.reproducer:
        given |= {"input": str(folder / f.reproducer), "strict": f.grade == "coarse"}
        given["ops"] = settings.only_op or False
    else:
        if f.kind in corpus.KINDS:
            given["kinds"] = f.kind
        else:  # A lone file is the kind "input", and each of several has its own name.
            given["input"] = str(setup.given.get(f.kind, next(iter(setup.given.values()))).path)
        given |= {"ops": f.op, "directions": f.direction, "dtypes": f.dtype, "eps": settings.eps}
        given |= {"seed": settings.seed, "strict": f.tier != "core" or f.grade == "coarse"}
    given["devices"] = f.device != "cpu" and f.device
    given["threads"] = bool(settings.threads) and settings.threads[0]
    given["timeout"] = f.status == "timeout" and settings.timeout
    given = {key: value for key, value in given.items() if value is not False}
    if (name := untuned(spec)) in setup.objects:
        given |= {"params": parameters_of(spec)} if name != spec else {}
        return f"normbench.check({name}, {', '.join(f'{k}={v!r}' for k, v in given.items())})"
    words = ["normbench", "check", "--backend", spec]
    for key, value in given.items():
        words += [f"--{key if key == 'threads' else key.removesuffix('s')}"]
        words += [str(value)] * (value is not True)
    return shlex.join(words)
