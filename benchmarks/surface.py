"""Times the Numba kernels against the fastest right peer, on shapes drawn from a seed.

Every operation, direction, dtype and thread count gets cases from some of the regions
below, and float32 LayerNorm forward gets all of them. `--torch` times LayerNorm against eager
PyTorch instead, at the sizes that models have. `--steps` times the gated, modulated and quantized
norms against PyTorch, eager and compiled. Other options go to `normbench run`.
"""

import argparse
import itertools
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import normops
from normbench import store
from normbench.cases.workloads import Workload
from normbench.config import settings as config
from normbench.records.summary import grouped
from normbench.report.document import Table, Text
from normbench.report.terminal import show
from normbench.workers.buffers import Buffers
from normops.arrays import DTYPES, frameworks
from normops.operations import DIRECTIONS, OPS

KB, MB = 1e3, 1e6
USUAL = 256, 8192
REGIONS = {  # The range of x's size in bytes, that of its width, and other axes.
    "one row": ((1, 1), USUAL, {}),
    "small": ((32 * KB, 1 * MB), USUAL, {}),
    "medium": ((1 * MB, 8 * MB), USUAL, {}),
    "large": ((8 * MB, 64 * MB), USUAL, {}),
    "huge": ((100 * MB, 250 * MB), USUAL, {}),
    "narrow": ((1 * MB, 32 * MB), (3, 64), {}),
    "prime": ((1 * MB, 32 * MB), (65, 5000), {}),
    "wide": ((2 * MB, 32 * MB), (100_000, 1_000_000), {}),
    "sliced": ((256 * KB, 32 * MB), USUAL, {"layouts": "sliced"}),
    "transposed": ((256 * KB, 32 * MB), USUAL, {"layouts": "transposed"}),
    "outliers": ((256 * KB, 32 * MB), USUAL, {"inputs": "outliers"}),
    "padded": ((2 * MB, 32 * MB), (256, 2048), {"inputs": "padded"}),
}
MODEL_REGIONS = {
    **{name: REGIONS[name] for name in ("small", "medium", "large")},
    "many rows": ((1 * MB, 32 * MB), (64, 192), {}),
}
STEPS = [
    "gated_rms_norm",
    "gated_rms_norm:gate_first=True",
    "modulated_layer_norm",
    "quantized_rms_norm",
    "add_quantized_rms_norm:to=int8",
]
HEADLINE = "layer_norm", "forward", "float32"


def draw(rng, region, op, direction, dtype, threads):
    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    sizes, widths, axes = (REGIONS | MODEL_REGIONS)[region]
    width = between(*widths)
    if region == "prime":
        width = next(n for n in itertools.count(width) if all(n % d for d in range(2, n)))
    elif widths[0] >= 256 and rng.random() < 0.75:
        width = 64 * round(width / 64)
    rows = max(1, round(between(*sizes) / (width * DTYPES[dtype].itemsize)))
    case = {"ops": op, "directions": direction, "dtypes": dtype, "threads": threads, **axes}
    lines = [f"{key} = {json.dumps(value)}" for key, value in case.items()]
    return "\n".join(["[[sweep]]", *lines, f'shapes = {{ "{region}" = [1, {rows}, {width}] }}'])


def against_peers(rng, each):
    """The backends and baseline of a config, and its cases."""
    peers = config.load("peers")
    ops = [op for op in OPS if op[0].removeprefix("add_") in ("layer_norm", "rms_norm")]
    kernels = [(*op, dtype, threads) for op in ops for dtype in DTYPES for threads in (1, 2)]
    rng.shuffle(kernels)
    regions = itertools.cycle(REGIONS)
    return {"backends": peers.backends, "baseline": peers.baseline}, [
        draw(rng, region, *kernel)
        for kernel in kernels
        for region in (REGIONS if kernel[:3] == HEADLINE else itertools.islice(regions, each))
    ]


def against_torch(rng, each):
    dtypes = "float32", "float16", "bfloat16"
    cases = itertools.product(MODEL_REGIONS, DIRECTIONS, dtypes, (1, 2), range(each))
    blocks = [draw(rng, region, "layer_norm", *kernel) for region, *kernel, _ in cases]
    return {"backends": ["numba", "torch"], "baseline": "torch"}, blocks


def of_steps(rng, each):
    regions, peers = ("one row", "small", "medium", "large", "huge"), ["torch", "torch-compile"]
    cases = itertools.product(regions, STEPS, ("float32", "bfloat16"), range(each))
    blocks = [draw(rng, region, op, "forward", dtype, 2) for region, op, dtype, _ in cases]
    return {"backends": ["numba", *peers], "baseline": peers}, blocks


