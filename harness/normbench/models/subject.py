"""A model that is ready to run, from a function in a Python file."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from normbench.errors import UsageError
from normbench.workers import backend_file, spelling
from normbench.workers.session import failure_of

Phase: TypeAlias = Callable[[], Callable[[], Any]]
"""Prepares one run of the model, which is not timed, and returns that run."""


@dataclass
class Subject:
    model: torch.nn.Module
    phases: dict[str, Phase]
    notes: list[str] = field(default_factory=list)
    uncast: dict[str, Tensor | None] = field(default_factory=dict)
    """If it was cast to another dtype: what each phase gave before that."""

    def output(self, phase: str) -> Tensor | None:
        """Runs a phase, and gives the first floating-point tensor that the model returns."""
        with blaming(f"the model's {phase} fails"):
            returned = self.phases[phase]()()
        leaves = tree_leaves(dict(returned) if isinstance(returned, Mapping) else returned)
        found = (each for each in leaves if isinstance(each, Tensor) and each.is_floating_point())
        return next((each.clone() for each in found if not each.is_nested), None)


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """An error in the user's code becomes one line that names it and its place."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what}: {failure_of(error).detail}") from error


def from_file(path: Path, name: str, dtype: str) -> Subject:
    spelling.require_known(f"{path}:{name}", remote=False)
    with blaming(f"{path.name}:{name} fails"):
        return from_function(getattr(backend_file.run(path), name), dtype)


def from_function(function: Callable[[], Any], dtype: str) -> Subject:
    """It returns a model and its inputs: one value, a tuple of arguments or a dict of keywords."""
    with blaming("the function that makes the model fails"):
        made = function()
    if not (
        isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], torch.nn.Module)
    ):
        raise UsageError(f"the function must return (model, inputs); got {type(made).__name__}")
    model, inputs = made[0].eval(), made[1]
    subject = Subject(model, {"forward": partial(_prepared, model, inputs)})
    if not dtype:
        return subject
    uncast, kind = subject.output("forward"), getattr(torch, dtype)
    inputs = _each_tensor(inputs, lambda t: t.to(kind) if t.is_floating_point() else t)
    phases: dict[str, Phase] = {"forward": partial(_prepared, model.to(kind), inputs)}
    return Subject(model, phases, uncast={"forward": uncast})


def _each_tensor(inputs: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return tree_map_only(Tensor, change, dict(inputs) if isinstance(inputs, Mapping) else inputs)


def _prepared(model: torch.nn.Module, inputs: Any) -> Callable[[], Any]:
    """On a copy of the inputs, since a model may change them or fill a cache among them."""
    inputs = copy.deepcopy(_each_tensor(inputs, Tensor.detach))
    if isinstance(inputs, dict):
        return partial(model, **inputs)
    return partial(model, *inputs) if isinstance(inputs, tuple | list) else partial(model, inputs)
