"""What `normbench list` shows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console

from normbench.host import Survey
from normbench.show.style import hanging, table, text
from normops.dtypes import DTYPES
from normops.ops import DIRECTIONS, OP_NAMES


def print_backends(console: Console, survey: Survey) -> None:
    found = table("backend", "runs on", "operations", "directions", "dtypes", "by default")
    for label in survey.order:
        if d := survey.described.get(label):
            ready = ", ".join(filter(d.runs_on, d.devices))
            takes = _some(d.ops, OP_NAMES), _some(d.directions, DIRECTIONS), _some(d.dtypes, DTYPES)
            devices = text(ready, "green") if ready else text("unavailable", "yellow")
            found.add_row(text(label), devices, *map(text, takes), "yes" if d.by_default else "no")
        else:
            found.add_row(text(label), text("broken", "red"))
    console.print(found)
    console.print()
    print_absent(console, survey, ("cpu", "cuda"))


def print_absent(console: Console, survey: Survey, devices: Sequence[str]) -> None:
    """Why backends cannot run on these devices."""
    for label, failure in survey.broken.items():
        console.print(hanging(f"{label}: ", failure.detail))
    for label, description in survey.described.items():
        for device, reason in description.devices.items():
            if reason and device in devices:
                console.print(hanging(f"{label} on {device}: ", reason))


def _some(taken: Sequence[str], known: Iterable[str]) -> str:
    return "all" if set(taken) == set(known) else " ".join(taken)
