"""Runs with made-up times, stored as the harness stores real ones."""

import itertools
import signal

import numpy as np
from typer.testing import CliRunner

from normbench.cases.workloads import Workload
from normbench.cli import app
from normbench.records.results import Checks, Finding
from normbench.store import environment
from normbench.store.writer import claim
from normbench.timing.measurement import Entry, Measurement

TINY, MEDIUM, LARGE = (1, 1, 768), (1, 128, 768), (8, 512, 768)
BLOCKS = [4] * 6
COPY = "copy"
PACES = {"mine": 2.0, "torch": 4.0, "numpy": 10.0}
"""Each backend's time on a large case, in copies."""
HOSTILE = "_<b>[red]$\\x$|*a*`b`&amp;@you\x1b[2J"


def workloads(shapes=(TINY, MEDIUM, LARGE), **axes):
    usual = {
        "threads": [2],
        "device": ["cpu"],
        "mode": ["warm"],
        "op": ["layer_norm"],
        "direction": ["forward"],
        "layout": ["contiguous"],
        "input": ["normal"],
        "dtype": ["float32"],
    }
    return [Workload(*case, 1e-5) for case in itertools.product(*(usual | axes).values(), shapes)]


def finding(backend, kind="ordinary", **changes):
    usual = {"device": "cpu", "op": "layer_norm", "direction": "forward", "dtype": "float32"}
    usual |= {"tier": "core", "status": "ok", "grade": "tight", "error_units": 1.0, "cases": 3}
    return Finding(backend=backend, kind=kind, **usual | changes)


def write_run(
    folder,
    cases=None,
    *,
    paces=PACES,
    slowed=None,
    entries=None,
    sources=None,
    versions=None,
    hosts=None,
    findings=(),
    units=1.0,
    noise=0.01,
    seed=0,
    command="run",
    allocator="reusing",
):
    """`slowed` multiplies times, by backend or COPY. `hosts` gives processors; they take turns."""
    rng, hosts, slowed = np.random.default_rng(seed), hosts or {"box": "Acme 1"}, slowed or {}

    def rounds(name, seconds):
        luck = np.repeat(rng.normal(0, 0.01, len(BLOCKS)), BLOCKS) + rng.normal(
            0, noise, sum(BLOCKS)
        )
        return (seconds * slowed.get(name, 1) * np.exp(luck)).tolist()

    backends = {
        name: {
            "source_hash": (sources or {}).get(name, "0a1b"),
            "versions": {f"lib{name}": (versions or {}).get(name, "1.0")},
        }
        for name in paces
    }
    found = {"format_version": environment.FORMAT_VERSION, "command": command, "config": {}}
    found["hosts"] = {
        name: {"machine": {"cpu": cpu, "cores": 2, "gpu": {"name": "G9"}}, "backends": backends}
        for name, cpu in hosts.items()
    }
    with claim(command, folder) as writer:
        writer.start(environment.Environment(**found))
        writer.save_checks(Checks(list(findings)), {})
        if command == "run":
            measurements = []
            for case, host in zip(cases or workloads(), itertools.cycle(hosts)):
                copy = case.bytes_moved / 1e11
                timed = {
                    name: Entry(
                        "ok", "", "tight", units, seconds=rounds(name, pace * (copy + 5e-7))
                    )
                    for name, pace in paces.items()
                }
                timed |= entries or {}
                measurements.append(
                    Measurement(
                        host, case, ("torch",), timed, rounds(COPY, copy), BLOCKS, allocator
                    )
                )
            writer.recover()
            for measurement in measurements:
                writer.add(measurement)
    return folder


def invoke(*arguments):
    """The command line in this process, at 80 columns."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        words = list(map(str, arguments))
        return CliRunner().invoke(app, words, env={"COLUMNS": "80"}, catch_exceptions=False)
    finally:
        signal.signal(signal.SIGTERM, handler)
