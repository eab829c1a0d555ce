"""Times each way to hold a row in registers on this GPU, and prints the best for each width.

The result is to be held against `WAYS` in kernels/cuda/planner.py. A way that spills a register is
left out. --dry only compiles the ways, and needs no GPU.
"""

import argparse
import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cupy
from cuda_kernels import H100, problem, registers_and_spills

from normbench.report.document import Table
from normbench.report.terminal import show
from normbench.workers import devices
from normops.arrays import dtype_named, frameworks
from normops.interface import Problem
from normops.kernels.cuda import calls, compiler, device, planner
from normops.operations import DIRECTIONS, OPS

CANDIDATES = {
    "forward": [(2, 1024, 2), (4, 1024, 1), (4, 768, 4), (8, 512, 4), (16, 512, 4)],
    "backward": [(1, 512, 1), (2, 512, 2), (4, 512, 1), (4, 384, 4), (8, 256, 4)],
}
WIDTHS = 1024, 2048, 4096, 8192, 16_384, 32_768
DTYPES = "bfloat16", "float32"


def only(way, call):
    """A context in which the planner has this way alone for such a call."""
    return mock.patch.dict(planner.WAYS, {planner.ways_key(call): [way]})


def variant_of(way, call):
    with only(way, call):
        return planner.schedule(call, H100, True).launches[0].variant


def usable(op, dtype, architecture):
    """The candidates and the planner's own ways, but for those that spill."""
    call = problem(op, dtype, 256)
    ways = list(dict.fromkeys([*planner.WAYS[planner.ways_key(call)], *CANDIDATES[op.direction]]))
    variants = [variant_of(way, call) for way in ways]

    def spills(variant):
        compiler.image(variant, architecture)  # So that timing finds it in the cache.
        return registers_and_spills(variant, architecture)[1]

    with ThreadPoolExecutor() as pool:
        return [
            way for way, spilt in zip(ways, pool.map(spills, variants), strict=True) if not spilt
        ]


def operands_for(op, dtype, width, megabytes):
    arrays, rows = (
        frameworks.get("cupy"),
        max(1, int(megabytes * 1e6 / width / dtype_named(dtype).itemsize)),
    )
    operands = {}
    for name in op.inputs:
        operands[name] = arrays.allocator(op.shape_of(name, (rows, width)), dtype, "cuda")()
        operands[name][...] = cupy.sin(cupy.arange(width, dtype="float32"))
    return operands


def seconds(kernel, operands):
    gpu = devices.get("cuda", "cupy")

    def ten_calls():
        for _ in range(10):
            kernel(operands, 1e-5, None)

    return statistics.median(gpu.timed(ten_calls)[0] / 10 for _ in range(5))


def bandwidths(op, dtype, width, ways, megabytes):
    """In GB/s, for each way that holds such a row, and for the planner's own choice as None."""
    operands, found = operands_for(op, dtype, width, megabytes), {}
    call = Problem.of(op, frameworks.get("cupy"), operands)
    moved = operands["x"].nbytes * sum(each.like_x for each in (*op.operands, *op.results))
    gpu = device.get(call.x.device)
    found[None] = moved / 1e9 / seconds(calls.plan(call, gpu), operands)
    for way in (way for way in ways if variant_of(way, call).vectors):
        with only(way, call):
            found[way] = moved / 1e9 / seconds(calls.plan(call, gpu), operands)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry", action="store_true")
    parser.add_argument("--megabytes", type=float, default=256, help="of x")
    options = parser.parse_args()
    architecture = compiler.target(
        90 if options.dry else int(cupy.cuda.Device().compute_capability)
    )
    for direction, dtype in itertools.product(DIRECTIONS, DTYPES):
        op = OPS["layer_norm", direction]
        ways, title = usable(op, dtype, architecture), f"LayerNorm {direction}, {dtype}"
        print(f"{title}: {', '.join(map(str, ways))} spill nothing on {architecture}")
        headers = ["width", "best (vectors, threads, early)", "its GB/s", "the planner's"]
        table = Table(title, headers, [], (0, 2, 3))
        for width in () if options.dry else WIDTHS:
            found = bandwidths(op, dtype, width, ways, options.megabytes)
            own = found.pop(None)
            best = max(found, key=found.get, default="streamed")
            table.rows.append(
                [f"{width:,}", str(best), f"{found.get(best, own):,.0f}", f"{own:,.0f}"]
            )
        show([table] * bool(table.rows))


if __name__ == "__main__":
    main()
