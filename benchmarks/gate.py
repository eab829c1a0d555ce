"""How often `normbench compare --fail-above 10` fails unchanged code, and catches a slowdown.

python benchmarks/gate.py [--pairs 20] [--planted 5] [--keep DIR]

Each run is compared with the last run of unchanged code, as a commit is with its parent.
Exits with 1 if more than 1 pair in 20 of unchanged code fails, or most slowdowns are missed.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from normbench import store
from normbench.comparison import VERDICTS, Comparison, compare
from normbench.show.style import console, table

PERCENT, PLANTED = 10, 0.3
SHAPES = ("1x1x768", "1x128x768", "8x512x768")
MINE = "mine.py:layer_norm"
KERNEL = """\
# {name}: a new source hash, so that this is judged like edited code, and is nobody's control.
from time import perf_counter

import normops


def layer_norm(x, gamma, beta, eps):
    start = perf_counter()
    y = normops.layer_norm(x, gamma, beta, eps)
    end = start + (perf_counter() - start) * {factor}
    while perf_counter() < end:
        pass
    return y
"""


def measure(folder: Path, name: str, extra: float, budget: float) -> store.Run:
    (folder / "mine.py").write_text(KERNEL.format(name=name, factor=1 + extra))
    options = [f"--backend={backend}" for backend in (MINE, "numba", "numpy")]
    options += [f"--shape={shape}" for shape in SHAPES]
    options += ["--baseline=numba", f"--budget={budget}", f"--out={name}"]
    command = [sys.executable, "-m", "normbench", "run", *options]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return store.load(folder / name)


def trials(
    folder: Path, pairs: int, planted: int, budget: float
) -> Iterator[tuple[bool, store.Run, store.Run]]:
    """Whether a slowdown was planted, and both runs. Planted ones are spread among the rest."""
    old = measure(folder, "run-0", 0, budget)
    for index in range(pairs):
        for slow in range(index * planted // pairs, (index + 1) * planted // pairs):
            yield True, old, measure(folder, f"slow-{slow}", PLANTED, budget)
        new = measure(folder, f"run-{index + 1}", 0, budget)
        yield False, old, new
        old = new


def alone(run: store.Run) -> store.Run:
    """As if only the user's backend had been run, which leaves the copy as the one control."""
    return replace(run, rows=[row for row in run.rows if row.backend == MINE])


def cells(comparisons: Sequence[Comparison]) -> list[str]:
    failed = sum(comparison.fails(PERCENT) for comparison in comparisons)
    verdicts = [c.verdict for each in comparisons for c in each.changes if c.new.backend == MINE]
    return [str(n) for n in (len(comparisons) - failed, failed, *map(verdicts.count, VERDICTS))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, default=20, help="pairs of unchanged code")
    parser.add_argument("--planted", type=int, default=5, help="pairs with a slowdown")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds of rounds per case")
    parser.add_argument("--minutes", type=float, default=7.5, help="start no pair after this")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the runs in")
    given = parser.parse_args()
    if given.pairs < 1:
        parser.error("--pairs must be at least 1")
    screen, start, found = console(), time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for slow, old, new in trials(folder, given.pairs, given.planted, given.budget):
            found.append((slow, compare(old, new), compare(alone(old), alone(new))))
            outcome = "fails" if found[-1][1].fails(PERCENT) else "passes"
            screen.print(f"{old.folder.name} -> {new.folder.name}: {outcome}")
            if time.monotonic() - start > 60 * given.minutes:
                screen.print(f"Stopped early, after {given.minutes} minutes.")
                break

    tally = table("code", "controls", "pass", "fail", *VERDICTS, right=range(2, 8))
    for planted, code in [(False, "unchanged"), (True, f"{PLANTED:.0%} slower")]:
        tally.add_row(code, "all", *cells([full for s, full, _ in found if s == planted]))
        tally.add_row("", "copy only", *cells([bare for s, _, bare in found if s == planted]))
    screen.print(f"\nPairs of runs at --fail-above {PERCENT}, and the verdicts on {MINE}")
    screen.print(tally)
    screen.print(f"Shapes {', '.join(SHAPES)}; {time.monotonic() - start:.0f} s in all.")
    alarms, caught = ([c.fails(PERCENT) for s, c, _ in found if s == p] for p in (False, True))
    return int(20 * sum(alarms) > len(alarms) or 2 * sum(caught) < len(caught))


if __name__ == "__main__":
    sys.exit(main())
