"""`normbench list`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from normbench import config
from normbench.cli.shared import job_for
from normbench.show.backends import print_backends
from normbench.show.style import console, hanging
from normbench.venues import Local


def show(backends: Sequence[str]) -> None:
    job = job_for(config.Settings(backends=tuple(backends)), everything=True)
    with contextlib.closing(Local(job)) as venue:
        print_backends(console(), venue.surveys[0])
    console().print(hanging("\nPresets: ", "\n" + ", ".join(config.presets())))
