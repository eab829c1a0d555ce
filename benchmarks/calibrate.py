"""Measures the timing method: one kernel entered twice, and once more with a planted slowdown.

Each trial is a whole `normbench run` with default settings and new processes. The shapes go from
one row to ten times a 32 MB cache. Exits with 1 if a target is missed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import twins

from normbench import store
from normbench.report.document import Table
from normbench.report.terminal import show

SHAPES = ["1x1x768", "1x128x768", "8x128x384", "8x512x768", "8x512x1536", "10x2048x2048"]
NAMES = ["first", "second", "slower"]
MEDIAN_ERROR, WORST_ERROR, CALLED_DIFFERENT, DETECTED = 0.01, 0.03, 2 / 20, 19 / 20


def trial(folder, seed, shapes):
    """The rows of one run. Their speed-ups are over the first entry."""
    specs = [f"{twins.__file__}:{name}" for name in NAMES]
    options = [f"--backend={spec}" for spec in specs] + [f"--shape={shape}" for shape in shapes]
    options += [f"--baseline={specs[0]}", f"--seed={seed}", f"--out={folder}"]
    command = [sys.executable, "-m", "normbench", "run", "--device=cpu", *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return store.load(folder).rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--shape", action="append")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the runs in")
    options, rows, missed = parser.parse_args(), defaultdict(list), False
    trials, shapes = options.trials, options.shape or SHAPES
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(trials):
            for row in trial(Path(options.keep or scratch, str(seed)), seed, shapes):
                rows[row.shape, row.backend.rpartition(":")[2]].append(row)
    planted = f"{twins.PLANTED:.0%} detected"
    headers = "shape", "median error", "worst error", "interval", "called different", planted
    found = Table("", [*headers], [], range(1, 6))
    for shape in shapes:
        same, slower = (rows[shape, name] for name in NAMES[1:])
        errors = [abs(row.speedup - 1) for row in same]
        median, worst = statistics.median(errors), max(errors)
        interval = statistics.median(row.noise for row in same)
        different = sum(not row.speedup_low <= 1 <= row.speedup_high for row in same)
        detected = sum(row.speedup_high < 1 for row in slower)
        figures = f"{median:.1%}", f"{worst:.1%}", f"±{interval:.1%}"
        found.rows.append([shape, *figures, f"{different}/{trials}", f"{detected}/{trials}"])
        missed |= median > MEDIAN_ERROR or worst > WORST_ERROR
        missed |= different / trials > CALLED_DIFFERENT or detected / trials < DETECTED
    show([found])
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
