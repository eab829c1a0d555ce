"""Runs the command line as a user would."""

import csv
import os
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent
"""The folder of the kernels that tests name as backend files."""
COMMAND = [sys.executable, "-m", "normbench"]


def normbench(*arguments, cwd, env=None, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "COLUMNS": "80", **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
        **options,
    )


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
