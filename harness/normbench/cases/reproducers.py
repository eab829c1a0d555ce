"""A case in a safetensors file: the values as tensors, and all else as metadata.

Rows are along the tensors' last axis, even where the operation's label names another.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import safetensors.numpy

from normbench.cases.corpus import Case
from normbench.cases.inputs import Inputs, Placed
from normbench.records.results import Finding
from normops.arrays import Array
from normops.operations import PARAMETERS, find

METADATA_KEY = "normbench"
_VERSION = 1
_MOST_SPAN = 1 << 31


def file_name(finding: Finding, number: int) -> str:
    stem = re.sub(
        r"[^A-Za-z0-9]+", "-", f"{finding.backend.rpartition(':')[2][:40]} {finding.kind}"
    )
    return f"reproducers/{number}-{stem}.safetensors"


def dumps(case: Case) -> bytes:
    tensors: dict[str, Array] = {}
    steps = []
    for step in case.steps:
        number, operands = case.steps.index(step), {}
        for name, placed in step.operands.items():
            key = f"{name}.{number}" if number else name
            tensors[key] = placed.array.copy(order="C")
            operands[name] = {"tensor": key, "steps": placed.steps, "skew": placed.skew}
        steps.append({"operation": step.operation, "eps": step.eps, "operands": operands})
    if case.documented:
        tensors["documented"] = case.documented[0]
    description = {
        "version": _VERSION,
        **{name: getattr(case, name) for name in ("kind", "name", "graph", "repeats")},
        "tolerance": case.documented and case.documented[1],
        "steps": steps,
    }
    return bytes(safetensors.numpy.save(tensors, {METADATA_KEY: json.dumps(description)}))


def loads(tensors: Mapping[str, Array], metadata: str) -> Case:
    """Raises ValueError, LookupError or TypeError if the metadata is damaged."""
    found = json.loads(metadata)
    if found["version"] > _VERSION:
        raise ValueError(f"it has format version {found['version']}; upgrade normbench to read it")

    def place(tensor: str, steps: list[int], skew: int) -> Placed:
        values = tensors[tensor]
        if skew + sum(abs(s) * n for s, n in zip(steps, values.shape, strict=True)) > _MOST_SPAN:
            raise ValueError(f"the strides of {tensor} span more than 2^31 elements")
        return Placed.of(values, tuple(steps), skew)

    def call(operation: list[str], eps: float, operands: dict[str, Any]) -> Inputs:
        op = find(*operation)
        if not 0 <= eps < math.inf:
            raise ValueError(f"its eps is {eps}")
        needed = [name for name in op.inputs if name in operands or name not in PARAMETERS]
        return Inputs.of(op, {name: place(**operands[name]) for name in needed}, float(eps))

    if not (steps := tuple(call(**step) for step in found["steps"])):
        raise ValueError("it describes no calls")
    documented = (tensors["documented"], found["tolerance"]) if "documented" in tensors else None
    kind, name, repeats = str(found["kind"]), str(found["name"]), int(found["repeats"])
    return Case(kind, name, steps, documented, bool(found["graph"]), repeats)
