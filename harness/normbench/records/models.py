"""What `normbench model` stores beside its rows and findings: model.json."""

from __future__ import annotations

from dataclasses import dataclass, field

OWN_CODE = "own code"
"""In place of a backend's name, for the model's layers as they are."""


@dataclass(frozen=True)
class NormGroup:
    """Calls of norms that are alike, in one phase."""

    phase: str
    layer_class: str
    op: str
    shape: str
    dtype: str
    calls: int
    share: float
    """Of the whole model's time, with its own code."""
    reason: str = ""
    """Why they would not be swapped."""


@dataclass(frozen=True)
class Gain:
    """A speed-up over the model's own code, and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class WholeModel:
    """One contender in one phase."""

    phase: str
    backend: str
    median_ms: float
    gain: Gain | None
    norms_gain: Gain | None
    """Of all the norms together."""
    output_change: float | None
    """The norm of the change in the model's output over that of the output with its own code."""
    seconds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class ModelRecord:
    name: str
    notes: list[str]
    groups: list[NormGroup]
    whole: list[WholeModel]
    cast_change: dict[str, float] = field(default_factory=dict)
    """For each phase: how much `--dtype` changed the output, on the same scale."""
