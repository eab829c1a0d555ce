"""The three functions. Their imports take a while, and so are left to the first call."""

from __future__ import annotations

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


def load(folder: Place) -> Result:
    """What an earlier `check` or `run` stored."""
    from normbench import store
    from normbench.api.result import Result

    return Result(store.load(Path(folder)))


def _path(place: Place | None) -> Path | None:
    return None if place is None else Path(place).expanduser()
