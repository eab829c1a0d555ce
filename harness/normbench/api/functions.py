"""The entry points. Their imports take a while, and so are left to the first call."""

from __future__ import annotations

import os
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from normbench.api.result import Result

Place: TypeAlias = str | PathLike[str]


def check(
    backends: Any = (), *, out: Place | None = None, in_process: bool = False, **settings: Any
) -> Result:
    """Grade backends on the documented examples and hard inputs.

    Args:
        backends: One or several: functions, `Backend`s, registered names or "path.py:name".
        out: The folder to write. By default a new one in results/.
        in_process: Use no worker: show tracebacks, and let a debugger in.
        settings: A config's keys, such as `dtypes="float32"` or `kinds="core"`.

    A wrong kernel raises nothing, and makes the result's `ok` false. Bad usage raises `UsageError`.
    """
    from normbench.api import checking

    return load(checking.check(backends, settings, _path(out), in_process))


def run(
    backends: Any = (),
    *,
    config: Place | None = None,
    out: Place | None = None,
    resume: bool = False,
    cluster: str | None = None,
    **settings: Any,
) -> Result:
    """Time the backends that are right, over a sweep of shapes.

    Args:
        backends: As for `check`.
        config: A preset or a TOML file. By default "quick", unless `shapes` or `input` is given.
        out: The folder to write. By default a new one in results/.
        resume: Finish the run in `out`, or the latest in results/.
        cluster: The address of a Dask scheduler, whose workers then share the cases.
        settings: A config's keys, such as `shapes=["8x512x768"]`. They replace those of `config`.
    """
    from normbench.api import running

    preset = None if config is None else str(config)
    return load(running.run(backends, settings, preset, _path(out), resume, cluster))


def model(
    source: Place | Callable[[], Any],
    backends: Any = (),
    *,
    out: Place | None = None,
    **settings: Any,
) -> Result:
    """Find a model's norms, grade them on its activations, and time backends in their place.

    Args:
        source: A Hugging Face name or folder; or a function that returns a model and its inputs,
            as itself or as "path.py:name".
        backends: As for `check`. They run in this process. By default, the kernels of `patch`.
        out: The folder to write. By default a new one in results/.
        settings: Any of `dtypes`, `threads`, `budget`, `seed` and `params`.
    """
    from normbench.api import modelling

    given = source if callable(source) else os.fspath(source)
    return load(modelling.model(given, backends, settings, _path(out)))


def load(folder: Place) -> Result:
    """What an earlier `check`, `run` or `model` stored."""
    from normbench import store
    from normbench.api.result import Result

    return Result(store.load(Path(folder)))


def _path(place: Place | None) -> Path | None:
    return None if place is None else Path(place).expanduser()
