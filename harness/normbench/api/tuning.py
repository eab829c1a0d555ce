"""Makes a backend of each combination of `--param` values."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import replace

from normbench.errors import UsageError
from normbench.hosts.host import Setup
from normbench.records.tuned_names import tuned, untuned
from normbench.workers.messages import Failure
from normbench.workers.pool import ProcessOptions, WorkerPool
from normbench.workers.spelling import is_built_in


def expanded(setup: Setup) -> Setup:
    """Each of the user's backends gets the parameters that it takes."""
    settings, names = setup.settings, list(setup.settings.params)
    if not names or any(untuned(spec) != spec for spec in settings.backends):
        return setup  # A resumed run has been through this.
    own = [spec for spec in settings.backends if not is_built_in(spec)]
    if not own:
        raise UsageError("--param needs a backend of your own, such as --backend mine.py:fn")
    taken = {spec: _taken(setup, spec) if len(own) > 1 else names for spec in own}
    for name in (name for name in names if not any(name in each for each in taken.values())):
        raise UsageError(f"none of {', '.join(own)} takes a parameter {name}")

    def choices(specs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            tuned(spec, dict(zip(taken.get(spec, ()), values, strict=True)))
            for spec in specs
            for values in itertools.product(*(settings.params[n] for n in taken.get(spec, ())))
        )

    changes = {"backends": choices(settings.backends), "baseline": choices(settings.baseline)}
    return replace(setup, settings=settings.model_copy(update=changes))


def _taken(setup: Setup, spec: str) -> list[str]:
    """Only a process that has loaded the backend can tell."""
    settings = setup.settings
    trials = {name: tuned(spec, {name: values[0]}) for name, values in settings.params.items()}
    choices = {name: setup.choice(trial, trial) for name, trial in trials.items()}
    pool, found = WorkerPool(choices, settings.timeout, setup.in_process), list(trials)
    with contextlib.ExitStack() as stack:
        stack.callback(pool.stop)
        for name, worker in pool.workers(trials, ProcessOptions(1)).items():
            try:
                worker.describe()
            except Failure as failure:  # Any other fault shows when it is checked.
                if failure.status == "unknown" and f"no parameter {name}" in failure.detail:
                    found.remove(name)
    return found
