"""What `normbench list` shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from normbench.hosts.host import Inventory
from normbench.report.document import Block, Cell, Table, Text
from normops.arrays import DTYPES
from normops.operations import DIRECTIONS, OP_NAMES, OPTIONS

_HEADERS = ("backend", "runs on", "operations", "options", "directions", "dtypes")


def listing(inventory: Inventory) -> Iterator[Block]:
    rows: list[list[Cell | str]] = []
    for label in inventory.order:
        if d := inventory.described.get(label):
            ready = ", ".join(filter(d.runs_on, d.devices))
            devices = Cell(ready, "ready") if ready else Cell("unavailable", "warning")
            takes = (
                _some(d.ops, OP_NAMES),
                _some(d.options, OPTIONS),
                _some(d.directions, DIRECTIONS),
            )
            rows.append([label, devices, *takes, _some(d.dtypes, DTYPES)])
        else:
            rows.append([label, Cell("broken", "fails")])
    yield Table("", _HEADERS, rows)
    if on_request := [label for label, d in inventory.described.items() if not d.by_default]:
        yield Text(", ".join(on_request), label="Run only when named: ")
    yield from (Text(why.detail, label=f"{label}: ") for label, why in inventory.broken.items())
    for label, d in inventory.described.items():
        yield from (Text(why, label=f"{label} on {on}: ") for on, why in d.devices.items() if why)


def _some(taken: Sequence[str], known: Iterable[str]) -> str:
    return "all" if set(taken) == set(known) else " ".join(taken) or "none"
