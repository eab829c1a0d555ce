"""Finds what was asked for and had no case, which makes a verdict incomplete. Pure functions."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from normbench.records.results import ASKED, INCOMPLETE, Finding
from normbench.records.summary import grouped, ran
from normbench.workers.messages import Description
from normops.operations import DIRECTIONS, find


@dataclass(frozen=True)
class Named:
    """What the user named, as opposed to what a default or "all" brought in."""

    backends: Collection[str] = ()
    ops: Collection[str] = ()
    directions: Collection[str] = ()
    devices: Collection[str] = ()
    kinds: Collection[str] = ()
    files: Collection[str] = ()
    """The kinds that stand for `--input` files."""

    @classmethod
    def among(cls, options: Mapping[str, Any], backends: Collection[str]) -> Named:
        """From options as they were given, before "all" is spelt out."""
        ops, ways, devices, kinds = (
            [value for value in dict.fromkeys(options.get(key, ())) if value != "all"]
            for key in ("ops", "directions", "devices", "kinds")
        )
        ops = [find(op).label for op in ops]
        return cls(backends, ops, DIRECTIONS if "both" in ways else ways, devices, kinds)


def concluded(
    findings: Sequence[Finding], described: Mapping[str, Description], named: Named
) -> list[Finding]:
    """The findings, with one more for each named thing that a named backend had no case of."""
    # A function on tensors does not say whether it has a backward, and need not have one.
    with_backward = {
        (f.backend, f.device) for f in findings if ran(f) and f.direction == "backward"
    }
    found = [
        replace(f, status="unsupported")
        if (f.status, f.direction) == (INCOMPLETE, "backward")
        and described[f.backend].backward_by_autograd
        and (f.backend, f.device) not in with_backward
        and "backward" not in named.directions
        else f
        for f in findings
    ]
    by_backend = grouped(found, lambda finding: (finding.backend, finding.device))
    for label in (label for label in described if label in named.backends):
        for device, absence in described[label].devices.items():
            gaps = _gaps(described[label], by_backend.get((label, device), []), named)
            if absence:
                gaps = iter([(device, absence)] * (device in named.devices))
            elif (label, device) not in by_backend:
                continue
            found += [
                Finding(label, device, "", "", "", ASKED, "core", INCOMPLETE, case=what, detail=why)
                for what, why in gaps
            ]
    return found


def _gaps(
    description: Description, findings: Sequence[Finding], named: Named
) -> Iterator[tuple[str, str]]:
    """Each named thing that had no case, and why, unless its findings say so themselves."""
    ops = [form for op in named.ops for form in description.forms_for(op) or [op]]
    for column, names, taken in [
        ("op", ops, [op for op in ops if description.knows(find(op))]),
        ("direction", named.directions, description.directions),
        ("kind", named.files, named.files),
    ]:
        for name in names:
            own = [finding for finding in findings if getattr(finding, column) == name]
            if name not in taken:
                yield (
                    name,
                    f"it takes {' and '.join(description.ops if column == 'op' else taken)} only",
                )
            elif not any(ran(f) or f.status == INCOMPLETE for f in own):
                yield name, own[0].detail if own else "none of the chosen kinds applies to it"
