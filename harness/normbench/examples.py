"""The documented examples."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from importlib import resources

import numpy as np

from normops.ops import Array


@dataclass(frozen=True)
class Example:
    name: str
    x: Array
    gamma: Array
    beta: Array
    eps: float
    y: Array
    atol: float
    """For float64."""


@functools.cache
def examples() -> list[Example]:
    data = json.loads(resources.files("normbench").joinpath("examples.json").read_bytes())
    return [
        Example(
            entry["name"],
            np.array(entry["x"]),
            np.ravel(entry["gamma"]),
            np.ravel(entry["beta"]),
            data["eps"],
            np.array(entry["y"]),
            entry["atol"],
        )
        for entry in data["examples"]
    ]