def config_text(choose, seed, each):
    top, blocks = choose(random.Random(seed), each)
    top |= {"devices": "cpu", "seed": seed, "budget": 0.8}
    return "\n".join([*(f"{key} = {json.dumps(value)}" for key, value in top.items()), *blocks])


def summarise(rows):
    ours = [row for row in rows if row.backend == "numba" and row.speedup]
    rival = {row.case: row for row in rows if row.backend == row.baseline}
    plain = [row for row in ours if row.op == "layer_norm"]
    groups = {"all": ours} | dict(
        sorted(grouped(plain, lambda row: f"LayerNorm {row.direction} {row.dtype}").items())
    )
    for column in ("direction", "op", "dtype", "threads", "name"):
        for value, group in sorted(grouped(ours, lambda r, c=column: getattr(r, c)).items()):
            groups[f"{value} {column}" if column == "threads" else value] = group
    found = Table(
        "", ["cases", "count", "speed-up", "lowest", "of copy, from 8 MB"], [], range(1, 5)
    )
    for name, group in groups.items():
        gains = [row.speedup for row in group]
        shares = [row.copy_share for row in group if is_large(row)]
        share = f"{statistics.geometric_mean(shares):.0%}" if shares else ""
        mean = statistics.geometric_mean(gains)
        found.rows.append([name, str(len(group)), f"{mean:.2f}x", f"{min(gains):.2f}x", share])
    show([found])
    misses = Table("", ["case", "shape", "gain", "copy", "in cache"], [], range(2, 5))
    for row in sorted(ours, key=lambda row: (row.name, row.speedup)):
        behind = row.speedup < 1.3 and rival[row.case].copy_share < 0.75
        goal = 0.85 if row.direction == "forward" else 0.75
        if behind or (is_large(row) and row.copy_share < goal):
            way, dtype = row.direction[0], row.dtype.replace("loat", "")
            case = f"{row.name}: {row.op} {way} {dtype} {row.threads}t"
            figures = f"{row.speedup:.2f}x", f"{row.copy_share:.0%}", share_in_cache(row)
            misses.rows.append([case, row.shape.removeprefix("1x"), *figures])
    show([Text("Under 1.3x, or from 8 MB under the goal for the copy limit", "strong"), misses])


def share_in_cache(row):
    """The share of the copy limit that the kernel would have if its rows were all in the cache."""
    _, rows, width = map(int, row.shape.split("x"))
    few = round(128 * KB / (width * DTYPES[row.dtype].itemsize))
    if not few:
        return ""
    key = {name: getattr(row, name) for name in ("op", "direction", "layout", "input", "dtype")}
    few = max(few, 64 if row.input == "padded" else 16 if row.layout == "transposed" else 1)
    (call,) = Workload(1, "cpu", "warm", **key, shape=(1, few, width), eps=row.eps).calls(0, None)
    normops.set_num_threads(1)
    run = Buffers([call], frameworks.get("numpy"), "cpu").bind(normops.registry.get("numba"))
    seconds = statistics.median(timeit.repeat(run, number=20, repeat=200)) / 20
    return f"{row.copy_us / (1e6 * seconds * rows / few / row.threads):.0%}"


def is_large(row):
    return math.prod(map(int, row.shape.split("x"))) * DTYPES[row.dtype].itemsize >= 8 * MB


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--each", type=int, default=2, help="regions for each kernel")
    parser.add_argument("--out", type=Path, default=time.strftime("results/surface-%Y%m%d-%H%M%S"))
    for flag, choose, text in [
        ("--torch", against_torch, "LayerNorm against PyTorch alone"),
        ("--steps", of_steps, "the gated, modulated and quantized norms"),
    ]:
        parser.add_argument(flag, dest="choose", action="store_const", const=choose, help=text)
    parser.add_argument("--show", action="store_true", help="only sum up the run in --out")
    options, others = parser.parse_known_args()
    status = 0
    if not options.show:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "surface.toml")
            choose = options.choose or against_peers
            path.write_text(config_text(choose, options.seed, options.each))
            command = ["normbench", "run", f"--config={path}", f"--out={options.out}", *others]
            status = subprocess.run([sys.executable, "-m", *command]).returncode
    if status > 1:
        sys.exit(status)
    rows = store.load(options.out).rows
    summarise(rows)
    sys.exit(any(row.backend == "numba" and row.grade != "tight" for row in rows))


if __name__ == "__main__":
    main()
