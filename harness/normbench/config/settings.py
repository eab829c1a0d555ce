"""Settings: from a preset or a user's TOML file, and from the command line."""

from __future__ import annotations

import difflib
import math
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from normbench.cases import corpus
from normbench.cases.inputs import has_axis, shape_text
from normbench.cases.values import INPUTS, LAYOUTS
from normbench.errors import UsageError
from normops.arrays import DTYPES
from normops.operations import DIRECTIONS, OP_NAMES, find
from normops.runtime.threads import MAX_THREADS

MODES = {"cpu": ("warm", "cold", "out", "system"), "cuda": ("events", "graph")}
MOST_AXES = 8
MOST_CHOICES = 128
"""Of tuning parameters. Each has processes of its own."""
_PACKAGE = Path(__file__).parents[1]
_CHECKED_RANK = 3
_PRESETS = next(p for p in (_PACKAGE / "configs", _PACKAGE.parents[1] / "configs") if p.is_dir())


def _listed(value: Any) -> Any:
    """One value stands for a list of one."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


def _unknown(value: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(value.lower(), list(known), 1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def _among(*known: str) -> AfterValidator:
    def check(values: tuple[str, ...]) -> tuple[str, ...]:
        for value in values:
            if value not in (*known, "all"):
                raise ValueError(f"{value!r} is not known; {_unknown(value, known)}")
        return known if "all" in values else values

    return AfterValidator(check)


def _operations(labels: tuple[str, ...]) -> tuple[str, ...]:
    """Each is a name, or a label such as "rms_norm:offset=1"."""
    _among(*OP_NAMES).func(tuple(label.partition(":")[0].strip() for label in labels))  # type: ignore[call-arg]
    found = [find(name) for label in labels for name in (OP_NAMES if label == "all" else [label])]
    if not all(has_axis(op, _CHECKED_RANK) for op in found):
        raise ValueError("axis must be between -3 and 2, since the hard inputs have three axes")
    return _distinct(tuple(op.label for op in found))


def _shape(value: Any) -> tuple[int, ...]:
    sizes = value
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,18}(\s*[xX\u00d7]\s*\d{1,18})*\s*", value):
        sizes = [int(size) for size in re.findall(r"\d+", value)]
    if not isinstance(sizes, list | tuple) or not all(type(n) is int and n > 0 for n in sizes):
        raise ValueError(f"{value!r} is not a shape; write positive sizes, as in '8x512x768'")
    if not 1 <= len(sizes) <= MOST_AXES:
        raise ValueError(f"a shape has 1 to {MOST_AXES} axes, not {len(sizes)}")
    return tuple(sizes)


def _named_shapes(value: Any) -> dict[str, tuple[int, ...]]:
    if isinstance(value, Mapping):
        return {name: _shape(shape) for name, shape in value.items()}
    return {shape_text(shape): shape for shape in map(_shape, _listed(value))}


def _kinds(names: tuple[str, ...]) -> tuple[str, ...]:
    corpus.select(names)
    return names


def _parameters(given: Any) -> dict[str, tuple[str, ...]]:
    """From a table, or from texts such as "block=32,64"."""
    if not isinstance(given, Mapping):
        texts, given = map(str, _listed(given)), {}
        for name, _, rest in (text.partition("=") for text in texts):
            given.setdefault(name.strip(), []).extend(rest.split(","))
    found = {}
    for name, listed in given.items():
        values = listed if isinstance(listed, range) else _listed(listed)
        found[name] = _distinct(tuple(str(value).strip() for value in values[: MOST_CHOICES + 1]))
        words = all(re.fullmatch(r"[^\s,=\[\]()<>]+", value) for value in found[name])
        if not (str(name).isidentifier() and found[name] and words):
            raise ValueError(f"{name!r} needs a name, and numbers or words, as in block=32,64,128")
    if math.prod(map(len, found.values())) > MOST_CHOICES:
        raise ValueError(f"at most {MOST_CHOICES} combinations can be timed side by side")
    return found


Names = Annotated[tuple[str, ...], BeforeValidator(_listed), AfterValidator(_distinct)]
Count = Annotated[int, Field(ge=1, le=MAX_THREADS)]


class Axes(BaseModel):
    """The cases are all combinations of these. An empty axis takes its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    shapes: Annotated[dict[str, tuple[int, ...]], BeforeValidator(_named_shapes)] = {}
    ops: Annotated[Names, AfterValidator(_operations)] = ()
    directions: Annotated[Names, _among(*DIRECTIONS, "both")] = ()
    dtypes: Annotated[Names, _among(*DTYPES)] = ()
    layouts: Annotated[Names, _among(*LAYOUTS)] = ()
    inputs: Annotated[Names, _among(*INPUTS)] = ()
    devices: Annotated[Names, _among(*MODES)] = ()
    modes: Annotated[Names, _among(*MODES["cpu"], *MODES["cuda"])] = ()
    threads: Annotated[tuple[Count, ...], BeforeValidator(_listed), AfterValidator(_distinct)] = ()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"{key!r} is not a key here; {_unknown(key, cls.model_fields)}")
        return data

    def over(self, defaults: Axes) -> Self:
        """These axes, with the empty ones filled from `defaults`."""
        empty = [name for name in Axes.model_fields if not getattr(self, name)]
        return self.model_copy(update={name: getattr(defaults, name) for name in empty})


