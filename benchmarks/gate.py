"""How often the two regression gates pass unchanged code, and fail a planted slowdown.

`run --against` is tried at 3% on a 6% slowdown, one shape a trial. `compare` is tried at 10% on a
30% slowdown, with torch as its control. Exits with 1 if either is right less than 19 times in 20.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from normbench.report.document import Table
from normbench.report.terminal import show

AGAINST_SHAPES = ("1x1x768", "1x128x768", "8x512x768", "8x512x1536")
COMPARE_SHAPES = ("1x128x768", "8x512x768")
OUTCOMES = {0: "pass", 1: "fail", 3: "undecided"}
KERNEL = """\
# Trial {name}: each has a new source hash, as edited code does.
from time import perf_counter

import normops

owed = ended = 0.0


@normops.backend(dtypes="float32")
def layer_norm(x, gamma, beta, eps):
    global owed, ended
    start = perf_counter()
    y = normops.layer_norm(x, gamma, beta, eps)
    now = perf_counter()
    # In a loop, the time between two calls is part of what is timed. On one row it is a third.
    owed += {share:.2f} * (now - (ended if start - ended < 2e-6 else start))
    ended = now
    if owed > 2e-6:  # The clock cannot measure out a shorter wait.
        while perf_counter() < now + owed:
            pass
        owed, ended = 0.0, perf_counter()
    return y
"""


def normbench(folder, *arguments):
    command = [sys.executable, "-m", "normbench", *arguments]
    status = subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL).returncode
    if status not in OUTCOMES:
        sys.exit(f"{command} exited with {status}")
    return OUTCOMES[status]


def run(folder, name, share, *options):
    (folder / "mine.py").write_text(KERNEL.format(name=name, share=share))
    return normbench(folder, "run", "--backend=mine.py:layer_norm", f"--out={name}", *options)


def against(folder, trials):
    """For each trial: the planted share, the outcome and the seconds that it took."""
    (folder / "mine.py").write_text(KERNEL.format(name="base", share=0))
    author = "-c", "user.name=gate", "-c", "user.email=gate@example.invalid"
    for command in [("init", "-q"), ("add", "mine.py"), (*author, "commit", "-qm", "Base")]:
        subprocess.run(["git", *command], cwd=folder, check=True)
    for trial in range(trials):
        shape = AGAINST_SHAPES[trial % len(AGAINST_SHAPES)]
        for share in (0, 0.06):
            options = f"--shape={shape}", f"--seed={trial}", "--against=HEAD", "--fail-above=3"
            start = time.monotonic()
            outcome = run(folder, f"against-{trial}-{share}", share, *options)
            yield share, outcome, time.monotonic() - start


def compare(folder, trials):
    """Each run is compared with the last run of unchanged code, as a commit is with its parent."""
    options = "--backend=torch", *(f"--shape={shape}" for shape in COMPARE_SHAPES)
    run(folder, "stored-0-0", 0, *options)
    for trial in range(1, trials + 1):
        for share in (0, 0.3):
            old, new, start = f"stored-{trial - 1}-0", f"stored-{trial}-{share}", time.monotonic()
            run(folder, new, share, *options)
            outcome = normbench(folder, "compare", old, new, "--fail-above=10")
            yield share, outcome, time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--gate", choices=["against", "compare"], help="only this one")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the runs in")
    given, missed = parser.parse_args(), False
    found = Table("", ["gate", "code", *OUTCOMES.values(), "median", "longest"], [], range(2, 7))
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for gate in (g for g in (against, compare) if given.gate in (None, g.__name__)):
            trials = list(gate(folder, given.trials))
            for share in sorted({trial[0] for trial in trials}):
                _, outcomes, seconds = zip(*(t for t in trials if t[0] == share), strict=True)
                counts = [str(outcomes.count(outcome)) for outcome in OUTCOMES.values()]
                times = f"{statistics.median(seconds):.0f} s", f"{max(seconds):.0f} s"
                code = f"{share:.0%} slower" if share else "unchanged"
                found.rows.append([gate.__name__, code, *counts, *times])
                missed |= 20 * outcomes.count("fail" if share else "pass") < 19 * len(outcomes)
    show([found])
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
