"""The cases that a config's blocks stand for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from normbench.cases.inputs import has_axis, shape_text
from normbench.cases.workloads import Workload, has_direction
from normbench.config.settings import MODES, Axes
from normbench.errors import UsageError
from normops.operations import find

MOST_CASES = 100_000
_DEFAULT_MODES = {"cpu": ("warm",), "cuda": MODES["cuda"]}


def expand(blocks: Sequence[Axes], eps: float) -> list[Workload]:
    """Every combination in each block, once. Only `modes` may still be empty."""
    found: list[Workload] = []
    for b in blocks:
        timings = [
            (device, mode)
            for device in b.devices
            for mode in b.modes or _DEFAULT_MODES[device]
            if mode in MODES[device]
        ]
        if unused := set(b.modes) - {mode for _, mode in timings} if not timings else None:
            raise UsageError(
                f"mode {', '.join(sorted(unused))} does not apply on {', '.join(b.devices)}"
            )
        axes = (
            b.threads,
            timings,
            b.ops,
            b.directions,
            b.layouts,
            b.inputs,
            b.dtypes,
            b.shapes.items(),
        )
        if len(found) + math.prod(map(len, axes)) > MOST_CASES:
            raise UsageError(f"a sweep has at most {MOST_CASES:,} cases")
        for threads, timing, op, way, layout, kind, dtype, (name, shape) in itertools.product(
            *axes
        ):
            if not has_axis(find(op), len(shape)):
                raise UsageError(f"the shape {shape_text(shape)} lacks the axis of {op}")
            if not has_direction(op, way):
                continue
            label = "" if name == shape_text(shape) else name
            found.append(
                Workload(threads, *timing, op, way, layout, kind, dtype, shape, eps, label)
            )
    if (
        blocks
        and not found
        and all(not has_direction(op, way) for b in blocks for op in b.ops for way in b.directions)
    ):
        raise UsageError("a quantized result has no backward; use --direction forward")
    return sorted(dict.fromkeys(found), key=lambda workload: workload.threads)
