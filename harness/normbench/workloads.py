"""The cases of a sweep: which there are, their operands, and the memory they take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from normbench import values
from normbench.activations import Activations
from normbench.config import MODES, Axes
from normbench.errors import UsageError
from normbench.inputs import Inputs, Placed, bytes_moved, shape_text
from normbench.worker import allocator
from normbench.worker.crew import Terms
from normops.dtypes import DTYPES
from normops.ops import DIRECTIONS, OPS, PARAMETERS, Array, Op

MOST_CASES = 100_000
_DEFAULT_MODES = {"cpu": ("warm",), "cuda": MODES["cuda"]}


def passes(direction: str) -> tuple[str, ...]:
    return DIRECTIONS if direction == "both" else (direction,)


@dataclass(frozen=True)
class Workload:
    threads: int
    device: str
    mode: str
    op: str
    direction: str
    layout: str
    input: str
    dtype: str
    shape: tuple[int, ...]
    eps: float
    name: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.op} {self.direction} {self.dtype} {shape_text(self.shape)}"

    @property
    def ops(self) -> list[Op]:
        return [OPS[self.op, direction] for direction in passes(self.direction)]

    @property
    def bytes_moved(self) -> int:
        return sum(bytes_moved(op, self.shape, DTYPES[self.dtype].itemsize) for op in self.ops)

    @property
    def terms(self) -> Terms:
        """Cases on the same terms can share their processes."""
        large = math.prod(self.shape) * DTYPES[self.dtype].itemsize >= allocator.LARGE_BYTES
        chosen = allocator.terms(self.mode)
        large = large and chosen == allocator.REUSING and self.device == "cpu"
        return Terms(self.threads, chosen, large)

    def memory(self, backends: int) -> int:
        """About the most bytes held at once by the harness, these workers and the copy's."""
        spread = values.footprint(self.shape, self.layout) / math.prod(self.shape)
        staged = 4 if self.mode in ("warm", "out", "system") else 5
        widest_row = 400 * self.shape[-1]  # The oracle holds a row many times over, in float64.
        return int(self.bytes_moved * spread * (staged * backends / 1.5 + 4)) + widest_row

    def calls(self, seed: int, given: Activations | None) -> list[Inputs]:
        """The same values for every backend. A forward and a backward share x and gamma."""
        placed: dict[str, Placed] = {}
        for op in self.ops:
            found = given.operands(op, self.dtype, seed) if given else self._made_up(op, seed)
            for name, array in found.items():
                if name not in placed:
                    layout = "contiguous" if name in PARAMETERS else self.layout
                    placed[name] = values.laid_out(array, layout)
        return [Inputs.of(op, placed, self.eps) for op in self.ops]

    def _made_up(self, op: Op, seed: int) -> dict[str, Array]:
        rng = values.generator(seed, self.shape)

        def draw() -> Array:
            normal = values.normal(rng, self.shape, self.dtype)
            return values.cast(values.INPUTS[self.input](normal), self.dtype)

        found = {"x": draw(), **values.companions(op, self.shape, self.dtype, rng)}
        if "residual" in found and self.input != "normal":  # So that the sum is of that kind too.
            found["residual"] = draw()
        return found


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
            label = "" if name == shape_text(shape) else name
            found.append(
                Workload(threads, *timing, op, way, layout, kind, dtype, shape, eps, label)
            )
    return sorted(dict.fromkeys(found), key=lambda workload: workload.threads)
