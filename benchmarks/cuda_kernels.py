"""Registers and instructions of the main CUDA variants, from their machine code. It needs no GPU.

Instructions are those that a warp runs for an ordinary row, per byte that it moves. An H100 can
issue about 0.3 of them in the time of one byte. It needs `pip install nvidia-cuda-nvdisasm`.
"""

import argparse
import importlib.metadata
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from normbench.cases.inputs import dense_steps
from normbench.report.document import Table
from normbench.report.terminal import show
from normops.arrays import Layout, dtype_named, frameworks
from normops.interface import Problem
from normops.kernels.cuda import compiler, planner
from normops.kernels.cuda.job import VECTOR_BYTES, WARP
from normops.operations import OPS

H100 = planner.Limits(multiprocessors=132, shared_bytes=227 << 10)
RECENT_ROWS = 8
FOR_ORDINARY_ROWS = {
    "return __any_sync(ALL_LANES, needed);": "return __any_sync(ALL_LANES, needed), false;",
    "return __builtin_expect(holds, false);": "return false;",
}
"""Every path for hard values starts at one of these. With the changes, it is compiled out."""


def without_hard_rows(variant, architecture):
    with tempfile.TemporaryDirectory() as folder:
        for path in compiler.KERNELS.iterdir():
            text = path.read_text()
            for old, new in FOR_ORDINARY_ROWS.items():
                text = text.replace(old, new)
            Path(folder, path.name).write_text(text)
        return compiler.build(variant, architecture, Path(folder))[0]


def problem(op, dtype, width):
    layouts = {}
    for name in op.inputs:
        shape, kind = op.shape_of(name, (8, 4096, width)), op.dtype_of(name, dtype)
        strides = tuple(step * dtype_named(kind).itemsize for step in dense_steps(shape))
        layouts[name] = Layout(shape, strides, kind, "cuda:0")
    return Problem(op, frameworks.get("numpy"), layouts)


def disassembled(image):
    """The instructions, and the place of each label among them."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    tool = next(file.locate() for file in files if file.stem == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image + b"\0")
        file.flush()
        text = subprocess.run([tool, "-c", file.name], capture_output=True, text=True, check=True)
    lines, labels = [], {}
    for label, line in re.findall(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(.*);", text.stdout, re.MULTILINE):
        labels.update({label: len(lines)}) if label else lines.append(line)
    return lines, labels


def instructions_for_a_row(lines, labels, in_a_loop):
    """Every branch counts as run. The one that flushes the column sums counts in part."""
    jumps = [
        (place, labels[found[1]])
        for place, line in enumerate(lines)
        if (found := re.search(r"BRA.*`\((\.L\w+)\)", line))
    ]
    weights = np.zeros(len(lines))
    if in_a_loop:
        end, start = max(jumps, key=lambda jump: jump[0] - jump[1])
    else:
        start, end = 0, max(place for place, line in enumerate(lines) if "EXIT" in line)
    weights[start : end + 1] = 1
    for start, end in jumps:
        skipped = " ".join(lines[start:end])
        if "STS.128" in skipped and not re.search("LDG|STG|BAR", skipped):
            weights[start:end] = np.minimum(weights[start:end], 1 / RECENT_ROWS)
    return weights.sum()


def registers_and_spills(variant, architecture):
    log = compiler.build(variant, architecture)[1]
    spilt = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return re.search(r"Used (\d+) registers", log)[1], spilt


def described(op, dtype, width, architecture):
    variant = planner.schedule(problem(op, dtype, width), H100, True).launches[0].variant
    if not variant.vectors:
        return ["streamed"]
    registers, spilt = registers_and_spills(variant, architecture)
    lines, labels = disassembled(without_hard_rows(variant, architecture))
    count = instructions_for_a_row(lines, labels, op.direction == "backward")
    elements = WARP * variant.vectors * VECTOR_BYTES // dtype_named(dtype).itemsize
    like_x = [each.name for each in (*op.operands, *op.results) if each.like_x]
    moved = elements * sum(dtype_named(op.dtype_of(name, dtype)).itemsize for name in like_x)
    return [registers, str(spilt), f"{count:,.0f}", f"{count / moved:.3f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="sm_90")
    parser.add_argument("--width", type=int, default=4096)
    options = parser.parse_args()
    headers = ["operation", "dtype", "registers", "spilt", "a warp's", "per byte"]
    table = Table(f"Width {options.width:,} on {options.architecture}", headers, [], range(2, 6))
    main_ops = [op for op in OPS.values() if not op.fused]
    for op, dtype in itertools.product(main_ops, ("float32", "bfloat16", "float16")):
        if op.direction == "forward" or not op.has_step:
            figures = described(op, dtype, options.width, options.architecture)
            table.rows.append([f"{op.name} {op.direction}", dtype, *figures])
    show([table])


if __name__ == "__main__":
    main()
