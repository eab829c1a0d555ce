"""environment.json: what was run, where, and with which versions."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from pydantic import BaseModel

from normbench import __version__
from normbench.errors import UsageError
from normbench.store import typed

if TYPE_CHECKING:
    from normbench.host import Job, Survey

FORMAT_VERSION = 2
FILE = "environment.json"
Environment: TypeAlias = dict[str, Any]


class _Versioned(BaseModel):
    format_version: int


class _Backend(BaseModel):
    source_hash: str
    versions: dict[str, str]


class _Machine(BaseModel):
    gpu: dict[str, Any] = {}


class _Host(BaseModel):
    machine: _Machine
    backends: dict[str, _Backend]


class _Layout(BaseModel):
    """The parts of the file that readers rely on."""

    command: str
    config: dict[str, Any]
    hosts: dict[str, _Host]


def record(command: str, job: Job, surveys: Sequence[Survey]) -> Environment:
    hosts = {
        survey.name: {
            "machine": survey.machine,
            "backends": {
                label: {
                    "source_hash": d.source_hash,
                    "versions": d.versions,
                    "unavailable": {k: v for k, v in d.devices.items() if v},
                }
                for label, d in survey.described.items()
            },
        }
        for survey in surveys
    }
    found = {
        "format_version": FORMAT_VERSION,
        "normbench": __version__,
        "command": command,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "seed": job.settings.seed,
        "config": job.settings.stored(),
        "input_hash": " ".join(file.digest for file in job.given.values()),
        "hosts": hosts,
    }
    return dict(json.loads(json.dumps(found)))


def read(folder: Path) -> Environment:
    path = folder / FILE
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"{folder} is not a run's folder: it has no {FILE}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if (version := typed.loads(_Versioned, content, path).format_version) > FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {version}, and this normbench reads "
            f"up to {FORMAT_VERSION}; upgrade it"
        )
    typed.loads(_Layout, content, path)
    return dict(json.loads(content))


def differences(old: Any, new: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, Any, Any]]:
    """Where two records differ: the path of keys, and both values. An absent one is None."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in dict.fromkeys([*old, *new]):
            yield from differences(old.get(key), new.get(key), (*place, key))
    elif old != new:
        yield ".".join(place), old, new


def require_same(old: Environment, new: Environment) -> None:
    """Refuse to add to a run what would not compare with the rest. A cluster may have shrunk."""

    def essence(found: Environment) -> Environment:
        config = {key: value for key, value in found["config"].items() if key != "timeout"}
        hosts = {name: host for name, host in found["hosts"].items() if name in new["hosts"]}
        return {"config": config, "input file": found["input_hash"], "hosts": hosts}

    if old["format_version"] == 1:
        raise UsageError("cannot resume a run of format 1, which was timed on other terms")
    if strangers := [name for name in new["hosts"] if name not in old["hosts"]]:
        began = ", ".join(old["hosts"])
        raise UsageError(f"cannot resume on {strangers[0]}: the run began on the machine {began}")
    for place, before, now in differences(essence(old), essence(new)):
        raise UsageError(f"cannot resume: {place} has changed from {before!r} to {now!r}")
