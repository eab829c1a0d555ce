"""environment.json: what was run, where, and with which versions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from normbench.config.settings import Settings
from normbench.errors import UsageError
from normbench.machine import Machine
from normbench.store import typed

FORMAT_VERSION = 2
FILE = "environment.json"


class BackendRecord(BaseModel):
    source_hash: str
    versions: dict[str, str]
    unavailable: dict[str, str] = {}
    """Why it cannot run, by device."""


class HostRecord(BaseModel):
    machine: Machine
    backends: dict[str, BackendRecord]
    broken: dict[str, str] = {}
    """Why each of the other backends did not load."""

    def facts(self) -> dict[str, str]:
        """Its hardware, libraries and source hashes, to show and to compare."""
        machine = self.machine.model_dump(exclude_defaults=True)
        listed = {f"gpu {fact}": value for fact, value in machine.pop("gpu", {}).items()}
        for backend in self.backends.values():
            listed |= {f"{name} version": version for name, version in backend.versions.items()}
        listed |= {f"{label} source": own.source_hash for label, own in self.backends.items()}
        return {fact: str(value) for fact, value in (machine | listed).items()}


class _Versioned(BaseModel):
    format_version: int


class Environment(_Versioned):
    normbench: str = ""
    command: str
    started: str = ""
    seed: int = 0
    config: Settings
    input_hash: str = ""
    cases: int = 0
    """How many a run is to time. Format 1 does not say."""
    hosts: dict[str, HostRecord]

    def common_facts(self) -> dict[str, str]:
        """The settings that bear on every result."""
        listed = self.model_dump(include={"normbench", "seed", "input_hash"})
        listed |= self.config.model_dump(include={"eps", "budget", "precision", "against"})
        return {name: str(value) for name, value in listed.items() if value != ""}

    def facts(self) -> dict[str, str]:
        """Every fact, with all the values that it has on the hosts."""
        values = {"host": set(self.hosts)}
        for fact, value in (item for host in self.hosts.values() for item in host.facts().items()):
            values.setdefault(fact, set()).add(value)
        return {fact: ", ".join(sorted(own)) for fact, own in values.items()} | self.common_facts()

    def require_same(self, new: Environment) -> None:
        """Refuse to add to this run what would not compare with the rest. A cluster may shrink."""

        def essence(found: Environment) -> dict[str, Any]:
            hosts = {name: found.hosts[name].model_dump(exclude={"broken"}) for name in new.hosts}
            config = found.config.model_dump(mode="json", exclude={"timeout"})
            return {"config": config, "input file": found.input_hash, "hosts": hosts}

        if self.format_version == 1:
            raise UsageError("cannot resume a run of format 1, which was timed on other terms")
        if strangers := [name for name in new.hosts if name not in self.hosts]:
            began = ", ".join(self.hosts)
            raise UsageError(
                f"cannot resume on {strangers[0]}: the run began on the machine {began}"
            )
        for place, before, now in differences(essence(self), essence(new)):
            raise UsageError(f"cannot resume: {place} has changed from {before!r} to {now!r}")


def read(folder: Path) -> Environment:
    path = folder / FILE
    if not path.exists():
        raise UsageError(f"{folder} is not a run's folder: it has no {FILE}")
    if (version := typed.read(_Versioned, path).format_version) > FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {version}, and this normbench reads "
            f"up to {FORMAT_VERSION}; upgrade it"
        )
    return typed.read(Environment, path)


def differences(old: Any, new: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, Any, Any]]:
    """Where two records differ: the path of keys, and both values. An absent one is None."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in dict.fromkeys([*old, *new]):
            yield from differences(old.get(key), new.get(key), (*place, key))
    elif old != new:
        yield ".".join(place), old, new
