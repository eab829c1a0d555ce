"""A run's environment as flat lists of facts, to show and to compare."""

from __future__ import annotations

from normbench.store.environment import Environment


def by_host(found: Environment) -> dict[str, dict[str, str]]:
    """Each host's hardware, libraries and source hashes."""
    hosts = {}
    for name, host in found["hosts"].items():
        machine, backends = dict(host["machine"]), host["backends"]
        gpu = {f"gpu {fact}": value for fact, value in machine.pop("gpu", {}).items()}
        libraries = {
            f"{library} version": version
            for backend in backends.values()
            for library, version in backend["versions"].items()
        }
        sources = {f"{label} source": backend["source_hash"] for label, backend in backends.items()}
        listed = {"host": name} | machine | gpu | libraries | sources
        hosts[name] = {fact: str(value) for fact, value in listed.items()}
    return hosts


def settings(found: Environment) -> dict[str, str]:
    """Those that bear on every result."""
    listed = {name: found.get(name) for name in ("normbench", "seed", "input_hash")}
    listed |= {
        name: found["config"].get(name) for name in ("eps", "budget", "precision", "against")
    }
    return {name: str(value) for name, value in listed.items() if value not in (None, "")}


def pooled(found: Environment) -> dict[str, str]:
    """Every fact, with all the values that it has on the run's hosts."""
    values: dict[str, set[str]] = {}
    for host in by_host(found).values():
        for fact, value in host.items():
            values.setdefault(fact, set()).add(value)
    return {fact: ", ".join(sorted(own)) for fact, own in values.items()} | settings(found)
