"""Measures the timing method: one kernel entered twice, and once more with a planted slowdown.

Each trial is a whole `normbench run` with new processes. torch.utils.benchmark times the
same three functions, one after the other, right after it.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import twins
from torch.utils.benchmark import Timer

from normbench import store
from normbench.show.style import console, table

SHAPES = ["1x1x768", "8x128x384", "8x512x1536"]
NAMES = ["first", "second", "slower"]


def by_normbench(seed, shapes):
    """For each shape and entry: its speed over the first's, and the ends of that interval."""
    specs = [f"{twins.__file__}:{name}" for name in NAMES]
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--backend={spec}" for spec in specs] + [f"--shape={s}" for s in shapes]
        options += [f"--baseline={specs[0]}", f"--seed={seed}", f"--out={folder}"]
        command = [sys.executable, "-m", "normbench", "run", "--device=cpu", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        for row in store.load(Path(folder)).rows:
            name = row.backend.rpartition(":")[2]
            yield row.shape, name, (row.speedup, row.speedup_low, row.speedup_high)


def by_torch(seed, shapes):
    """The same, with an interval from the quartiles."""
    torch.manual_seed(seed)
    for shape in shapes:
        x = torch.randn([int(size) for size in shape.split("x")])
        given = {"x": x, "gamma": torch.randn(x.shape[-1]), "beta": torch.randn(x.shape[-1])}
        quartiles = {}
        for name in NAMES:
            scope = {**given, "f": getattr(twins, name).function}
            timer = Timer(
                "f(x, gamma, beta, 1e-5)", globals=scope, num_threads=torch.get_num_threads()
            )
            quartiles[name] = statistics.quantiles(timer.blocked_autorange(min_run_time=0.5).times)
            (low, median, high), own = quartiles["first"], quartiles[name]
            yield shape, name, (median / own[1], low / own[2], high / own[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--shape", action="append")
    options, readings = parser.parse_args(), defaultdict(list)
    trials, shapes = options.trials, options.shape or SHAPES
    methods = {"normbench": by_normbench, "torch": by_torch}
    for seed in range(trials):
        for method, measure in methods.items():
            for shape, name, reading in measure(seed, shapes):
                readings[method, shape, name].append(reading)
    headers = "method", "shape", "median error", "worst error", "called different", "10% detected"
    found = table(*headers, right=range(2, 6))
    for method in methods:
        for shape in shapes:
            same, slower = (readings[method, shape, name] for name in NAMES[1:])
            errors = [abs(ratio - 1) for ratio, _, _ in same]
            different = sum(not low <= 1 <= high for _, low, high in same)
            detected = sum(high < 1 for _, _, high in slower)
            figures = f"{statistics.median(errors):.1%}", f"{max(errors):.1%}"
            found.add_row(method, shape, *figures, f"{different}/{trials}", f"{detected}/{trials}")
    console().print(found)


if __name__ == "__main__":
    main()