class Settings(Axes):
    """Everything that decides what is measured. docs/sweeps.md defines the keys."""

    sweep: Annotated[tuple[Axes, ...], BeforeValidator(_listed)] = ()
    backends: Names = ()
    baseline: Names = ()
    kinds: Annotated[Names, AfterValidator(_kinds)] = ()
    strict: bool = False
    input: Annotated[Names, AfterValidator(lambda paths: tuple(filter(None, paths)))] = ()
    eps: float = Field(default=1e-5, ge=0)
    seed: int = Field(default=0, ge=0)
    timeout: float = Field(default=60.0, gt=0, le=1e6)
    budget: float = Field(default=10.0, gt=0)
    precision: float = Field(default=0.02, gt=0, lt=1)
    params: Annotated[dict[str, tuple[str, ...]], BeforeValidator(_parameters)] = {}
    against: str = ""
    fail_above: float | None = Field(default=None, ge=0)

    @property
    def blocks(self) -> list[Axes]:
        return [block.over(self) for block in self.sweep] or [self]

    @property
    def only_op(self) -> str:
        """The operation, if just one is named. A class is then taken to be that."""
        ops = {op for block in self.blocks for op in block.ops or ("",)}
        return ops.pop() if len(ops) == 1 else ""

    def earlier_names(self, labels: Collection[str]) -> dict[str, str]:
        """For each backend that has a revision to be held against, that one's name in results."""
        return {name: old for name in labels if (old := f"{name}@{self.against}") in labels}

    def overridden(self, options: Mapping[str, Any]) -> Settings:
        """With a command's options, which also beat those of each [[sweep]] block."""
        given = validated(options, "the options")
        changes = {name: getattr(given, name) for name in options}
        cleared = {name: () for name in changes if name in Axes.model_fields}
        changes.setdefault("sweep", tuple(block.model_copy(update=cleared) for block in self.sweep))
        return self.model_copy(update=changes)


def validated(data: Mapping[str, Any], origin: object) -> Settings:
    try:
        return Settings.model_validate(dict(data))
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            place = [
                f"entry {part + 1}" if isinstance(part, int) else part for part in problem["loc"]
            ]
            cause = (
                problem.get("ctx", {}).get("error") or f"{problem['msg']}; got {problem['input']!r}"
            )
            problems.append(": ".join([*place, str(cause)]))
        raise UsageError(f"in {origin}: {'. '.join(problems)}") from None


def presets() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def load(name: str) -> Settings:
    """A preset, or a file. A file's paths are relative to its own folder."""
    path = _PRESETS / f"{name}.toml" if name in presets() else Path(name)
    try:
        data = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise UsageError(
            f"{name} is neither a file nor a preset ({', '.join(presets())})"
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    found = validated(data, path)

    def beside(specs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(path.parent / spec) if ".py:" in spec else spec for spec in specs)

    paths = {"backends": beside(found.backends), "baseline": beside(found.baseline)}
    return found.model_copy(
        update={**paths, "input": tuple(str(path.parent / file) for file in found.input)}
    )
